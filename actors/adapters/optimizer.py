"""Sum an adapter's gradient over the ranks, and apply it with AdamW."""

import math
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from pissa_serve.actors.adapters.flat_layout import ALIGNMENT, FlatLayout
from pissa_serve.actors.adapters.state import AdapterState, Bounds
from pissa_serve.actors.distributed.agreement import largest
from pissa_serve.actors.distributed.refusals import GradientDroppedError
from pissa_serve.actors.models.megatron.process_groups import Groups
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.training import AdamSettings, StepResult

MAX_NORM = math.sqrt(torch.finfo(torch.float32).max)
"""Above this, the squares that Adam keeps would overflow."""
MAX_WEIGHT = 1e38
"""Below this, a weight and its difference from PiSSA's start are finite, in bf16 too."""
TRIAL_ELEMENTS = 2**22
_STEPPED = ("weight", "exp_avg", "exp_avg_sq")


def commit_gradient(adapter: AdapterState, groups: Groups) -> None:
    """Add a finished request's gradient to the pending one."""
    adapter.tensors["grad"] = _total_gradient(adapter, groups)


def adam_step(adapter: AdapterState, settings: AdamSettings, groups: Groups) -> StepResult:
    """Like torch's AdamW followed by `zero_grad()`: with no gradient pending, nothing changes."""
    if "grad" not in adapter.tensors:
        return drop_gradient(adapter)
    norm = _norm(adapter.tensors["grad"], adapter.layout, groups)
    if not norm < MAX_NORM:
        drop_gradient(adapter)
        raise GradientDroppedError("The gradient's norm is not finite. It was dropped, and no step was taken.")
    return _apply(adapter, adapter.tensors["grad"], norm, settings)


def commit_and_step(adapter: AdapterState, settings: AdamSettings, groups: Groups) -> StepResult:
    """`commit_gradient` and `adam_step`, except that a refusal leaves the earlier pending gradient as it was."""
    gradient = _total_gradient(adapter, groups)
    norm = _norm(gradient, adapter.layout, groups)
    if not norm < MAX_NORM:
        raise InvalidRequestError("The gradient's norm is not finite. The request has changed nothing.")
    return _apply(adapter, gradient, norm, settings)


def drop_gradient(adapter: AdapterState) -> StepResult:
    adapter.tensors.pop("grad", None)
    return StepResult(grad_norm=0.0, step=int(adapter.tensors["step"]))


def _total_gradient(adapter: AdapterState, groups: Groups) -> Tensor:
    """Take the finished request's gradient, sum it over the ranks, and add the pending one, which stays as it is.

    Reducing now, not at the step, keeps the state between requests independent of the layout, so that a checkpoint
    with a pending gradient resumes bit for bit.
    """
    gradient = adapter.tensors.pop("partial")
    for region in adapter.layout.regions:
        tensor, data = (groups.etp, groups.expert_dp) if region.experts else (groups.tp, groups.dp)
        if region.shared:
            tensor = groups.experts
        for group in (tensor, data) if region.replicated else (data,):
            if group.size() > 1:
                dist.all_reduce(gradient[region.elements], group=group)
    if "grad" in adapter.tensors:
        gradient += adapter.tensors["grad"]
    return gradient


def _apply(adapter: AdapterState, gradient: Tensor, norm: float, settings: AdamSettings) -> StepResult:
    """A refusal changes nothing, and leaves `gradient` as it is."""
    state = adapter.tensors
    clipping = min(1.0, settings.grad_clip_norm / (norm + 1e-6)) if settings.grad_clip_norm else 1.0
    bounds = _bounds_after_step(adapter, norm, settings)
    safe = bounds.weight < MAX_WEIGHT
    if largest(not safe and _overflows(state, gradient, clipping, settings)):
        raise InvalidRequestError(
            "The step would make weights infinite. Lower the learning rate or the weight decay. "
            "The request has changed nothing."
        )
    if clipping < 1:
        gradient.mul_(clipping)
    state.pop("grad", None)
    adapter.weights_changed(bounds if safe else None)
    _adamw(state, gradient, settings)
    return StepResult(grad_norm=norm, step=int(state["step"]))


def _bounds_after_step(adapter: AdapterState, norm: float, settings: AdamSettings) -> Bounds:
    """They prove nearly every step safe, without a look at the tensors."""
    weight, moment = adapter.bounds or (_largest(adapter.tensors["weight"]), _largest(adapter.tensors["exp_avg"]))
    moment = max(moment, norm)
    decayed = weight * abs(1 - settings.learning_rate * settings.weight_decay)
    return Bounds(decayed + settings.learning_rate / (1 - settings.beta1) * moment / settings.eps, moment)


def _largest(values: Tensor) -> float:
    return torch.stack(values.aminmax()).abs().max().item() if len(values) else 0.0


def _overflows(state: Mapping[str, Tensor], gradient: Tensor, clipping: float, settings: AdamSettings) -> bool:
    """Take the step on copies, a piece at a time."""
    for start in range(0, len(gradient), TRIAL_ELEMENTS):
        piece = slice(start, start + TRIAL_ELEMENTS)
        trial = {kind: state[kind][piece].clone() for kind in _STEPPED} | {"step": state["step"].clone()}
        _adamw(trial, gradient[piece] * clipping, settings)
        if not trial["weight"].abs().max() < MAX_WEIGHT:
            return True
    return False


def _adamw(state: Mapping[str, Tensor], gradient: Tensor, settings: AdamSettings) -> None:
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


def _norm(gradient: Tensor, layout: FlatLayout, groups: Groups) -> float:
    """Each element counts on one of the ranks that hold it."""
    place = groups.place
    squares = torch.zeros((), dtype=torch.float64, device=groups.device)
    for region in layout.regions:
        tensor, data = (place.etp, place.expert_dp) if region.experts else (place.tp, place.dp)
        if data == 0 and (tensor == 0 or not region.replicated) and (place.ep == 0 or not region.shared):
            # A single fp32 sum over millions of elements would lose digits.
            norms = gradient[region.elements].view(-1, ALIGNMENT).norm(dim=1)
            squares += norms.double().square().sum()
    squares = squares.cpu()
    if place.layout.ranks > 1:
        dist.all_reduce(squares)
    return math.sqrt(squares.item())
