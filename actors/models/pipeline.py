"""Move micro-batches through the pipeline stages."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.models.batch import Batch
from pissa_serve.actors.models.stage import Stage

Finish = Callable[[int, Tensor], Tensor | None]
"""Called on the last stage with a batch's index and final hidden states. In training it returns their gradient."""


@torch.no_grad()
def run_forward(stage: Stage, batches: Sequence[Batch], finish: Finish) -> None:
    for index, batch in enumerate(batches):
        output = stage.forward(batch, _exchange(stage, -1, receive=batch))
        if stage.groups.place.last_stage:
            finish(index, output)
        _exchange(stage, +1, send=output)


@torch.enable_grad()
def run_forward_backward(stage: Stage, batches: Sequence[Batch], finish: Finish) -> None:
    """One forward, one backward: a stage never keeps the activations of more batches than there are stages."""
    place = stage.groups.place
    ahead = place.layout.pp - 1 - place.pp
    in_flight: deque[tuple[Tensor | None, Tensor]] = deque()
    input_gradient = None
    for step in range(len(batches) + ahead):
        forward = batches[step] if step < len(batches) else None
        backward = batches[step - ahead] if step >= ahead else None
        received = _exchange(stage, -1, send=input_gradient, receive=forward)
        output = None
        if forward is not None:
            output = stage.forward(forward, received)
            in_flight.append((received, output))
        gradient = _exchange(stage, +1, send=output, receive=backward)
        if backward is not None:
            received, output = in_flight.popleft()
            output.backward(finish(step, output.detach()) if place.last_stage else gradient)
            input_gradient = None if received is None else received.grad
    _exchange(stage, -1, send=input_gradient)


def _exchange(stage: Stage, direction: int, send: Tensor | None = None, receive: Batch | None = None) -> Tensor | None:
    """Trade with a neighbouring stage, if there is one. Sending and receiving together, neither waits on the other."""
    group, neighbour = stage.groups.pp, stage.groups.place.pp + direction
    if not 0 <= neighbour < group.size():
        return None
    peer = dist.get_global_rank(group, neighbour)
    received = None if receive is None else stage.boundary(receive)
    operations = [] if send is None else [dist.P2POp(dist.isend, send.detach().contiguous(), peer, group)]
    if received is not None:
        operations.append(dist.P2POp(dist.irecv, received, peer, group))
    for work in dist.batch_isend_irecv(operations) if operations else ():
        work.wait()
    return received
