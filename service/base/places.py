"""Locations as the records hold them. One within the server's store is relative to it, so the store can be moved."""

import os
import re

from pissa_serve.service.base.settings import Settings

STORE = "store://"
"""No store opens this scheme, so a user cannot name it, and a record's path cannot be used by mistake."""
_SAVED_WEIGHTS = re.compile(
    STORE + r"tenants/[^/]+/(checkpoints/checkpoint-\w{16}|uploads/upload-\w{16}|init-jobs/job-\w{16}/checkpoint)"
)


def recorded(settings: Settings, location: str) -> str:
    """Anything outside the store stays as it is."""
    store = settings.store_location
    for root in (store, real(store)):
        if within(location, root):
            return relative(location, root)
    return location


def located(settings: Settings, path: str) -> str:
    """The folder or `s3://` prefix that a record's path means now."""
    return f"{settings.store_location}/{path.removeprefix(STORE)}".rstrip("/") if is_own(path) else path


def is_own(path: str) -> bool:
    """Whether a record's path is in the store. Only there do bytes count towards a quota, and is anything removed."""
    return path.startswith(STORE)


def is_servers_choice(path: str) -> bool:
    """Whether it is where the server itself puts a checkpoint. Any other path may be one that can never be read."""
    return _SAVED_WEIGHTS.fullmatch(path) is not None


def relative(place: str, root: str) -> str:
    return STORE + place.removeprefix(root).lstrip("/")


def real(place: str) -> str:
    """Free of links. What is no absolute folder, such as a bucket or a Hub id, has none."""
    return os.path.realpath(place) if place.startswith("/") else place


def within(place: str, root: str) -> bool:
    return f"{place}/".startswith(root if root.endswith("/") else f"{root}/")
