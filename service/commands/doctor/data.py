"""`pissa doctor --data`: records without files, and files without records."""

from collections.abc import Iterator
from pathlib import Path

from pissa_serve.service.base.settings import load_settings
from pissa_serve.service.commands.doctor.finding import Finding
from pissa_serve.service.operations.audit import audit, check_pair
from pissa_serve.service.records.database import existing_database

_LOST = "Put the files back from a backup. Or delete the record; an adapter can also be mended by loading a checkpoint."
_STRAY = "Unless one is a snapshot that is being written, the server does not need them."


def examine_data(config: Path | None, data_dir: Path | None) -> Iterator[Finding]:
    settings = load_settings(config, data_dir=data_dir)
    check_pair(settings, database := existing_database(settings))
    found = audit(settings, database)
    for fault in found.faults:
        yield Finding("problem", "Record without files", fault, _LOST if fault == found.faults[-1] else "")
    for left, (location, size) in zip(range(len(found.strays), 0, -1), found.strays.items(), strict=True):
        yield Finding("warning", "Files without a record", f"{location} ({size:,} bytes)", _STRAY if left == 1 else "")
    if not (found.faults or found.strays):
        yield Finding("ok", "Data", f"All {found.records:,} records have their files, and every file has a record.")
