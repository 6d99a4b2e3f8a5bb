"""Writes requests' outcomes, with a fixed number of statements however many there are."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, bindparam, func, select, update
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import JobCancelledError, PissaError
from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.records import history, result_sizes, usage
from pissa_serve.service.records.entries import Ending, Gradient
from pissa_serve.service.records.notices import INLINE_BYTES, Ended
from pissa_serve.service.records.payloads import pack_result
from pissa_serve.service.records.tables import AdapterRow, RequestRow, now

_ANSWER = update(RequestRow).where(RequestRow.id == bindparam("request"), RequestRow.status == "queued")
_ADVANCE = (
    update(AdapterRow)
    .where(AdapterRow.id == bindparam("adapter"), AdapterRow.position < bindparam("seq"))
    .values(
        position=bindparam("seq"),
        **{
            column.key: func.coalesce(bindparam(f"new_{column.key}", type_=column.type), column)
            for column in (AdapterRow.step, AdapterRow.pending_passes, AdapterRow.missing_pass)
        },
    )
)


def write_endings(session: Session, pool_id: str, endings: Sequence[Ending]) -> list[Ended]:
    """Gives what each request's outcome now is. Of a cancel and an ending, the first to reach the log stands."""
    connection, moment = session.connection(), now()
    answers = {each.request.id: answer_values(each.result, each.changed, moment) for each in endings}
    answered = 0
    for changed in (False, True):  # one statement sets the same columns of all its rows
        rows = [{"request": id, **values} for id, values in answers.items() if values["replay"] == changed]
        answered += connection.execute(_ANSWER, rows).rowcount if rows else 0
    earlier = _ended_earlier(connection, list(answers), moment) if answered < len(endings) else {}
    fresh = [each for each in endings if each.request.id not in earlier]

    advances = [_advance(each, each.gradient, (each.point or {}).get("step")) for each in fresh]
    advances += [_advance(each, each.gradient_if_cancelled) for each in endings if each.request.id in earlier]
    if advances := [each for each in advances if each["adapter"]]:
        # In one order, so that no two transactions wait for each other's rows.
        connection.execute(_ADVANCE, sorted(advances, key=lambda each: (each["adapter"], each["seq"])))
    history.add(session, [each for each in fresh if each.point is not None])
    used: dict[str, Counter[str]] = defaultdict(Counter)
    for each in fresh:
        if each.used:
            used[each.request.tenant].update(each.used)
    usage.add_all(session, pool_id, used)
    sizes = ((each.request, len(answers[each.request.id]["result"] or b"")) for each in fresh)
    result_sizes.add(connection, ((request.tenant, pool_id, request.kind, size) for request, size in sizes))
    return [earlier.get(id) or _notice(id, values) for id, values in answers.items()]


def was_cancelled(ended: Ended) -> bool:
    return ended.error is not None and ended.error["code"] == JobCancelledError.code


def answer_values(result: Answer | PissaError | None, changed: bool, moment: datetime) -> dict[str, Any]:
    """For a request's row. Its payload is kept only for replays."""
    values: dict[str, Any] = {"finished": moment, "replay": changed} | ({} if changed else {"payload": None})
    if isinstance(result, PissaError):
        problem = Problem(code=result.code, message=redact(Problem.of(result).message))
        return values | {"status": "failed", "error": problem.model_dump(), "result": None}
    return values | {"status": "succeeded", "error": None, "result": result and pack_result(result)}


def _ended_earlier(connection: Connection, ids: Sequence[str], moment: datetime) -> dict[str, Ended]:
    """By a cancel, by their adapter's deletion, or by an attempt of this commit whose success was not heard."""
    among = RequestRow.id.in_(ids)
    connection.execute(update(RequestRow).where(among, RequestRow.status == "cancelled").values(status="failed"))
    rows = connection.execute(select(RequestRow.id, RequestRow.error, RequestRow.finished).where(among))
    errors = {row.id: row.error for row in rows if row.finished != moment}
    return {id: Ended(id, "failed", error) if error else Ended(id) for id, error in errors.items()}


def _advance(ending: Ending, gradient: Gradient | None, step: int | None = None) -> dict[str, Any]:
    return {
        "adapter": ending.request.adapter,
        "seq": ending.request.seq,
        "new_step": step,
        "new_pending_passes": gradient and gradient.passes,
        "new_missing_pass": gradient and gradient.incomplete,
    }


def _notice(request_id: str, values: dict[str, Any]) -> Ended:
    if len(values["result"] or b"") > INLINE_BYTES:
        return Ended(request_id)
    return Ended(request_id, values["status"], values["error"], values["result"])
