"""The server's own folder: its lock and the administrator's key."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from pissa_serve.clients.errors import ConflictError, StorageError
from pissa_serve.clients.schemas.keys import KEY_PATTERN
from pissa_serve.service.records.keys import new_secret

KEY_FILE = "admin.key"


@contextmanager
def claim(folder: Path) -> Iterator[str]:
    """Create the folder and hold it until the process ends, however it does. Gives what tells it from its copies."""
    with ExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "lock").open("a"))
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError(
                f"Another server is using the data folder {folder}. Choose another --data-dir."
            ) from None
        except OSError as error:
            raise StorageError(f"Cannot use {folder} as the data folder: {error.strerror}.") from None
        status = os.fstat(lock.fileno())
        yield f"folder-{status.st_ino}-{status.st_mtime_ns}"


def administrator_key(folder: Path) -> str:
    """The key in the folder. The first call makes it."""
    path = folder / KEY_FILE
    try:
        if not path.exists() or not path.stat().st_size:
            write_key(folder, f"{new_secret()}\n".encode())
        key = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise StorageError(f"Cannot use {path}: {error.strerror}.") from None
    if not re.fullmatch(KEY_PATTERN, key):
        raise StorageError(f"{path} does not hold a key. Delete it, and a new one is made.")
    return key


def write_key(folder: Path, content: bytes) -> None:
    with open(folder / KEY_FILE, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)
