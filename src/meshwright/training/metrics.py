"""Where a run's figures go: a file of JSON Lines, and a folder for TensorBoard."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from meshwright.distributed.agreement import together
from meshwright.errors import Error
from meshwright.storage.places import on_disk
from meshwright.text.json_lines import json_line

Log = Callable[[dict[str, Any]], object]
Place = str | os.PathLike[str] | None


@contextlib.contextmanager
def logging(first: Log | None, file: Place, tensorboard: Place) -> Iterator[Log]:
    """A function that gives a record to `first`, and then adds it to what is in each place."""
    with contextlib.ExitStack() as stack:
        logs: list[tuple[Path, Log]] = []
        with together():
            for given, opener in ((file, _json_lines), (tensorboard, _tensorboard)):
                if given is not None and jax.process_index() == 0:
                    with _writing(path := on_disk(given, "The metrics")):
                        logs.append((path, stack.enter_context(opener(path))))

        def log(record: dict[str, Any]) -> None:
            if first is not None:
                first(record)
            for path, each in logs:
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
        yield lambda record: print(json_line(record), file=stream, flush=True)
    finally:
        with contextlib.suppress(OSError):  # Each line was flushed, and a failure reported then.
            stream.close()


@contextlib.contextmanager
def _tensorboard(folder: Path) -> Iterator[Log]:
    try:
        from tensorboard.summary import Writer
    except ImportError:
        raise Error(
            "TensorBoard needs an extra. Install it with: pip install 'meshwright[tensorboard]'"
        ) from None
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(Writer(str(folder))) as writer:

        def log(record: Mapping[str, Any]) -> None:
            for name, value in record.items():
                if name != "step":
                    writer.add_scalar(name, value, record["step"])
            writer.flush()

        yield log
