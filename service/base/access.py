"""Who is asking, and which models, folders and buckets they may read and write."""

import fnmatch
import itertools
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pissa_serve.actors.formats.source import is_hub_id
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ForbiddenError, InvalidRequestError
from pissa_serve.service.base.places import is_own, located, real, within
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings

MAX_FOLDER_ENTRIES = 10_000


@dataclass(frozen=True)
class Access:
    """Its checks return the location to use from then on: absolute, and for a tenant free of links."""

    settings: Settings
    principal: Principal

    @property
    def home(self) -> str:
        """The principal's own part of the server's store."""
        return self.settings.home(self.principal.tenant)

    def model(self, model: str) -> str:
        if not is_hub_id(model):
            return self.readable(model)
        patterns = self._own(self.settings.allow_hub)
        if not (self.principal.is_admin or any(fnmatch.fnmatchcase(model.lower(), p.lower()) for p in patterns)):
            raise self._refusal("read", model)
        return model

    def readable(self, location: str) -> str:
        return self._checked("read", location, self.settings.allow_read + self.settings.allow_write)

    def readable_part(self, location: str, owner: str, root: str) -> str:
        """Of a record that the principal may read, whose files are at `root`. Another's must not lead out of that."""
        if self.principal.is_admin or owner == self.principal.tenant:
            return self.readable(location)
        place, top = real(location), real(located(self.settings, root)) if is_own(root) else root
        if not (within(place, top) and all(within(target, top) for target in _link_targets(place))):
            raise self._refusal("read", location)
        return place

    def writable(self, location: str) -> str:
        return self._checked("write", location, self.settings.allow_write)

    def _checked(self, verb: str, location: str, allowed: Iterable[str]) -> str:
        if location.startswith("~"):
            raise InvalidRequestError(f"The server does not expand ~ in {location}. Give an absolute path.")
        place = open_store(location).location
        if self.principal.is_admin:
            return place
        roots = [real(root) for root in self._own(allowed)]
        place = real(place)
        # The server follows links, so each that a folder holds must lead to an allowed place too.
        if not (self._permits(place, roots) and all(self._permits(target, roots) for target in _link_targets(place))):
            raise self._refusal(verb, location)
        return place

    def _permits(self, place: str, roots: list[str]) -> bool:
        if within(place, real(self.home)):
            return True
        # However wide the operator's lists are, they never open the server's own data or other tenants'.
        private = (real(self.settings.store_location), str(self.settings.data_dir))
        if any(within(place, other) or within(other, place) for other in private):
            return False
        return any(within(place, root) for root in roots)

    def _own(self, entries: Iterable[str]) -> list[str]:
        return [entry.replace("{tenant}", self.principal.tenant) for entry in entries]

    def _refusal(self, verb: str, location: str) -> ForbiddenError:
        return ForbiddenError(f"{self.principal.tenant} may not {verb} {location}. The server's operator can allow it.")


def _link_targets(place: str) -> Iterable[str]:
    if place.startswith("s3://"):
        return
    counter = itertools.count(1)
    for folder, folders, files in os.walk(place, followlinks=True):
        for name in folders + files:
            if next(counter) > MAX_FOLDER_ENTRIES:
                raise InvalidRequestError(f"{place} holds more than {MAX_FOLDER_ENTRIES:,} files and folders.")
            if (path := Path(folder, name)).is_symlink():
                yield os.path.realpath(path)
