"""Translates `create_model` and `load_weights` into a request for an adapter."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any, get_args

from pissa_serve.actors.formats.projection import ANY_NUMBER, HEAD, Projection, wide_enough
from pissa_serve.actors.formats.targets import names_of
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.lora import ExpertSharing, LoraSettings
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
_CHOICES = {"init": get_args(Init), "expert_sharing": get_args(ExpertSharing)}
"""Our own settings, for which Tinker's clients have only `user_metadata`."""


def fresh_adapter(server: Services, body: CreateModel, session_labels: Mapping[str, str]) -> dict[str, Any]:
    """The session's metadata gives the default for its models."""
    config, pool = body.lora_config, server.pools.records.serving(split_model(body.base_model)[0])
    init = _asked(body) or _chosen(session_labels, "init") or "lora"
    sharing = _chosen(body.user_metadata or {}, "expert_sharing") or _chosen(session_labels, "expert_sharing")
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
        "expert_sharing": sharing or "none",
        "targets": names_of(chosen, every, settings),
        "seed": drawn if config.seed is None else config.seed,
    }


def stored_adapter(server: Services, principal: Principal, body: LoadWeights) -> dict[str, Any]:
    """Beyond Tinker's own paths, the id of an init job or of any checkpoint will do."""
    with server.database.transaction() as session:
        if body.path.startswith("job-"):
            job = find_job(session, principal, body.path, shared=True)
            stored = {"init": "pissa"} | job_request(server.settings, job)
            origin, model = {"job": job.id}, stored["model"]
        else:
            lookup = kept_checkpoint if body.path.startswith("checkpoint-") else find_checkpoint
            row = lookup(session, principal, body.path)
            stored = {"init": row.init, **(row.settings or {})}
            origin, model = {"checkpoint": row.id}, server.pools.records.get(row.pool).name
    if (asked := _asked(body)) and asked != stored["init"]:
        raise InvalidRequestError(f"{body.path} was initialized as {stored['init']}, and cannot go on as {asked}.")
    sharing = stored.get("expert_sharing", "none")
    if (asked := _chosen(body.user_metadata or {}, "expert_sharing")) and asked != sharing:
        raise InvalidRequestError(f"{body.path} has the expert_sharing {sharing}, and cannot go on with {asked}.")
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


def _asked(body: CreateModel | LoadWeights) -> str | None:
    by_suffix, by_metadata = split_model(body.base_model or "")[1], _chosen(body.user_metadata or {}, "init")
    if by_suffix and by_metadata not in (None, by_suffix):
        raise InvalidRequestError(
            f"The model's suffix {PISSA_SUFFIX} contradicts the init {by_metadata} in user_metadata."
        )
    return by_suffix or by_metadata


def _chosen(metadata: Mapping[str, str], setting: str) -> str | None:
    if (choice := metadata.get(setting)) is None:
        return None
    if choice.lower() not in _CHOICES[setting]:
        known = " or ".join(_CHOICES[setting])
        raise InvalidRequestError(f"The {setting} {choice[:50]!r} in user_metadata is not supported. Use {known}.")
    return choice.lower()
