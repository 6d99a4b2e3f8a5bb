"""`pissa shares`."""

from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect

app = typer.Typer(help="Let other tenants read a checkpoint or an init job.", no_args_is_help=True)
RecordArgument = Annotated[str, typer.Argument(help="A checkpoint's id or ADAPTER@NAME, or a job's id.")]
TenantArgument = Annotated[str | None, typer.Argument(help="Who may read it.")]
AllOption = Annotated[bool, typer.Option("--all", help="Every tenant, in the place of one.")]


@app.command()
def add(
    record: RecordArgument, tenant: TenantArgument = None, everybody: AllOption = False, server: ServerOption = None
) -> None:
    """Share it, read-only, and print the id under which others find it."""
    reader = _reader(tenant, everybody)
    with connect(server) as client:
        print(client.share(record, reader).record)


@app.command()
def remove(
    record: RecordArgument, tenant: TenantArgument = None, everybody: AllOption = False, server: ServerOption = None
) -> None:
    """Take a share back. What was made from it stays, and with --all so do the shares with single tenants."""
    reader = _reader(tenant, everybody)
    with connect(server) as client:
        client.unshare(record, reader)


@app.command("list")
def list_shares(server: ServerOption = None, as_json: JsonOption = False) -> None:
    """List what you share and what is shared with you."""
    from pissa_serve.clients.cli.display import show_list

    with connect(server) as client:
        found = client.list_shares()
    rows = [(share.record, share.tenant, share.reader, share.created) for share in found]
    show_list(found, ("RECORD", "OWNER", "READER", "SINCE"), rows, as_json)


def _reader(tenant: str | None, everybody: bool) -> str:
    if bool(tenant) == everybody:
        raise typer.BadParameter("give either a tenant or --all")
    return tenant or "*"
