"""The shape of a PiSSA adapter that PEFT has trained from a given start, if the two fit. No torch."""

import math
from collections.abc import Mapping

from pissa_serve.actors.adapters.peft_import import PeftAdapter
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.models.stage import Outline
from pissa_serve.clients.errors import ArtifactError
from pissa_serve.clients.schemas.lora import LoraSettings


def check_unconverted(adapter: PeftAdapter) -> None:
    if adapter.record is not None:
        raise ArtifactError(
            f"The adapter at {adapter.store.location} is already an ordinary LoRA for "
            f"{str(adapter.record.get('model'))[:200]}. Use it by itself."
        )


def job_ranks(adapter: PeftAdapter, index: CheckpointIndex, architecture: Outline) -> dict[str, int]:
    """The rank of each projection's start in an init job, given its step-zero checkpoint."""
    if index.init != "pissa":
        raise ArtifactError(
            f"The init job's start is {index.init}, which leaves the model as it is. An adapter that was trained from "
            "it is already an ordinary LoRA: use it by itself."
        )
    if adapter.config.says_pissa:
        raise ArtifactError(
            f"The adapter was initialized with {adapter.config.init}, so its start is PEFT's own and not an init "
            "job's. Convert it with `pissa convert` and --model, without --artifact."
        )
    started = select_projections(architecture.projections, index.settings)
    return {p.name: p.rank_under(index.settings) for p in started}


def check_ranks(adapter: PeftAdapter, ranks: Mapping[str, int], start: str) -> None:
    """PEFT joins an expert's gate and up, after which each has the components of both."""
    for name, rank in ranks.items():
        if (found := adapter.found.get(name)) is None:
            raise not_from(start, f"it has nothing for {name}")
        if found.rank != rank and not (found.paired and found.rank == 2 * rank):
            converted = ", as if it had been converted already" if found.rank == 2 * rank else ""
            raise not_from(start, f"{name} has rank {found.rank} and not {rank}{converted}")


def not_from(start: str, why: str) -> ArtifactError:
    return ArtifactError(f"The adapter was not trained from {start}: {why}.")


def continued_settings(adapter: PeftAdapter, index: CheckpointIndex, architecture: Outline) -> LoraSettings:
    """The job's, but for what PEFT has done to its experts: untied them, joined gate and up, or added the others."""
    ranks, settings = job_ranks(adapter, index, architecture), index.settings
    check_ranks(adapter, ranks, "the init job")
    for name, found in adapter.found.items():
        if not math.isclose(found.scale, settings.scale, rel_tol=1e-9):
            raise not_from("the init job", f"{name} has the scale {found.scale:g} and not {settings.scale:g}")
    if beyond := [p.name for p in adapter.projections if p.expert is None and p.name not in ranks]:
        raise not_from("the init job", f"it also adapts {beyond[0]}")
    changes: dict[str, object] = {"expert_sharing": "none", "expert_rank": adapter.settings.expert_rank}
    if adapter.found.keys() != ranks.keys():
        changes |= {"targets": adapter.settings.targets, "layers": adapter.settings.layers}
    return settings.model_copy(update=changes)
