"""Run a kernel's check with the CPU's leaves, or with the GPU's: on a card, or else in Triton's interpreter."""

import pytest
import torch

from tests.ranks import run_ranks
from tests.second_device import card, run_on_second_device

HAS_GPU = torch.cuda.device_count() > 0
on_both_devices = pytest.mark.parametrize("device", ["cpu", "cuda"])


def run_on(device, check, *args):
    if device == "cpu":
        return check(device, *args)
    return (run_ranks if HAS_GPU else run_on_second_device)(1, check, device, *args)[0]


def short_dtype():
    """The interpreter's arithmetic in bf16 is garbage, so there the kernels' 16-bit paths run in fp16."""
    return torch.float16 if card.present else torch.bfloat16


def assert_rounded(actual, exact, dtype):
    """Equal to an fp64 result but for a few roundings in `dtype`."""
    tolerance = 1e-5 if dtype == torch.float32 else 2 * torch.finfo(dtype).eps
    assert actual.shape == exact.shape
    assert (actual.detach().cpu().double() - exact).norm() <= tolerance * exact.norm()
