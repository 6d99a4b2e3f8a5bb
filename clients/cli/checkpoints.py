"""`pissa checkpoints`."""

from pathlib import Path
from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect

app = typer.Typer(help="List, download and delete saved checkpoints.", no_args_is_help=True)
CheckpointArgument = Annotated[str, typer.Argument(metavar="CHECKPOINT", help="Its id, or ADAPTER@NAME.")]


@app.command("list")
def list_checkpoints(
    adapter: Annotated[str | None, typer.Option(help="Only those of the adapter with this id or name.")] = None,
    server: ServerOption = None,
    as_json: JsonOption = False,
) -> None:
    """List checkpoints, newest first."""
    from rich.filesize import decimal

    from pissa_serve.clients.cli.display import show_list

    with connect(server) as client:
        found = client.list_checkpoints(adapter)
    rows = [(c.id, c.adapter, c.format, c.step, decimal(c.size), c.created, c.name) for c in found]
    show_list(found, ("CHECKPOINT", "ADAPTER", "FORMAT", "STEP", "SIZE", "CREATED", "NAME"), rows, as_json)


@app.command()
def download(
    checkpoint: CheckpointArgument,
    folder: Annotated[Path, typer.Argument(help="Where to put it.")],
    server: ServerOption = None,
) -> None:
    """Copy a checkpoint to this machine, checking every hash."""
    with connect(server) as client:
        print(f"Downloaded to {client.download_checkpoint(checkpoint, folder)}")


@app.command()
def delete(checkpoint: CheckpointArgument, server: ServerOption = None) -> None:
    """Delete a checkpoint and its files."""
    with connect(server) as client:
        print(f"Deleted {client.delete_checkpoint(checkpoint).id}.")
