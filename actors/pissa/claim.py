"""Keeps two live jobs off one destination.

Claims are numbered and the highest holds. Taking over from a dead job means creating the next number, which only one
of several contenders can do.
"""

import os
import re
import secrets
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, Self

import psutil

from pissa_serve.actors.formats.documents import read_document
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.clients.errors import ArtifactError, ConflictError, NotFoundError, PissaError
from pissa_serve.clients.schemas.base import Answer

WORK = ".pissa-work"
"""The folder of an unfinished job's own records, within its destination."""
HEARTBEAT_SECONDS = 10.0
STALE_SECONDS = 60.0


class Holder(Answer):
    version: Literal[1] = 1
    token: str
    host: str
    pid_space: str
    pid: int
    heartbeat: float

    @property
    def alive(self) -> bool:
        if time.time() - self.heartbeat > STALE_SECONDS:
            return False
        try:
            return self.pid_space != _pid_space() or psutil.Process(self.pid).status() != psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return not isinstance(error, psutil.NoSuchProcess)


def check_unclaimed(store: ObjectStore) -> int:
    """Raise ConflictError if a live job holds the destination. Otherwise give the last claim's number, or 0."""
    if last := max(_numbers(store), default=0):
        with suppress(NotFoundError, ArtifactError):
            if (holder := read_document(store, _key(last), Holder)).alive:
                raise ConflictError(
                    f"Another job (process {holder.pid} on {holder.host}) is writing to {store.location}. "
                    f"If it has died, run again after {STALE_SECONDS:.0f} seconds."
                )
    return last


class Claim:
    """Holds the destination while the block runs."""

    def __init__(self, store: ObjectStore) -> None:
        self._store = store
        self._token = secrets.token_hex(8)
        self._number = 0
        self._lost = False
        self._ended = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="claim-heartbeat", daemon=True)

    def __enter__(self) -> Self:
        self._number = check_unclaimed(self._store) + 1
        if not self._store.put_if_absent(_key(self._number), self._holder()):
            raise ConflictError(f"Another job has just started writing to {self._store.location}.")
        self._heart.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._heart.join()
        with suppress(PissaError):  # a claim that stays behind goes stale
            self.confirm()
            for number in sorted(_numbers(self._store)):
                self._store.discard_unfinished([_key(number)])
                self._store.delete(_key(number))

    def check(self) -> None:
        """Raise ConflictError if the destination is known to have been taken over. It costs no request."""
        if self._lost:
            raise ConflictError(f"Another job took over {self._store.location} while this one seemed dead.")

    def confirm(self) -> None:
        """As `check`, after asking the store."""
        self._lost |= (
            max(_numbers(self._store), default=0) != self._number
            or read_document(self._store, _key(self._number), Holder).token != self._token
        )
        self.check()

    def _beat(self) -> None:
        while not self._lost and not self._ended.wait(HEARTBEAT_SECONDS):
            with suppress(PissaError):  # the job meets a lasting storage fault by itself
                self.confirm()
                self._store.put(_key(self._number), self._holder())

    def _holder(self) -> bytes:
        host = socket.gethostname()
        holder = Holder(token=self._token, host=host, pid_space=_pid_space(), pid=os.getpid(), heartbeat=time.time())
        return holder.model_dump_json().encode()


def _key(number: int) -> str:
    return f"{WORK}/claim-{number}.json"


def _numbers(store: ObjectStore) -> list[int]:
    names = (info.key for info in store.at(WORK).list(recursive=False))
    return [int(match[1]) for name in names if (match := re.fullmatch(r"claim-(\d+)\.json", name))]


def _pid_space() -> str:
    """Equal for processes that see the same process ids. Containers may share a host name and still not do so."""
    try:
        return f"{Path('/proc/sys/kernel/random/boot_id').read_text().strip()} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return socket.gethostname()
