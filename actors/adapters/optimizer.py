"""Sum an adapter's gradient over the ranks, and apply it with AdamW."""

import math

import torch
import torch.distributed as dist
from torch.optim.adamw import adamw

from pissa_serve.actors.adapters.flat_layout import ALIGNMENT
from pissa_serve.actors.adapters.state import AdapterState
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.training import AdamSettings, StepResult


def commit_gradient(adapter: AdapterState, groups: Groups) -> None:
    """Add a finished request's gradient to the pending one.

    Reducing now, not at the step, keeps the state between requests independent of the layout, so that a checkpoint
    with a pending gradient resumes bit for bit.
    """
    partial = adapter.tensors.pop("partial")
    for region in adapter.layout.regions:
        tensor, data = (groups.etp, groups.expert_dp) if region.experts else (groups.tp, groups.dp)
        for group in (tensor, data) if region.replicated else (data,):
            if group.size() > 1:
                dist.all_reduce(partial[region.elements], group=group)
    if "grad" in adapter.tensors:
        adapter.tensors["grad"] += partial
    else:
        adapter.tensors["grad"] = partial


def adam_step(adapter: AdapterState, settings: AdamSettings, groups: Groups) -> StepResult:
    """Like torch's AdamW followed by `zero_grad()`: with no gradient pending, nothing changes."""
    state = adapter.tensors
    if "grad" not in state:
        return StepResult(grad_norm=0.0, step=int(state["step"]))
    norm = _gradient_norm(adapter, groups)
    gradient = state.pop("grad")
    # Above this, the squares that Adam keeps would overflow.
    if not norm < math.sqrt(torch.finfo(torch.float32).max):
        raise InvalidRequestError("The gradient's norm is not finite. The gradient was dropped, and no step was taken.")
    if settings.grad_clip_norm and (factor := settings.grad_clip_norm / (norm + 1e-6)) < 1:
        gradient.mul_(factor)
    adapter.weights_changed()
    adamw(
        [state["weight"]],
        [gradient],
        [state["exp_avg"]],
        [state["exp_avg_sq"]],
        [],
        [state["step"]],
        fused=True,
        amsgrad=False,
        beta1=settings.beta1,
        beta2=settings.beta2,
        lr=settings.learning_rate,
        weight_decay=settings.weight_decay,
        eps=settings.eps,
        maximize=False,
    )
    return StepResult(grad_norm=norm, step=int(state["step"]))


def _gradient_norm(adapter: AdapterState, groups: Groups) -> float:
    """Each element counts on one of the ranks that hold it."""
    place = groups.place
    squares = torch.zeros((), dtype=torch.float64, device=groups.device)
    for region in adapter.layout.regions:
        tensor, data = (place.etp, place.expert_dp) if region.experts else (place.tp, place.dp)
        if data == 0 and (tensor == 0 or not region.replicated):
            # A single fp32 sum over millions of elements would lose digits.
            norms = adapter.tensors["grad"][region.elements].view(-1, ALIGNMENT).norm(dim=1)
            squares += norms.double().square().sum()
    squares = squares.cpu()
    dist.all_reduce(squares)
    return math.sqrt(squares.item())
