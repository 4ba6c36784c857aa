"""Finding the newest checkpoint that is whole, and reading its arrays wherever they are kept."""

import contextlib
import dataclasses
import errno
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import TypeVar

import jax
import numpy as np

from meshwright.collector import collector_paused
from meshwright.distributed import watchdog
from meshwright.distributed.agreement import from_first, together
from meshwright.errors import Error
from meshwright.storage import places
from meshwright.storage.places import Place
from meshwright.training.checkpoints import folders, saving, store, sums, trial
from meshwright.training.checkpoints.record import ARRAYS, FILE, Record
from meshwright.training.checkpoints.shards import Blocks, Box, Name
from meshwright.training.checkpoints.sums import DamagedError

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Opened:
    """A checkpoint whose files match their checksums, those of its frozen weights too."""

    path: Place
    record: Record

    @classmethod
    def of(cls, path: Place) -> "Opened":
        """Every process must call this. Raises `DamagedError`."""
        with together(DamagedError):
            sums.check(path, FILE, jax.process_index(), jax.process_count())
            record = Record.read(path)
        if record.frozen is not None:
            name = record.frozen["name"]
            with together(DamagedError):
                try:
                    if not folders.is_frozen_name(name):
                        raise DamagedError("that is no name for them")
                    sums.check(path.parent / name, FILE, jax.process_index(), jax.process_count())
                except DamagedError as error:
                    raise DamagedError(f"of its frozen weights in '../{name}', {error}") from None
        return cls(path, record)

    def blocks(self, boxes: Mapping[Name, Collection[Box]]) -> dict[Name, Blocks]:
        """These blocks. Every process must call this."""
        stores: dict[Place, dict[Name, Collection[Box]]] = {}
        for kind, arrays in self.record.arrays.items():
            for path, text in arrays.items():
                if not re.search(r"[\[ ]0[,\]]", text):  # An empty array is not stored.
                    name = kind, path
                    stores.setdefault(self._store(name), {})[name] = boxes.get(name, ())
        with together(DamagedError), self._reading():
            return {k: x for at, own in stores.items() for k, x in store.read(at, own).items()}

    def variable(self, path: str) -> np.ndarray:
        """The whole of one variable."""
        with self._reading():
            return store.read_whole(self._store(("variables", path)), ("variables", path))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        with sums.reading(self.path, ARRAYS):
            try:
                yield
            except OSError as error:
                if error.errno not in (errno.EBADMSG, errno.EINVAL, errno.ERANGE):
                    raise
                raise DamagedError(f"its arrays cannot be read ({error.strerror})") from error

    def _store(self, name: Name) -> Place:
        frozen = self.record.frozen
        if frozen and name[0] == "variables" and name[1] in frozen["paths"]:
            return self.path.parent / str(frozen["name"]) / ARRAYS
        return self.path / ARRAYS


def candidates(folder: Place) -> list[Place]:
    """What `newest` would try, in order. Every process gets the first one's answer."""
    saving.settle()
    names, witness = [], None
    with together(), folders.using(folder, "look for"):
        if jax.process_index() == 0:
            names = [path.name for path in folders.checkpoints(folder)]
            names += [""] * places.is_file(folder / FILE)
            witness = next((x for x in names if places.is_file(folder / x / FILE)), None)
    names, witness = from_first([names, witness])
    if witness is not None:  # What a process cannot see must not pass for damaged.
        trial.require_shared(folder / witness / FILE, folder)
    return [folder / name for name in names]


@watchdog.excused()
def newest(folder: Place, read: Callable[[Opened], T]) -> tuple[Opened, T]:
    """The newest checkpoint that `read` finds no damage in, and what that gives."""
    faults = []
    for path in candidates(folder):
        try:
            with collector_paused():
                found = read(checkpoint := Opened.of(path))
        except DamagedError as error:
            faults.append(f"The checkpoint '{path}' is damaged: {error}.")
            continue
        for fault in faults:
            warnings.warn(f"{fault} Restoring step {checkpoint.record.step} instead.", stacklevel=5)
        return checkpoint, found
    if not faults:
        raise Error(f"There is no checkpoint in '{folder}'. Name the folder that was saved into.")
    advice = "None is whole. Bring back a copy, or start again in another folder."
    raise Error("\n".join([*faults, advice]))
