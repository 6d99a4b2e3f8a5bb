"""What `--init` names: a way to start afresh, or stored weights."""

import os
import re
from typing import get_args

from pissa_serve.clients.schemas.adapters import Init

_STORED = re.compile(r"(job|checkpoint|peft):(.+)")
_ID = re.compile(r"(job|checkpoint)-\w{16}")
_MARKERS = {"adapter_config.json": "peft", "checkpoint.json": "checkpoint"}


def read_start(typed: str) -> str:
    """One spelling for each start: its name, or `KIND:PLACE`. A place that is not on this machine needs its kind."""
    if typed.lower() in get_args(Init):
        return typed.lower()
    if stored := _STORED.fullmatch(typed):
        place = os.path.expanduser(stored[2])  # noqa: PTH111 (Path would raise for an unknown user)
        return f"{stored[1]}:{os.path.realpath(place) if os.path.lexists(place) else place}"
    folder = os.path.realpath(os.path.expanduser(typed))  # noqa: PTH111
    for marker, kind in _MARKERS.items():
        if os.path.lexists(f"{folder}/{marker}"):
            return f"{kind}:{folder}"
    if known := _ID.fullmatch(typed):
        return f"{known[1]}:{typed}"
    raise ValueError(
        f"{typed!r} is not {', '.join(get_args(Init))}, a job's or checkpoint's id, or a folder with an adapter or a "
        "checkpoint. For a place on the server, write peft:PLACE or checkpoint:PLACE"
    )


def stored_start(start: str) -> dict[str, str]:
    """The argument of `create_adapter` that names its weights. Empty for a fresh start."""
    stored = _STORED.fullmatch(start)
    return {stored[1]: stored[2]} if stored else {}
