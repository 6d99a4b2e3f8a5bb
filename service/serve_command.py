"""`pissa serve`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

from pathlib import Path
from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import require_server_extra


def serve(
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="For records and artifacts. Default: ./pissa-data.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file, which PISSA_* variables and flags override.")
    ] = None,
) -> None:
    """Run the REST service until Ctrl-C."""
    require_server_extra("pissa serve")
    from pissa_serve.service.settings import load_settings

    settings = load_settings(config, host=host, port=port, data_dir=data_dir)
    from pissa_serve.service.server import run_server

    run_server(settings)
