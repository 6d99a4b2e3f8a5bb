"""What must stay in the store for now, though its owner has deleted it or something newer has replaced it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.jobs import UNFINISHED
from pissa_serve.service.base.places import real, recorded, within
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records.tables import HoldRow, JobRow, PoolRow, RequestRow, now


@dataclass(frozen=True)
class Holds:
    paths: frozenset[str]

    def cover(self, path: str) -> bool:
        return any(within(held, path) or within(path, held) for held in self.paths)


def held_together(paths: Sequence[str]) -> str | None:
    """A request's `holds`: a path on each line. No request can name one that has a line break."""
    return "\n".join(paths) or None


def read_holds(session: Session, settings: Settings) -> Holds:
    """What queued requests, unfinished jobs, running pools and backups read."""
    queued = select(RequestRow.holds).where(RequestRow.status == "queued", RequestRow.holds.is_not(None)).distinct()
    jobs = session.scalars(select(JobRow.request).where(JobRow.status.in_(UNFINISHED)))
    pools = session.scalars(select(PoolRow.settings).where(PoolRow.wanted))
    models = [recorded(settings, real(each["model"])) for each in (*jobs, *pools)]
    backups = select(HoldRow.path).where(HoldRow.until > now())
    read = [path for paths in session.scalars(queued) for path in (paths or "").split("\n")]
    return Holds(frozenset(filter(None, (*read, *models, *session.scalars(backups)))))
