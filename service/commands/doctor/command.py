"""`pissa doctor`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

from pathlib import Path
from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import require_server_extra


def doctor(
    data_dir: Annotated[Path | None, typer.Option(help="As for `pissa serve`. Default: ./pissa-data.")] = None,
    config: Annotated[Path | None, typer.Option(help="The server's TOML file.")] = None,
    data: Annotated[bool, typer.Option("--data", help="List records without files, and the reverse.")] = False,
) -> None:
    """Check versions, devices, storage and the database, and say how to mend what is wrong."""
    require_server_extra("pissa doctor")
    from pissa_serve.service.commands.doctor.examination import examine

    if data:
        from pissa_serve.service.commands.doctor.data import examine_data

    failed = False
    for finding in (examine_data if data else examine)(config, data_dir):
        print(f"{finding.verdict:8}{finding.subject}: {finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':8}{finding.remedy}", flush=True)
        failed |= finding.verdict == "problem"
    raise typer.Exit(int(failed))
