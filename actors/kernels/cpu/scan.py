"""The scan on a CPU: one step for all sequences' first chunks, one for their second, and so on."""

import torch
from torch import Tensor

from pissa_serve.actors.kernels.row_groups import RowGroups


def scan(transitions: Tensor, increments: Tensor, sequences: RowGroups, backward: bool) -> Tensor:
    states, sizes = torch.zeros_like(increments), sequences.sizes.long()
    direction, first = (-1, sequences.ends - 1) if backward else (1, sequences.ends - sizes)
    for step in range(int(sizes.max()) - 1):
        chunks = first[sizes > step + 1].long() + direction * step
        transition = transitions[chunks].mT if backward else transitions[chunks]
        states[chunks + direction] = transition @ states[chunks] + increments[chunks]
    return states
