"""Makes the absolute paths that release 0.1.0 recorded relative to the store, wherever that has gone since."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import NotFoundError
from pissa_serve.service.base.places import is_own, located, real, relative, within
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.inventory import Holding, holdings
from pissa_serve.service.records.payloads import pack_payload, unpack_payload
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, JobRow, RequestRow


def earlier_roots(session: Session, settings: Settings) -> set[str]:
    """Where the store has been. A place whose files are not in the store is another one, and its paths stay."""
    by_root: dict[str, list[Holding]] = defaultdict(list)
    for holding in holdings(session):
        if root := _root_of(holding):
            by_root[root].append(holding)
    roots = {settings.store_location, real(settings.store_location)}
    for root, held in by_root.items():
        needed = [each for each in held if each.needed]
        if any(is_there(each, located(settings, relative(each.path, root))) for each in needed):
            roots.add(root)
        if not needed and any(each.kind == "artifact" for each in held):  # there are no files to go by
            roots.add(root)
    return roots | set(map(real, roots))


def _root_of(holding: Holding) -> str | None:
    """Only a place that the server chose shows a store. It holds the record's id, which no user can foresee."""
    places = rf"(.+)/(snapshots/[^/]+/{holding.record}/[ab]|tenants/[^/]+/(checkpoints|init-jobs)/{holding.record})"
    found = re.fullmatch(places, holding.path)
    return found[1] if found and not is_own(holding.path) else None


def is_there(holding: Holding, location: str) -> bool:
    with suppress(NotFoundError):
        return open_store(location).size(next(iter(holding.files))) >= 0
    return False


def make_relative(session: Session, roots: Iterable[str]) -> None:
    longest_first = sorted(roots, key=len, reverse=True)

    def change(path: str) -> str:
        return next((relative(path, root) for root in longest_first if within(path, root)), path)

    for adapter in session.scalars(select(AdapterRow).where(AdapterRow.snapshot.is_not(None))).all():
        adapter.snapshot = change(adapter.snapshot or "")
    for checkpoint in session.scalars(select(CheckpointRow)).all():
        checkpoint.location = change(checkpoint.location)
    for job in session.scalars(select(JobRow)).all():
        job.place = change(job.place)
        job.request = job.request | {name: change(job.request[name]) for name in ("model", "output")}
    reading = RequestRow.status == "queued", RequestRow.kind.in_(("create", "load", "sample"))
    for request in session.scalars(select(RequestRow).where(*reading)).all():
        _change_request(request, change)


def _change_request(request: RequestRow, change: Callable[[str], str]) -> None:
    payload = unpack_payload(request.kind, request.payload or b"")
    weights = payload.frozen if request.kind == "sample" else payload
    if weights is None or weights.location is None:
        return
    request.holds = change(weights.location)
    weights = weights.model_copy(update={"location": request.holds})
    request.payload = pack_payload(
        payload.model_copy(update={"frozen": weights}) if request.kind == "sample" else weights
    )
