"""Projections that PEFT and transformers see otherwise than their name and shape say."""

from dataclasses import dataclass

from pissa_serve.actors.formats.projection import HEAD, Projection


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
