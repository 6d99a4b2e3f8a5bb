"""What a client asks first, and its session."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request

from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.gate import key_in
from pissa_serve.service.http.tinker import names, sessions
from pissa_serve.service.http.tinker.bodies import CreateSession, InSession
from pissa_serve.service.http.tinker.routes.listing import Listing
from pissa_serve.service.http.tokens import token_for
from pissa_serve.service.records.tables import AdapterRow, visible
from pissa_serve.service.records.tinker_tables import SamplerRow, SessionRow

router = APIRouter()


@router.post("/client/config")
async def client_config(server: Server) -> dict[str, Any]:
    return {
        # Otherwise the SDK holds a call's first chunk back until all others are accepted. It then hangs for good if
        # one is refused, and the pool cannot begin, or make room in the queue, while they arrive.
        "parallel_fwdbwd_chunks": False,
        "fwdbwd_max_chunk_bytes_count": min(5_000_000, server.settings.max_body_bytes // 2),
        "pjwt_auth_enabled": True,  # for whoami
        "proto_compress_fwdbwd": True,
        "sample_max_concurrent_requests": 128,  # each holds a poll open
    }


@router.post("/auth/token")
async def exchange_key(request: Request, caller: Caller) -> dict[str, Any]:
    return {"jwt": token_for(caller.tenant, key_in(request.headers))}


@router.post("/client/dynamic_config")
async def dynamic_config() -> dict[str, Any]:
    return {"sample_cancel_enabled": True}


@router.post("/telemetry")
async def telemetry() -> dict[str, Any]:
    """It is neither read nor kept."""
    return {"status": "accepted"}


@router.get("/healthz")
async def healthz() -> dict[str, Any]:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
def capabilities(server: Server) -> dict[str, Any]:
    models = [
        {
            "model_name": name,
            "max_context_length": pool.settings["max_sequence_tokens"],
            "trainable": True,
            "sampleable": True,
        }
        for pool in server.pools.records.all()
        if pool.wanted
        for name in (pool.name, names.model_name(pool.name, "pissa"))
    ]
    return {"supported_models": models}


@router.post("/create_session")
def create_session(body: CreateSession, caller: Caller, server: Server) -> dict[str, Any]:
    names.check_project(caller, body.project_id)
    return {"session_id": sessions.open_session(server, caller, body)}


@router.post("/session_heartbeat")
def heartbeat(body: InSession, caller: Caller, server: Server) -> dict[str, Any]:
    if not sessions.hear(server, caller, body.session_id):
        raise HTTPException(410, "The session has finished.")
    return {}


@router.post("/sessions/{session_id}/finish", status_code=204)
def finish_session(session_id: str, caller: Caller, server: Server) -> None:
    sessions.finish(server, caller, session_id)


@router.get("/sessions")
def list_sessions(listing: Listing, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        rows, _ = listing.page(session, SessionRow, visible(SessionRow, caller))
    return {"sessions": [row.id for row in rows]}


@router.get("/sessions/{session_id}")
def get_session(session_id: str, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        row = sessions.find_session(session, caller, session_id)
        runs = names.runs(caller, row.id).order_by(AdapterRow.number)
        samplers = visible(SamplerRow, caller).where(SamplerRow.session == row.id).order_by(SamplerRow.number)
        return {
            "training_run_ids": [run.name for run in session.scalars(runs)],
            "sampler_ids": [sampler.id for sampler in session.scalars(samplers)],
            "user_metadata": row.labels,
            "display_name": row.display_name,
        }
