"""Ends an embedded Ray's processes and removes its folder, however the command that started it ends.

Ray's own shutdown does not wait for workers and agents, and some of them outlive a SIGKILL of their parent.
"""

import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

MARK = "STARTED_BY_PISSA_IN"
"""A variable that all of one Ray's processes inherit. It holds that Ray's folder."""


def start_reaper(folder: Path) -> "subprocess.Popen[bytes]":
    """The reaper acts once its input closes: when the `with` block over it is left, or this process dies."""
    command = [sys.executable, "-P", "-m", __name__, str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)


def _marked(folder: str) -> list[psutil.Process]:
    return [
        process for process in psutil.process_iter(["environ"]) if (process.info["environ"] or {}).get(MARK) == folder
    ]


def main(folder: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager sends it to all processes at once
    sys.stdin.read()
    while survivors := _marked(folder):
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main(sys.argv[1])
