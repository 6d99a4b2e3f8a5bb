"""Accepts sampling requests."""

import secrets
from datetime import timedelta

from sqlalchemy.orm import Session

from pissa_serve.actors.sampling.orders import TOKENS_OF_A_TARGET, check_wanted_routing, sample_length
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.checkpoints import EXPORTS
from pissa_serve.clients.schemas.pools import Budgets
from pissa_serve.clients.schemas.sampling import SampleRequest, SamplingRequest
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.operations.in_flight import newest_in_flight
from pissa_serve.service.operations.intake import Intake, digest
from pissa_serve.service.operations.origins import pin
from pissa_serve.service.records.intake import Entry, Identity, Submission
from pissa_serve.service.records.payloads import Frozen, Sampling, pack_payload
from pissa_serve.service.records.pools import pool_routing, serving
from pissa_serve.service.records.requests import FutureState
from pissa_serve.service.records.tables import CheckpointRow, PoolRow, now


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
            check_wanted_routing(request, length, pool_routing(pool.facts))
            tokens = len(request.prompt) + request.num_samples * (length - len(request.prompt))
            if request.max_tokens is None:  # it ends when it fills the cache, whose size the ranks may have chosen
                tokens = min(tokens, cache_tokens or Budgets().cache_tokens)
            tokens += TOKENS_OF_A_TARGET * len(request.prompt_targets)
            payload = Sampling(
                request=SampleRequest.model_construct(
                    **{name: getattr(request, name) for name in SampleRequest.model_fields}
                ),
                seed=secrets.randbits(63) if request.seed is None else request.seed,
                frozen=self._weights(session, principal, request, pool),
            )
            holds = payload.frozen.location if payload.frozen else None
            return Entry(pack_payload(payload), tokens, pool, holds=holds, large_result=True)

        hashed = digest("sample", None, identity, request)
        return await self._intake.accept(Submission(principal, "sample", None, identity, hashed, check))

    def _weights(
        self, session: Session, principal: Principal, request: SamplingRequest, pool: PoolRow
    ) -> Frozen | None:
        if request.in_flight:
            newest = newest_in_flight(session, self._settings, principal, request.in_flight, pool)
            return newest if isinstance(newest, Frozen) else self._frozen(session, newest)
        if request.checkpoint:
            return self._frozen(session, kept_checkpoint(session, principal, request.checkpoint))
        return None

    def _frozen(self, session: Session, row: CheckpointRow) -> Frozen:
        pin(session, row.location)
        if row.format in EXPORTS:
            raise InvalidRequestError(f"{row.id} is an export. Sample from a training or sampler checkpoint.")
        if row.renewed:
            row.expires = now() + timedelta(seconds=self._settings.sampler_seconds)
        return Frozen(id=row.id, location=row.location, dtype=row.dtype, expert_dtype=row.expert_dtype)
