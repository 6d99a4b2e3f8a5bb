"""Where a command finds the server side: over HTTP, or installed beside it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated

import typer

from pissa_serve.clients.errors import UnavailableError

if TYPE_CHECKING:
    from pissa_serve.clients.sdk.client import Client

ServerOption = Annotated[
    str | None, typer.Option(metavar="URL", help="The server. Default: PISSA_SERVER, or http://127.0.0.1:8000.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_SERVER_PACKAGES = ("ray", "torch", "megatron", "transformers", "alembic", "pydantic_settings", "boto3", "psutil")


@contextmanager
def connect(server: str | None) -> Iterator["Client"]:
    """Ctrl-C cancels the request that the command waits for, and the user is told what became of it."""
    from pissa_serve.clients.sdk.client import Client

    with Client(server, cancel_on_interrupt=True) as client:
        try:
            yield client
        except KeyboardInterrupt as interrupt:
            for note in getattr(interrupt, "__notes__", ()):
                print(note, file=sys.stderr)
            raise


def require_server_extra(what: str) -> None:
    if missing := [name for name in _SERVER_PACKAGES if find_spec(name) is None]:
        raise UnavailableError(
            f"{what} needs the server extra ({missing[0]} is missing): pip install 'pissa-serve[server]'"
        )
