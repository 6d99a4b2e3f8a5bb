"""Polls, and results in Tinker's forms."""

import asyncio
from typing import Any

import msgpack
from fastapi import APIRouter, Response
from fastapi.responses import JSONResponse
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import NotFoundError, UnavailableError
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo
from pissa_serve.clients.schemas.columns import Scores
from pissa_serve.clients.schemas.problems import Problem
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import StepResult
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import names, sessions
from pissa_serve.service.http.tinker.bodies import CancelFuture, RetrieveFuture
from pissa_serve.service.http.tinker.messages import MEDIA_TYPE
from pissa_serve.service.http.tinker.passes import write_pass
from pissa_serve.service.http.tinker.samples import write_sample
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tinker_tables import SamplerRow

POLL_SECONDS = 25
"""The SDK gives a poll 45 seconds, and sends the next without a pause."""
PAUSE_SECONDS = 2

router = APIRouter()


@router.post("/retrieve_future")
async def retrieve_future(body: RetrieveFuture, caller: Caller, server: Server) -> Response:
    if sessions.is_sampler_id(body.request_id):  # that of an in-flight save, which nobody need wait for
        sampler = await run_in_threadpool(sessions.find_sampler, server, caller, body.request_id)
        return JSONResponse({"sampling_session_id": sampler.id})
    try:
        row = await server.futures.wait(caller, body.request_id, POLL_SECONDS)
    except UnavailableError as error:
        await asyncio.sleep(PAUSE_SECONDS)
        return JSONResponse({"queue_state": "paused_capacity", "queue_state_reason": redact(str(error))}, 408)
    if row.note is None:
        raise NotFoundError(f"{row.id} was not submitted through Tinker's protocol. Read it at /v1/futures.")
    if row.status == "queued":
        return JSONResponse({"queue_state": "active"}, 408)
    if row.error:
        failure = Problem(**row.error).as_error()
        return JSONResponse({"error": str(failure), "category": "user" if failure.status < 500 else "server"})
    result = await run_in_threadpool(_result, server, row, row.note)
    return Response(result, media_type=MEDIA_TYPE) if isinstance(result, bytes) else JSONResponse(result)


@router.post("/cancel_future", status_code=204)
async def cancel_future(body: CancelFuture, caller: Caller, server: Server) -> None:
    """The SDK sends this for a sample that its caller has abandoned."""
    await server.futures.cancel(caller, body.request_id)


def _result(server: Server, row: FutureState, note: dict[str, Any]) -> bytes | dict[str, Any]:
    stored = msgpack.unpackb(row.result) if row.result else None
    match row.kind:
        case "forward" | "forward_backward":
            return write_pass(Scores.model_validate(stored), note["columns"])
        case "sample":
            return write_sample(SampleResult.model_validate(stored), note)
        case "optim_step":
            return {"metrics": {"grad_norm": StepResult.model_validate(stored).grad_norm}}
        case "save":
            return _saved(server, CheckpointInfo.model_validate(stored), note["run"], note["sampler"])
        case _:
            return {"model_id": note["run"]}


def _saved(server: Server, checkpoint: CheckpointInfo, run: str, sampler_number: int | None) -> dict[str, Any]:
    if sampler_number is None:
        return {"path": names.tinker_path(run, checkpoint.format, checkpoint.name)}
    session_id = names.session_of(run)
    sampler, model = (
        sessions.sampler_id(session_id, sampler_number),
        names.model_name(checkpoint.model, checkpoint.init),
    )
    row = SamplerRow(id=sampler, tenant=checkpoint.tenant, session=session_id, model=model, checkpoint=checkpoint.id)
    sessions.add_sampler(server, row)
    return {"sampling_session_id": sampler}
