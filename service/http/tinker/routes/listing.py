"""Tinker's pages, which go by offset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from fastapi import Depends, Query
from sqlalchemy import Select, func, select
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.http.context import Caller
from pissa_serve.service.records.tables import Record

MAX_PAGE = 1000


@dataclass(frozen=True)
class _Listing:
    """Tenants share nothing, so only the administrator has access to more than it owns."""

    caller: Caller
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE)] = 100
    offset: Annotated[int, Query(ge=0, lt=2**31)] = 0
    access_scope: Literal["owned", "accessible"] = "owned"
    project_id: str | None = None

    def page(
        self, session: Session, table: type[Record], query: Select[Record]
    ) -> tuple[Sequence[Record], dict[str, int]]:
        """The rows, newest first, and their cursor."""
        if self.project_id is not None:
            raise InvalidRequestError("project_id is not supported.")
        if self.access_scope == "owned":
            query = query.where(table.tenant == self.caller.tenant)
        total = session.scalar(select(func.count()).select_from(query.subquery())) or 0
        rows = session.scalars(query.order_by(table.number.desc()).offset(self.offset).limit(self.limit)).all()
        return rows, {"offset": self.offset, "limit": self.limit, "total_count": total}


Listing = Annotated[_Listing, Depends()]
