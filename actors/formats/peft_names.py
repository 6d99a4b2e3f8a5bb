"""Projections that PEFT and transformers see otherwise than their name and shape say."""

from collections.abc import Sequence
from dataclasses import dataclass

from pissa_serve.actors.formats.projection import HEAD, Projection

_BESIDE_A_TOWER = "model.language_model."


@dataclass(frozen=True, slots=True)
class OwnHead(Projection):
    """An output head is `lm_head` to users, whatever its model calls it."""

    module: str = HEAD
    """Its path in transformers' model."""
    borrowed: tuple[tuple[str, str], ...] = ()
    """Parameters that the checkpoint lacks because the model ties them, each with the tensor that fills it."""


@dataclass(frozen=True, slots=True)
class FlippedExpert(Projection):
    """It is held as [in, out] without the `is_transposed` mark that PEFT goes by, so PEFT takes outputs for inputs."""


def module_path(projection: Projection) -> str:
    return projection.module if isinstance(projection, OwnHead) else projection.name


def path_with_tower(path: str, projection: Projection) -> str:
    """A module's path in the class that has the tower too, where `AutoModelForCausalLM` builds the decoder alone."""
    if projection.stored.tensor.startswith(_BESIDE_A_TOWER) and path.startswith("model.layers."):
        return _BESIDE_A_TOWER + path.removeprefix("model.")
    return path


def tower_warning(projections: Sequence[Projection]) -> str | None:
    """For an adapter's README. No one spelling of its keys is loaded by both classes."""
    if all(path_with_tower(p.name, p) == p.name for p in projections):
        return None
    return (
        "**Load the model with `AutoModelForCausalLM`,** which leaves its tower out. The class with the tower names "
        "the layers differently, and would run without the adapter."
    )
