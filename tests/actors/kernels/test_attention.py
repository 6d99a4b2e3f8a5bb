"""Packed and paged attention against a softmax for each token, in fp64."""

import itertools
import random
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pissa_serve.actors.kernels.attention import attend_packed, attend_paged
from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.cpu import packed_attention, paged_attention
from pissa_serve.actors.kernels.pages import BLOCK_TOKENS, Pages
from pissa_serve.actors.kernels.row_groups import RowGroups
from tests.actors.kernels.devices import assert_rounded, on_both_devices, run_on, short_dtype

SCALE = 0.3


def attend_one(query, keys, values, window, sinks=None):
    """One token's heads [heads, size] over all the keys up to its own."""
    keys, values = (
        each[-(window or len(each)) :].repeat_interleave(len(query) // each.shape[1], 1) for each in (keys, values)
    )
    scores = SCALE * (keys * query).sum(2)
    weights = scores.softmax(0) if sinks is None else torch.cat((scores, sinks[None].double())).softmax(0)[:-1]
    return (weights[:, :, None] * values).sum(0)


def _on(device, sinks):
    return None if sinks is None else sinks.to(device)


def check_packed(device, short):
    dtype = short_dtype() if short else torch.float32
    cases = [([1, 70, 9, 9], 4, 2, 16, None), ([150, 3], 2, 1, 24, 40), ([20, 20, 5], 2, 2, 8, 1), ([66], 3, 1, 8, 65)]
    with_sinks = [([70, 2], 4, 2, 8, None), ([9], 2, 1, 8, 3)]
    for seed, (lengths, heads, kv_heads, size, window) in enumerate(cases + with_sinks):
        torch.manual_seed(seed)
        sinks = torch.randn(heads) if seed >= len(cases) else None
        *inputs, d_output = (torch.randn(sum(lengths), n, size).to(dtype) for n in (heads, kv_heads, kv_heads, heads))
        q, k, v = leaves = [each.double().requires_grad_() for each in inputs]
        spans = itertools.pairwise([0, *itertools.accumulate(lengths)])
        rows = [(start, row) for start, end in spans for row in range(start, end)]
        exact = torch.stack([attend_one(q[r], k[start : r + 1], v[start : r + 1], window, sinks) for start, r in rows])
        exact.backward(d_output.double())
        inputs = [each.to(device).requires_grad_() for each in inputs]
        with mock.patch.object(packed_attention, "WINDOW_QUERIES", 16):
            output = attend_packed(*inputs, RowGroups.of_sizes(lengths, device), window, SCALE, _on(device, sinks))
            output.backward(d_output.to(device))
        assert_rounded(output, exact.detach(), dtype)
        # Together, since with a window of one token the queries' and keys' gradients are exactly zero.
        assert_rounded(*(torch.cat([each.grad for each in side], 1) for side in (inputs, leaves)), dtype)


@on_both_devices
@pytest.mark.parametrize("short", [False, True])
def test_packed_attention_and_its_gradients(device, short):
    run_on(device, check_packed, short)


def check_trees(device):
    """Each row's parent, in trees of which the second is a plain sequence. Branches span several of a GPU's tiles."""
    parents = [None, *range(19), *(p for branch in (20, 90) for p in (19, *range(branch, branch + 69))), 100, 3]
    parents += [None, *range(len(parents), len(parents) + 5)]
    paths = []
    for row, parent in enumerate(parents):
        paths.append([*(paths[parent] if parent is not None else ()), row])
    ends = [1 + max(path[-1] for path in paths if row in path) for row in range(len(paths))]
    positions, sizes = torch.tensor([len(path) - 1 for path in paths]), [len(paths) - 6, 6]
    branches = Branches(torch.tensor(ends, dtype=torch.int32).to(device), positions.to(device))
    torch.manual_seed(0)
    for window, sinks in ((None, None), (9, torch.randn(2))):
        *inputs, d_output = (torch.randn(len(paths), n, 8) for n in (2, 1, 1, 2))
        q, k, v = leaves = [each.double().requires_grad_() for each in inputs]
        exact = torch.stack([attend_one(q[path[-1]], k[path], v[path], window, sinks) for path in paths])
        exact.backward(d_output.double())
        inputs = [each.to(device).requires_grad_() for each in inputs]
        with mock.patch.object(packed_attention, "WINDOW_QUERIES", 16):
            trees = RowGroups.of_sizes(sizes, device)
            output = attend_packed(*inputs, trees, window, SCALE, _on(device, sinks), branches)
            output.backward(d_output.to(device))
        assert_rounded(output, exact.detach(), torch.float32)
        assert_rounded(*(torch.cat([each.grad for each in side], 1) for side in (inputs, leaves)), torch.float32)


@on_both_devices
def test_attention_in_trees_and_its_gradients(device):
    run_on(device, check_trees)


def check_nan_stays_in_its_sequence(device):
    inputs = [torch.randn(30, 2, 8) for _ in range(3)]
    for each in inputs:
        each[10:20] = torch.nan
    inputs = [each.to(device).requires_grad_() for each in inputs]
    output = attend_packed(*inputs, RowGroups.of_sizes([10, 10, 10], device), None, SCALE)
    output.sum().backward()
    for result in (output, *(each.grad for each in inputs)):
        assert result.isnan().flatten(1).any(1).tolist() == [False] * 10 + [True] * 10 + [False] * 10


@on_both_devices
def test_a_nan_reaches_no_other_sequence(device):
    run_on(device, check_nan_stays_in_its_sequence)


def check_paged(device, short):
    """Every slot that no sample has written holds a NaN."""
    dtype = short_dtype() if short else torch.float32
    requests = [(100, [1, 3, 2, 17, 9]), (5, [70, 16]), (32, [1])]
    cases = [(4, 2, 16, None, False), (3, 1, 24, 20, False), (2, 2, 8, 1, False), (6, 2, 8, 50, True)]
    for seed, (heads, kv_heads, size, window, has_sinks) in enumerate(cases):
        torch.manual_seed(seed)
        sinks = torch.randn(heads) if has_sinks else None
        unused = random.Random(seed).sample(range(30), 30)
        cache = torch.full((2, 30 * BLOCK_TOKENS, kv_heads, size), torch.nan, dtype=dtype)
        blocks, spans, seen = [], [], []

        def store(tokens, blocks=blocks, unused=unused, cache=cache):
            start, written = len(blocks), torch.randn(2, tokens, *cache.shape[2:]).to(dtype)
            for token in range(tokens):
                if token % BLOCK_TOKENS == 0:
                    blocks.append(unused.pop())
                cache[:, blocks[-1] * BLOCK_TOKENS + token % BLOCK_TOKENS] = written[:, token]
            return (start, tokens), written

        for prompt_tokens, lengths in requests:
            prompt_span, prompt = store(prompt_tokens)
            for own_span, own in map(store, lengths):
                spans.append((*prompt_span, *own_span))
                seen.append(torch.cat((prompt, own), 1).double())
        query = torch.randn(len(spans), heads, size).to(dtype)
        exact = torch.stack([attend_one(q.double(), *each, window, sinks) for q, each in zip(query, seen, strict=True)])
        for most_keys in (10_000, 200) if device == "cpu" else (10_000,):
            pages = Pages(*(torch.tensor(each, dtype=torch.int32).to(device) for each in (blocks, spans)))
            with mock.patch.object(paged_attention, "MAX_GATHERED_KEYS", most_keys):
                attended = attend_paged(query.to(device), *cache.to(device), pages, window, SCALE, _on(device, sinks))
            assert_rounded(attended, exact, dtype)


@on_both_devices
@pytest.mark.parametrize("short", [False, True])
def test_paged_attention(device, short):
    run_on(device, check_paged, short)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.elements = max([self.elements, *(t.numel() for t in tree_leaves(result) if isinstance(t, torch.Tensor))])
        return result


def test_a_sliding_window_over_32768_tokens_needs_linear_memory_on_a_cpu():
    length, window, kept = 32768, 4096, []
    torch.manual_seed(0)
    q, k, v = (torch.randn(length, heads, 8, requires_grad=True) for heads in (2, 1, 1))
    keeping = torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.numel()) or t, lambda t: t)
    with LargestTensor() as largest:
        with keeping:
            output = attend_packed(q, k, v, RowGroups.of_sizes([length], "cpu"), window, SCALE)
        output.sum().backward()
    assert largest.elements <= 40 * length
    assert sum(kept) == q.numel() + k.numel() + v.numel()
    assert_rounded(output[-1], attend_one(q[-1].double(), k.double(), v.double(), window).detach(), torch.float32)
