"""An object store in a folder."""

import errno
import glob
import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.actors.storage.store import Bytes, ObjectInfo, ObjectStore, checked_key
from pissa_serve.clients.errors import NotFoundError, StorageError

LOST_AND_FOUND = "lost+found"
"""A file system's own folder at the top of a mount, which only root may read."""
_UNFINISHED = ".unfinished"
_NO_HARD_LINKS = {errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS}
_LASTING = {errno.EACCES, errno.EPERM, errno.EISDIR, errno.ELOOP, errno.ENAMETOOLONG}


class FolderStore(ObjectStore):
    """Writes go to a hidden file beside the target, reach the disk, and are then renamed."""

    remote = False

    def __init__(self, folder: str | Path) -> None:
        # abspath keeps the links that the user named, and the result holds in a rank with another working folder.
        self.location = os.path.abspath(os.path.expanduser(folder))  # noqa: PTH100, PTH111
        self._root = Path(self.location)

    def at(self, prefix: str) -> "FolderStore":
        return FolderStore(self._path(prefix))

    def size(self, key: str) -> int:
        with _reading(self._path(key)) as path:
            status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise NotFoundError(f"{path} is not a file.")
        return status.st_size

    def read_into(self, key: str, offset: int, buffer: memoryview) -> None:
        with _reading(self._path(key)) as path, path.open("rb") as file:
            file.seek(offset)
            if file.readinto(buffer) != len(buffer):
                raise StorageRefusedError(f"{path} ends before byte {offset + len(buffer):,}.")

    def _write(self, key: str, chunks: Iterable[Bytes]) -> None:
        with _staged(self._path(key), chunks) as staged:
            staged.replace(self._path(key))

    def put_if_absent(self, key: str, data: bytes) -> bool:
        path = self._path(key)
        with _staged(path, [data]) as staged:
            try:
                _link(staged, path)
            except FileExistsError:
                return False
        return True

    def list(self, *, recursive: bool = True) -> Iterator[ObjectInfo]:
        folders = [self._root]
        while folders:
            with suppress(NotFoundError), _reading(folders.pop()) as folder:
                for path in folder.iterdir():
                    with suppress(FileNotFoundError):  # renamed meanwhile, or a dangling link
                        status = path.stat()
                        if stat.S_ISREG(status.st_mode) and not path.name.endswith(_UNFINISHED):
                            version = f"{status.st_mtime_ns}-{status.st_ctime_ns}"
                            yield ObjectInfo(path.relative_to(self._root).as_posix(), status.st_size, version)
                        elif recursive and stat.S_ISDIR(status.st_mode) and path.name != LOST_AND_FOUND:
                            folders.append(path)

    def delete(self, key: str) -> None:
        with _writing(self._path(key)) as path:
            path.unlink(missing_ok=True)
        with suppress(OSError):  # as in S3, a folder ends with its last object
            for folder in Path(key).parents[:-1]:
                (self._root / folder).rmdir()

    def discard_unfinished(self, keys: Iterable[str]) -> None:
        for key in keys:
            with _writing(self._path(key)) as path:
                for leftover in path.parent.glob(f".{glob.escape(path.name)}.*{_UNFINISHED}"):
                    leftover.unlink(missing_ok=True)

    def clear(self, keep: str | None = None) -> None:
        with _writing(self._root), suppress(FileNotFoundError):
            if keep is None:
                shutil.rmtree(self._root)
                return
            for path in self._root.iterdir():
                if path.name != keep:
                    shutil.rmtree(path) if path.is_dir() else path.unlink()

    def check_writable(self) -> None:
        with _writing(self._root):
            tempfile.TemporaryFile(dir=self._nearest_folder()).close()

    def check_room(self, size: int) -> None:
        with _writing(self._root):
            free = shutil.disk_usage(self._nearest_folder()).free
        if size > free:
            raise StorageError(f"Cannot write {size:,} bytes to {self._root}: its disk has {free:,} free.")

    def _nearest_folder(self) -> Path:
        return next(path for path in (self._root, *self._root.parents) if os.path.lexists(path))

    def _path(self, key: str) -> Path:
        return self._root / checked_key(key)


@contextmanager
def _staged(path: Path, chunks: Iterable[Bytes]) -> Iterator[Path]:
    staged = path.with_name(f".{path.name}.{secrets.token_hex(6)}{_UNFINISHED}")
    with _writing(path):
        try:
            with open(_create(staged), "wb") as file:
                for chunk in chunks:
                    file.write(chunk)
                file.flush()
                os.fsync(file.fileno())
            yield staged
            _sync_folder(path.parent)
        finally:
            with suppress(OSError):
                staged.unlink()


def _create(path: Path) -> int:
    """Open a new file. A concurrent delete may take the empty folder away, so that is tried again."""
    attempts = 5
    while True:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        except FileNotFoundError:
            if not (attempts := attempts - 1):
                raise


def _link(staged: Path, path: Path) -> None:
    try:
        os.link(staged, path)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        path.touch(exist_ok=False)
        staged.replace(path)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # not every file system can
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _reading(path: Path) -> Iterator[Path]:
    try:
        yield path
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"{path} does not exist.") from None
    except OSError as error:
        kind = StorageRefusedError if error.errno in _LASTING else StorageError
        raise kind(f"Cannot read {path}: {error.strerror or error}.") from None


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except OSError as error:
        raise StorageError(f"Cannot write to {path}: {error.strerror or error}.") from None
