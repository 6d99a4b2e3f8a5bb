"""Named objects under one root: a folder or an S3 prefix."""

import hashlib
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.clients.schemas.manifest import FileRecord

Bytes = bytes | bytearray | memoryview
CHUNK_BYTES = 4 * 2**20
MAX_DOCUMENT_BYTES = 512 * 2**20
MAX_KEY_LENGTH = 1024


@dataclass(frozen=True, slots=True)
class ObjectInfo:
    key: str
    size: int
    version: str
    """Changes whenever the content does."""


class ObjectStore(ABC):
    """An object appears whole or not at all. Stores can be pickled and shared between threads.

    A missing object raises NotFoundError, and any other failure StorageError.
    """

    location: str
    """The absolute path or `s3://` URL of the root."""
    remote: bool
    """Whether a request costs enough to make reading ahead worthwhile."""

    @abstractmethod
    def at(self, prefix: str) -> "ObjectStore":
        """The store whose root is this sub-folder."""

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        """Fill the whole buffer with the bytes from `offset` on."""

    @abstractmethod
    def _write(self, key: str, chunks: Iterable[Bytes]) -> None: ...

    @abstractmethod
    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Create the object unless it exists. Of several racing callers with different data, one gets True."""

    @abstractmethod
    def list(self, *, recursive: bool = True) -> Iterator[ObjectInfo]:
        """The finished objects, lazily and in no set order. A root that does not exist is empty."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the object, if there is one."""

    @abstractmethod
    def discard_unfinished(self, keys: Iterable[str]) -> None:
        """Remove what killed writers of these keys left behind."""

    @abstractmethod
    def clear(self, keep: str | None = None) -> None:
        """Remove everything below the root, finished or not, but for the objects in the sub-folder `keep`."""

    def check_room(self, size: int) -> None:  # noqa: B027 (a bucket cannot tell)
        """Raise if so many bytes are known not to fit. Trying would fill the disk for everybody."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise StorageError unless objects can be written. Leaves no trace."""

    def url(self, key: str) -> str:
        return f"{self.location.rstrip('/')}/{checked_key(key)}"

    def read_range(self, key: str, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        self.read_into(key, offset, memoryview(buffer))
        return bytes(buffer)

    def read(self, key: str, limit: int = MAX_DOCUMENT_BYTES) -> bytes:
        """A whole small object, of at most `limit` bytes."""
        if (size := self.size(key)) > limit:
            raise TooLargeError(f"{self.url(key)} has {size:,} bytes. The limit for such a file is {limit:,}.")
        return self.read_range(key, 0, size)

    def stream(self, key: str) -> Iterator[bytes]:
        """A whole object of any size, in chunks."""
        size = self.size(key)
        for offset in range(0, size, CHUNK_BYTES):
            yield self.read_range(key, offset, min(CHUNK_BYTES, size - offset))

    def measure(self, key: str) -> FileRecord:
        """The size and hash of the object as it is now."""
        return record_of(self.stream(key))

    def write(self, key: str, chunks: Iterable[Bytes]) -> FileRecord:
        """Create or replace an object from a stream. If the stream raises, nothing changes."""
        meter = _Meter()
        self._write(key, map(meter.add, chunks))
        return meter.record()

    def put(self, key: str, data: bytes) -> FileRecord:
        return self.write(key, [data])


class _Meter:
    def __init__(self) -> None:
        self._digest = hashlib.sha256()
        self._size = 0

    def add(self, chunk: Bytes) -> Bytes:
        self._digest.update(chunk)
        self._size += memoryview(chunk).nbytes
        return chunk

    def record(self) -> FileRecord:
        return FileRecord(size=self._size, sha256=self._digest.hexdigest())


def record_of(chunks: Iterable[Bytes]) -> FileRecord:
    meter = _Meter()
    for chunk in chunks:
        meter.add(chunk)
    return meter.record()


def checked_key(key: str) -> str:
    """The key, if it is a plain relative path that stays below the root."""
    if len(key) > MAX_KEY_LENGTH or re.search(r"[\x00-\x1f\\]", key) or {"", ".", ".."} & set(key.split("/")):
        raise InvalidRequestError(f"{key[:200]!r} is not a plain relative path.")
    return key


def open_store(location: str) -> ObjectStore:
    """The store at a folder or an `s3://bucket/prefix`. Nothing is read or created yet."""
    from pissa_serve.actors.storage.folder_store import FolderStore

    if location.lower().startswith("s3://"):
        from pissa_serve.actors.storage.s3_store import S3Store

        return S3Store(location)
    if re.match(r"[A-Za-z][\w+.-]*://", location):
        raise InvalidRequestError(f"{location} is neither a folder nor an s3:// prefix.")
    return FolderStore(location)
