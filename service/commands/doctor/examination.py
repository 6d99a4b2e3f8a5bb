"""All the checks, in their order."""

from collections.abc import Iterator
from pathlib import Path

from pissa_serve.service.commands.doctor import software
from pissa_serve.service.commands.doctor.finding import Finding


def examine(config: Path | None, data_dir: Path | None) -> Iterator[Finding]:
    yield (versions := software.versions(software.requirements()))
    yield from software.devices()
    if versions.verdict == "ok":  # the other checks import those packages
        from pissa_serve.service.commands.doctor.resources import resources

        yield from resources(config, data_dir)
