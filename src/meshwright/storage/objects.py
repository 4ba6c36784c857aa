"""Objects in a bucket of S3 or Google Cloud Storage, through TensorStore's key-value stores."""

import dataclasses
import errno
import functools
import json
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from meshwright.storage.retries import retrying

if TYPE_CHECKING:
    import tensorstore as ts

T = TypeVar("T")

DRIVERS = {"gs": "gcs", "s3": "s3"}

_BLOCK = 2**23
# TensorStore's own retries would take a quarter of an hour to report a wrong address.
_RETRIES = {"max_retries": 1, "initial_delay": "0.1s", "max_delay": "1s"}
# Without these, a request to a server that has stopped answering never ends.
_LIMITS = {
    "TENSORSTORE_CURL_CONNECT_TIMEOUT_SECONDS": "10",
    "TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS": "30",
    "TENSORSTORE_CURL_LOW_SPEED_LIMIT_BYTES": "1",
}


@dataclasses.dataclass(frozen=True)
class ObjectPath:
    """An object, or the prefix of several. Methods with the names of `Path`'s do as those do.

    A prefix is a folder as long as it has objects. Faults are retried, and then are `OSError`.
    """

    scheme: str
    bucket: str
    parts: tuple[str, ...] = ()

    def __str__(self) -> str:
        return "/".join([f"{self.scheme}://{self.bucket}", *self.parts])

    def __truediv__(self, name: str) -> "ObjectPath":
        return dataclasses.replace(self, parts=(*self.parts, *filter(None, name.split("/"))))

    @property
    def name(self) -> str:
        return self.parts[-1] if self.parts else ""

    @property
    def parent(self) -> "ObjectPath":
        return dataclasses.replace(self, parts=self.parts[:-1])

    @property
    def key(self) -> str:
        return "/".join(self.parts)

    @property
    def spec(self) -> dict[str, Any]:
        """TensorStore's description of the objects below this prefix."""
        found = {"driver": DRIVERS[self.scheme], "bucket": self.bucket}
        if self.scheme == "s3":
            endpoint = _first_set("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL").rstrip("/")
            # AWS tells a bucket's region itself.
            region = _first_set("AWS_REGION", "AWS_DEFAULT_REGION") if endpoint else ""
            found |= {k: x for k, x in {"endpoint": endpoint, "aws_region": region}.items() if x}
        return found | {"path": f"{self.key}/" if self.parts else ""}

    def resolve(self) -> "ObjectPath":
        return self

    def is_file(self) -> bool:
        return self.generation() is not None

    def is_dir(self) -> bool:
        return bool(self.files())

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def iterdir(self) -> Iterator["ObjectPath"]:
        return (self / name for name in sorted({x.partition("/")[0] for x in self.files()}))

    def files(self) -> list[str]:
        """The names of the objects below this prefix, at any depth."""
        keys = self.request(lambda store: (store + self.spec["path"]).list().result())
        # Consoles and mounts make an object of a folder's name, with a slash at its end.
        return sorted(key.decode() for key in keys if key and not key.endswith(b"/"))

    def generation(self) -> bytes | None:
        """What changes whenever the object does, or `None` if there is no such object."""
        found = self._read(slice(0, 0)) if self.parts else None
        return found.stamp.generation if found and found.state == "value" else None

    def read_bytes(self) -> bytes:
        return self._value(self._read(None))

    def blocks(self) -> Iterator[bytes]:
        """The contents in parts, all of one generation."""
        start, generations = 0, set()
        # TensorStore does not tell an object's size, and refuses a range that passes its end.
        while found := self._within(start, start + _BLOCK) or self._within(start, None):
            generations.add(found.stamp.generation)
            if len(generations) > 1:
                raise OSError(errno.ESTALE, "it changed while it was read")
            yield (block := self._value(found))
            if len(block) < _BLOCK:
                return
            start += _BLOCK

    def write_bytes(self, data: bytes) -> None:
        """The object appears whole, or stays as it was."""
        self.request(lambda store: store.write(self.key, data).result())

    def unlink(self) -> None:
        """Stores do not tell whether there was an object."""
        self.request(lambda store: store.write(self.key, None).result())

    def request(self, action: Callable[["ts.KvStore"], T]) -> T:
        """What `action` gives for the whole bucket, with retries."""
        return retrying(lambda: action(self.store()), self.bucket)

    def store(self) -> "ts.KvStore":
        """The whole bucket."""
        return _opened(json.dumps(self.spec | {"path": ""}), context())

    def _read(self, span: slice | None) -> "ts.KvStore.ReadResult":
        return self.request(lambda store: store.read(self.key, byte_range=span).result())

    def _within(self, start: int, stop: int | None) -> "ts.KvStore.ReadResult | None":
        try:
            return self._read(slice(start, stop))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            return None

    def _value(self, found: "ts.KvStore.ReadResult") -> bytes:
        if found.state != "value":
            raise FileNotFoundError(errno.ENOENT, "No such object", str(self))
        return found.value


def context() -> "ts.Context":
    """What all requests share: connections, credentials and retries."""
    return _context(os.environ.get("AWS_ACCESS_KEY_ID"), os.environ.get("AWS_SECRET_ACCESS_KEY"))


@functools.cache
def _context(key: str | None, secret: str | None) -> "ts.Context":
    import tensorstore as ts

    for name, value in _LIMITS.items():
        os.environ.setdefault(name, value)
    # The default chain would take these keys too, but first log an error for each other source.
    credentials = {"aws_credentials": {"type": "environment"}} if key and secret else {}
    retries = {f"{driver}_request_retries": _RETRIES for driver in DRIVERS.values()}
    return ts.Context({"file_io_concurrency": {"limit": 32}, **retries, **credentials})


@functools.cache
def _opened(spec: str, shared: "ts.Context") -> "ts.KvStore":
    import tensorstore as ts

    return ts.KvStore.open(json.loads(spec), context=shared).result()


def _first_set(*names: str) -> str:
    return next(filter(None, map(os.environ.get, names)), "")
