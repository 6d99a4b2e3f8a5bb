"""Where a command finds the server side: over HTTP, or installed beside it."""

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


def connect(server: str | None) -> "Client":
    from pissa_serve.clients.sdk.client import Client

    return Client(server)


def require_server_extra(what: str) -> None:
    if missing := [name for name in _SERVER_PACKAGES if find_spec(name) is None]:
        raise UnavailableError(
            f"{what} needs the server extra ({missing[0]} is missing): pip install 'pissa-serve[server]'"
        )
