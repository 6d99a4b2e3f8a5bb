"""Attention for the ends of sequences against a softmax for each token, in fp64."""

import itertools
from unittest import mock

import pytest
import torch

from pissa_serve.actors.kernels.continued_attention import attend_continued
from pissa_serve.actors.kernels.cpu import continued_attention
from pissa_serve.actors.kernels.row_groups import RowGroups
from tests.actors.kernels.devices import assert_rounded, on_both_devices, run_on, short_dtype
from tests.actors.kernels.test_attention import SCALE, attend_one

LENGTHS, PIECES = [100, 9, 3, 40], [70, 4, 3, 1]


def check(device, short):
    """The second sequence is all NaN, which must reach no other."""
    dtype, starts = short_dtype() if short else torch.float32, [0, *itertools.accumulate(LENGTHS)]
    seen = [(starts[n], starts[n + 1] - back) for n, piece in enumerate(PIECES) for back in reversed(range(piece))]
    sound = [row for row, (start, _) in enumerate(seen) if start != starts[1]]
    for heads, kv_heads, size, window, has_sinks in [
        (4, 2, 16, None, False),
        (2, 1, 24, 20, True),
        (1, 1, 8, 1, False),
    ]:
        torch.manual_seed(heads)
        query, sinks = torch.randn(len(seen), heads, size).to(dtype), torch.randn(heads) if has_sinks else None
        cache = torch.randn(2, starts[-1], kv_heads, size).to(dtype)
        cache[:, starts[1] : starts[2]] = torch.nan
        exact = [attend_one(query[r].double(), *cache[:, slice(*seen[r])].double(), window, sinks) for r in sound]
        groups = RowGroups.of_sizes(PIECES, device), RowGroups.of_sizes(LENGTHS, device)
        with mock.patch.object(continued_attention, "BAND_QUERIES", 16):
            own_sinks = sinks.to(device) if has_sinks else None
            attended = attend_continued(query.to(device), *cache.to(device), *groups, window, SCALE, own_sinks)
        assert_rounded(attended.cpu()[sound], torch.stack(exact), dtype)


@on_both_devices
@pytest.mark.parametrize("short", [False, True])
def test_each_token_sees_its_own_sequence_up_to_itself(device, short):
    run_on(device, check, short)
