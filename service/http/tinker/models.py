"""Translates `create_model` and `load_weights` into a request for an adapter."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any

from pissa_serve.actors.formats.projection import ANY_NUMBER, HEAD, Projection, wide_enough
from pissa_serve.actors.formats.targets import names_of
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.tinker.bodies import CreateModel, LoadWeights
from pissa_serve.service.http.tinker.names import PISSA_SUFFIX, find_checkpoint, run_name, split_model
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.records.jobs import find_job, job_request
from pissa_serve.service.records.projections import pool_projections
from pissa_serve.service.records.tables import PoolRow

LORA_ALPHA = 32
_FLAGS = ("train_attn", "train_mlp", "train_unembed")
_MIXER = re.compile(r"attn|attention|mixer|mamba|conv|temporal|lstm_layer", re.IGNORECASE)
_FEED_FORWARD = re.compile(r"mlp|ffn|feed_?forward|expert", re.IGNORECASE)
_INITS: dict[str, Init] = {"lora": "lora", "pissa": "pissa"}


def fresh_adapter(server: Services, body: CreateModel, session_labels: Mapping[str, str]) -> dict[str, Any]:
    """The session's metadata gives the default for its models."""
    config, pool = body.lora_config, server.pools.records.serving(split_model(body.base_model)[0])
    init = _asked(body) or _init_in(session_labels) or "lora"
    if not any(getattr(config, flag) for flag in _FLAGS):
        raise InvalidRequestError("One of train_attn, train_mlp and train_unembed must be true.")
    every, settings = pool_projections(pool), validated(LoraSettings, {"rank": config.rank})
    wanted = [p for p in every if getattr(config, _flag(p))]
    if not wanted:
        raise InvalidRequestError(f"{pool.name} has no projection of the kinds that are to be trained.")
    # The head is large, and would outweigh the layers where a rank is too large for most of them.
    chosen = wide_enough([p for p in wanted if p.name != HEAD], settings) + [p for p in wanted if p.name == HEAD]
    # Without a seed each run gets its own, which a repeat of the request must get again.
    drawn = int.from_bytes(hashlib.sha256(run_name(body.session_id, body.model_seq_id).encode()).digest()[:7])
    return {
        "model": pool.name,
        "init": init,
        "rank": config.rank,
        "alpha": config.rank if init == "pissa" else LORA_ALPHA,
        "targets": names_of(chosen, every, settings),
        "seed": drawn if config.seed is None else config.seed,
    }


def stored_adapter(server: Services, principal: Principal, body: LoadWeights) -> dict[str, Any]:
    """Beyond Tinker's own paths, the id of an init job or of any checkpoint will do."""
    init: Init | None
    with server.database.transaction() as session:
        if body.path.startswith("job-"):
            job = find_job(session, principal, body.path)
            origin, model, init = {"job": job.id}, job_request(server.settings, job)["model"], "pissa"
        else:
            lookup = kept_checkpoint if body.path.startswith("checkpoint-") else find_checkpoint
            row = lookup(session, principal, body.path)
            origin, model, init = {"checkpoint": row.id}, server.pools.records.get(row.pool).name, row.init
    if (asked := _asked(body)) and asked != init:
        raise InvalidRequestError(f"{body.path} was initialized as {init}, and cannot go on as {asked}.")
    return origin | {"model": split_model(body.base_model or model)[0], "optimizer": body.optimizer}


def trained_parts(settings: LoraSettings, pool: PoolRow) -> dict[str, bool]:
    every = pool_projections(pool, one_expert=True)
    # Any expert that a target names is represented by the first.
    targets = [re.sub(r"(?<=experts\.)\d+", ANY_NUMBER, target) for target in settings.targets or ()]
    flags = {_flag(p) for p in every if (any(map(p.matches, targets)) if targets else p.name != HEAD)}
    return {flag: flag in flags for flag in _FLAGS}


def _flag(projection: Projection) -> str:
    """By the modules that it lies in, since its own name, such as c_proj, may occur in both."""
    if projection.name == HEAD:
        return "train_unembed"
    mixes_tokens = _MIXER.search(projection.name) and not _FEED_FORWARD.search(projection.name)
    return "train_attn" if mixes_tokens and projection.expert is None else "train_mlp"


def _asked(body: CreateModel | LoadWeights) -> Init | None:
    by_suffix, by_metadata = split_model(body.base_model or "")[1], _init_in(body.user_metadata or {})
    if by_suffix and by_metadata == "lora":
        raise InvalidRequestError(f"The model's suffix {PISSA_SUFFIX} contradicts the init lora in user_metadata.")
    return by_suffix or by_metadata


def _init_in(metadata: Mapping[str, str]) -> Init | None:
    if (init := metadata.get("init")) is None:
        return None
    if init.lower() not in _INITS:
        raise InvalidRequestError(f"The init {init[:50]!r} in user_metadata is not supported. Use lora or pissa.")
    return _INITS[init.lower()]
