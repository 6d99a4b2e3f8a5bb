"""A sampling client's requests."""

from typing import Any

from fastapi import APIRouter
from starlette.concurrency import run_in_threadpool

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.checkpoints import EXPORTS
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import bodies, names, sessions
from pissa_serve.service.http.tinker.samples import read_sample, sample_note
from pissa_serve.service.records.intake import Identity
from pissa_serve.service.records.tinker_tables import SamplerRow

router = APIRouter()


@router.post("/create_sampling_session")
def create_sampler(body: bodies.CreateSamplingSession, caller: Caller, server: Server) -> dict[str, Any]:
    pools = server.pools.records
    pool = pools.serving(names.split_model(body.base_model)[0]) if body.base_model else None
    sampler = sessions.sampler_id(body.session_id, body.sampling_session_seq_id)
    row = SamplerRow(id=sampler, tenant=caller.tenant, session=body.session_id, path=body.model_path)
    if body.model_path:
        with server.database.transaction() as session:
            checkpoint = names.find_checkpoint(session, caller, body.model_path)
        if checkpoint.format in EXPORTS:
            raise InvalidRequestError(f"{body.model_path} is an export. Sample from weights or sampler_weights.")
        row.checkpoint = checkpoint.id
        row.model = names.model_name((pool or pools.get(checkpoint.pool)).name, checkpoint.init)
    elif pool:
        row.model = pool.name
    else:
        raise InvalidRequestError("Give a base_model or a model_path.")
    sessions.add_sampler(server, row)
    return {"sampling_session_id": sampler}


@router.get("/samplers/{sampler_id}")
def get_sampler(sampler_id: str, caller: Caller, server: Server) -> dict[str, Any]:
    row = sessions.find_sampler(server, caller, sampler_id)
    return {"sampler_id": row.id, "base_model": row.model, "model_path": row.path}


@router.post("/asample")
async def sample(body: bodies.SampleBody, caller: Caller, server: Server) -> dict[str, Any]:
    sampler = await run_in_threadpool(sessions.find_sampler, server, caller, body.sampling_session_id)
    request = read_sample(body, names.split_model(sampler.model)[0], sessions.weights_of(sampler))
    identity = Identity(key=f"{sampler.id}:{body.seq_id}", note=sample_note(body))
    row = await server.samples.submit(caller, request, identity)
    return {"request_id": row.id, "sample_sequence_ids": [f"{row.id}:{each}" for each in range(request.num_samples)]}
