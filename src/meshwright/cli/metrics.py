"""Where a run's figures go: a file of JSON Lines, and a folder for TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from meshwright.cli.output import Output, speaks
from meshwright.errors import Error

Log = Callable[[Mapping[str, Any]], None]


@contextlib.contextmanager
def opened(out: Output, file: Path | None, tensorboard: Path | None) -> Iterator[Log]:
    """A function that sends a step's record to each place. A resumed run adds to what is there."""
    with contextlib.ExitStack() as stack:
        logs: dict[tuple[Path, object], Log] = {}
        for path, opener in ((file, _json_lines), (tensorboard, _tensorboard)):
            if path is not None and speaks():
                with _writing(path):
                    logs[path, opener] = stack.enter_context(opener(path.expanduser()))

        def log(record: Mapping[str, Any]) -> None:
            out.record(**record)
            for (path, _), each in logs.items():
                with _writing(path):
                    each(record)

        yield log


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Error(
            f"Cannot write metrics to '{path}': {error.strerror}. Choose another path."
        ) from None


@contextlib.contextmanager
def _json_lines(path: Path) -> Iterator[Log]:
    path.parent.mkdir(parents=True, exist_ok=True)
    stream = path.open("a", encoding="utf-8")
    try:
        yield lambda record: Output(None, stream).record(**record)
    finally:
        with contextlib.suppress(OSError):  # Each line was flushed, and a failure reported then.
            stream.close()


@contextlib.contextmanager
def _tensorboard(folder: Path) -> Iterator[Log]:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise Error(
            "--tensorboard needs an extra. Install it with: pip install 'meshwright[tensorboard]'"
        ) from None
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Writer(str(folder))) as writer:

        def log(record: Mapping[str, Any]) -> None:
            for name, value in record.items():
                if name != "step":
                    writer.add_scalar(name, value, record["step"])
            writer.flush()

        yield log
