"""An adapter's loss and gradient norm by step. Each request leaves a point, and reading folds points into steps."""

from collections.abc import Iterable
from typing import Any

from sqlalchemy import delete, insert, select
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.adapters import History, StepRecord
from pissa_serve.service.records.entries import Ending
from pissa_serve.service.records.tables import PointRow

KEPT_REQUESTS = 20_000
_BLANK = dict.fromkeys(("loss", "weight", "step", "grad_norm"))
_ADD = insert(PointRow)


def add(session: Session, endings: Iterable[Ending]) -> None:
    """A pass gives `loss` and `weight`, a step `step` and `grad_norm`. A point with neither drops the gradient."""
    rows = [{"adapter": e.request.adapter, "seq": e.request.seq, **_BLANK, **(e.point or {})} for e in endings]
    if rows:
        session.connection().execute(_ADD, rows)


def trim(session: Session, adapter_id: str, latest: int | None = None) -> None:
    """All of it, or what lies too far before the `latest` request."""
    old = [] if latest is None else [PointRow.seq < latest - KEPT_REQUESTS]
    session.connection().execute(delete(PointRow).where(PointRow.adapter == adapter_id, *old))


def read(session: Session, adapter_id: str) -> History:
    query = select(PointRow.loss, PointRow.weight, PointRow.step, PointRow.grad_norm)
    return fold(session.execute(query.where(PointRow.adapter == adapter_id).order_by(PointRow.seq)))


def fold(points: Iterable[Any]) -> History:
    steps: list[StepRecord] = []
    loss = weight = 0.0
    reached = 0
    for point in points:
        if point.loss is not None:
            loss, weight = loss + point.loss, weight + point.weight
            if point.step is None:
                continue
        if point.grad_norm is not None and point.step > reached:
            steps.append(StepRecord(step=point.step, loss=loss / weight if weight else None, grad_norm=point.grad_norm))
        reached = reached if point.step is None else point.step
        while steps and steps[-1].step > reached:  # a load went back to before them
            steps.pop()
        loss = weight = 0.0
    return History(steps=tuple(steps))
