"""A short causal convolution of each channel, over sequences laid end to end."""

import torch
from torch import Tensor


def convolve_packed(rows: Tensor, taps: Tensor, positions: Tensor) -> Tensor:
    """`taps` is fp32 [taps, channels], with the newest token's last. No token sees past its sequence's start."""
    total = rows * taps[-1]
    for back in range(1, len(taps)):
        total = total.addcmul(rows.roll(back, 0).where(positions[:, None] >= back, 0), taps[-1 - back])
    return total.to(rows.dtype)


def last_rows(rows: Tensor, count: int, ends: Tensor, positions: Tensor) -> Tensor:
    """[sequences, count, channels]: the last rows of the sequences that end at `ends`. Zeros precede a short one."""
    back = torch.arange(count - 1, -1, -1, device=rows.device)
    last = (ends - 1).long()
    exists = back <= positions.index_select(0, last)[:, None]
    chosen = rows.index_select(0, (last[:, None] - back).clamp(min=0).flatten())
    return chosen.view(*exists.shape, rows.shape[1]).where(exists[:, :, None], 0)
