"""`pissa keys`."""

import sys
from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import ServerOption, connect

app = typer.Typer(help="Manage tenants' API keys, with the administrator's key.", no_args_is_help=True)


@app.command()
def create(tenant: Annotated[str, typer.Argument(help="The tenant's name.")], server: ServerOption = None) -> None:
    """Make a key and print it."""
    with connect(server) as client:
        made = client.create_key(tenant)
    print(f"Made {made.id} for {made.tenant}. The key is shown only this once:", file=sys.stderr)
    print(made.key)


@app.command("list")
def list_keys(server: ServerOption = None) -> None:
    """List the keys."""
    from pissa_serve.clients.cli.display import show_table

    with connect(server) as client:
        rows = [(key.id, key.tenant, key.created, key.revoked) for key in client.list_keys()]
    show_table([("ID", "TENANT", "CREATED", "REVOKED"), *rows])


@app.command()
def revoke(
    key_id: Annotated[str, typer.Argument(metavar="ID", help="The id that `list` shows.")], server: ServerOption = None
) -> None:
    """Stop a key from working."""
    with connect(server) as client:
        key = client.revoke_key(key_id)
    print(f"Revoked {key.id} of {key.tenant}.")
