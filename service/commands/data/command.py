"""They join the command line through entry points, so they import nothing heavy until they run."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from pissa_serve.clients.cli.sides import require_server_extra

if TYPE_CHECKING:
    from pissa_serve.service.base.settings import Settings

DataDirOption = Annotated[Path | None, typer.Option(help="As for `pissa serve`. Default: ./pissa-data.")]
ConfigOption = Annotated[Path | None, typer.Option(help="The server's TOML file.")]


def backup(
    output: Annotated[str, typer.Argument(help="A new folder or s3:// prefix.")],
    data_dir: DataDirOption = None,
    config: ConfigOption = None,
) -> None:
    """Copy a server's records and files as they are at one moment. The server may be running."""
    settings = _settings("backup", config, data_dir)
    from pissa_serve.service.commands.data.backup import back_up

    made = back_up(settings, output)
    print(f"Backed up {len(made.files):,} files, {sum(file.size for file in made.files.values()):,} bytes, to {output}")
    for location in made.left_out:
        print(f"Not copied, since it is outside the store: {location}")
    for fault in made.faults:
        print(f"Already damaged on the server: {fault}")
    raise typer.Exit(int(bool(made.faults)))


def restore(
    backup: Annotated[str, typer.Argument(help="What `pissa backup` wrote.")],
    data_dir: DataDirOption = None,
    config: ConfigOption = None,
) -> None:
    """Fill an empty database and store from a backup. They may be of another kind than the original's."""
    settings = _settings("restore", config, data_dir)
    from pissa_serve.service.commands.data.restore import restore_backup

    made = restore_backup(settings, backup)
    print(f"Restored the state of {made.created:%Y-%m-%d %H:%M:%S} UTC. Start `pissa serve` with the same settings.")


def claim_store(data_dir: DataDirOption = None, config: ConfigOption = None) -> None:
    """Give the store to this database, though it is another's or has lost its files. The other is then refused."""
    settings = _settings("claim-store", config, data_dir)
    from pissa_serve.service.hosting import store_claim
    from pissa_serve.service.records.database import existing_database
    from pissa_serve.service.records.database_lock import DatabaseLock

    with DatabaseLock(database := existing_database(settings)):
        database.migrate()
        store_claim.claim_store(settings, database, insist=True)
    print(f"{settings.store_location} belongs to {database.address}. `pissa doctor --data` lists what they lack.")


def _settings(command: str, config: Path | None, data_dir: Path | None) -> "Settings":
    require_server_extra(f"pissa {command}")
    from pissa_serve.service.base.settings import load_settings

    return load_settings(config, data_dir=data_dir)
