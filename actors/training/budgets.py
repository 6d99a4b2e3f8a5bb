"""The budgets of a pool's ranks: those that were set, and for the rest a share of the free memory."""

import torch

from pissa_serve.actors.distributed.agreement import largest
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.training.orders import TrainerSettings
from pissa_serve.actors.training.shares import SHARES, share_out
from pissa_serve.clients.schemas.pools import Budgets


def choose_budgets(stage: Stage, settings: TrainerSettings) -> Budgets:
    """Collective, once the base is loaded. All ranks get the budgets of the one with the least room."""
    given = {name: value for name in SHARES if (value := getattr(settings, name)) is not None}
    if stage.groups.device.type != "cuda":
        return Budgets(**given)
    torch.cuda.empty_cache()
    free = -largest(-torch.cuda.mem_get_info()[0])
    activation_bytes = largest(stage.activation_bytes_per_token(settings.recompute))
    return share_out(free, activation_bytes, largest(stage.cache_bytes_per_token), given)
