"""Which models can compute once what several sequences begin with. No torch."""

from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.description.mixers import DeltaNet
from pissa_serve.actors.models.stage import Outline


def can_branch(model: Outline) -> bool:
    """Only our own attention lets sequences part ways. In other models, just those that are equal throughout share."""
    return isinstance(model, Architecture) and not any(isinstance(x.mixer, DeltaNet) for x in model.decoder.layers)
