"""Accepts sampling requests."""

import secrets
from datetime import timedelta

from sqlalchemy.orm import Session

from pissa_serve.actors.sampling.orders import sample_length
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.checkpoints import EXPORTS
from pissa_serve.clients.schemas.pools import Budgets
from pissa_serve.clients.schemas.sampling import SampleRequest, SamplingRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.operations.intake import Intake, digest
from pissa_serve.service.operations.origins import pin
from pissa_serve.service.records.intake import Entry, Identity, Submission
from pissa_serve.service.records.payloads import Frozen, Sampling, pack_payload
from pissa_serve.service.records.pools import serving
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import now


class Samples:
    def __init__(self, settings: Settings, intake: Intake) -> None:
        self._settings, self._intake = settings, intake

    async def submit(self, principal: Principal, request: SamplingRequest, identity: Identity) -> FutureState:
        def check(session: Session, _: object) -> Entry:
            pool = serving(session, request.model)
            cache_tokens = pool.settings["cache_tokens"]
            length = sample_length(
                request, pool.facts["vocab_size"], pool.settings["max_sequence_tokens"], cache_tokens
            )
            tokens = len(request.prompt) + request.num_samples * (length - len(request.prompt))
            if request.max_tokens is None:  # it ends when it fills the cache, whose size the ranks may have chosen
                tokens = min(tokens, cache_tokens or Budgets().cache_tokens)
            payload = Sampling(
                request=SampleRequest(**request.model_dump(include=set(SampleRequest.model_fields))),
                seed=secrets.randbits(63) if request.seed is None else request.seed,
                frozen=self._frozen(session, principal, request.checkpoint) if request.checkpoint else None,
            )
            holds = payload.frozen.location if payload.frozen else None
            return Entry(pack_payload(payload), tokens, pool, holds=holds, large_result=True)

        hashed = digest("sample", None, identity, request)
        return await self._intake.accept(Submission(principal, "sample", None, identity, hashed, check))

    def _frozen(self, session: Session, principal: Principal, checkpoint_id: str) -> Frozen:
        row = kept_checkpoint(session, principal, checkpoint_id)
        pin(session, row.location)
        if row.format in EXPORTS:
            raise InvalidRequestError(f"{row.id} is an export. Sample from a training or sampler checkpoint.")
        if row.renewed:
            row.expires = now() + timedelta(seconds=self._settings.sampler_seconds)
        return Frozen(id=row.id, location=row.location, dtype=row.dtype, expert_dtype=row.expert_dtype)
