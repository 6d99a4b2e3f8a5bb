"""Tinker's pages, which go by offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Query
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from pissa_serve.service.http.context import Caller
from pissa_serve.service.http.tinker.names import check_project
from pissa_serve.service.records.tables import Record

MAX_PAGE = 1000


@dataclass(frozen=True)
class _Listing:
    """What is `accessible` includes the checkpoints that others share."""

    caller: Caller
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0
    access_scope: Literal["owned", "accessible"] = "owned"
    project_id: str | None = None

    def page(
        self, session: Session, table: type[Record], query: Select[Record]
    ) -> tuple[Sequence[Record], dict[str, int]]:
        """The rows, newest first, and their cursor."""
        check_project(self.caller, self.project_id)
        if self.access_scope == "owned":
            query = query.where(table.tenant == self.caller.tenant)
        total = session.scalar(select(func.count()).select_from(query.subquery())) or 0
        rows = session.scalars(query.order_by(table.number.desc()).offset(self.offset).limit(self.limit)).all()
        return rows, {"offset": self.offset, "limit": self.limit, "total_count": total}


Listing = Annotated[_Listing, Depends()]
