"""Work that the service repeats for as long as it runs."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from pissa_serve.service.base.logs import logger


@contextmanager
def repeating(name: str, seconds: float, action: Callable[[], object]) -> Iterator[None]:
    stop = threading.Event()

    def loop() -> None:
        while not stop.is_set():
            with logged(name):
                action()
            stop.wait(seconds)

    threading.Thread(target=loop, name=name, daemon=True).start()
    try:
        yield
    finally:
        stop.set()


@contextmanager
def logged(name: str) -> Iterator[None]:
    """Ray, the store or the database may be away for a moment. The next round tries again."""
    try:
        yield
    except Exception:
        logger.exception("The %s will try again.", name)
        time.sleep(1)
