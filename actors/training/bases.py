"""Load the base on Megatron where it has a family there, and otherwise through transformers."""

from collections.abc import Callable
from functools import partial

import torch

from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.actors.models.megatron.stage import Stage as MegatronStage
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.models.transformers.outline import WholeModel
from pissa_serve.actors.sampling.cache import SampleCache
from pissa_serve.actors.sampling.paged import PagedCache
from pissa_serve.actors.training.orders import TrainerSettings


def load_base(
    source: ModelSource,
    architecture: Architecture | WholeModel,
    groups: Groups,
    weights: TensorReader,
    settings: TrainerSettings,
) -> tuple[Stage, Callable[[int], SampleCache]]:
    """This rank's stage, and what makes its cache for a budget of tokens."""
    dtype = getattr(torch, settings.dtype)
    if isinstance(architecture, Architecture):
        stage = MegatronStage(
            architecture, groups, weights, dtype, kernels=settings.kernels, recompute=settings.recompute
        )
        return stage, partial(PagedCache, stage)
    # These import transformers, which takes seconds.
    from pissa_serve.actors.models.transformers.stage import WholeStage
    from pissa_serve.actors.sampling.cohorts import CohortCache

    whole = WholeStage(source.config, architecture, groups, weights, dtype, recompute=settings.recompute)
    return whole, partial(CohortCache, whole)
