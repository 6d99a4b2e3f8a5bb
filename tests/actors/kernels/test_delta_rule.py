"""The delta rule and the convolution against a loop over each sequence's tokens, in fp64."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from pissa_serve.actors.kernels import delta_rule as kernel
from pissa_serve.actors.kernels.convolution import convolve_packed, last_rows
from pissa_serve.actors.kernels.delta_rule import Chunks, DeltaTokens, delta_rule, delta_rule_and_states, delta_step_
from pissa_serve.actors.kernels.row_groups import RowGroups
from tests.actors.kernels.devices import assert_rounded, on_both_devices, run_on

HEADS, KEY_SIZE, VALUE_SIZE = 2, 12, 40


def positions_of(lengths):
    return torch.cat([torch.arange(length) for length in lengths])


def chunks_of(lengths, device):
    return Chunks(RowGroups.of_sizes(lengths, device), positions_of(lengths).to(device))


def random_tokens(rows):
    """One head forgets slowly. The other forgets so fast that exp(−decay) overflows within a chunk."""
    query, key, value = (torch.randn(rows, HEADS, size) for size in (KEY_SIZE, KEY_SIZE, VALUE_SIZE))
    return DeltaTokens(query, key, value, -torch.rand(rows, HEADS) * torch.tensor([0.02, 8]), torch.rand(rows, HEADS))


def by_loop(tokens, lengths):
    outputs, states = [], []
    for sequence in zip(*(each.split(lengths) for each in tokens), strict=True):
        state = torch.zeros(HEADS, KEY_SIZE, VALUE_SIZE, dtype=torch.float64)
        for query, key, value, decay, strength in zip(*sequence, strict=True):
            query, key = (each / (each.square().sum(1, keepdim=True) + 1e-6).sqrt() for each in (query, key))
            state = state * decay.exp()[:, None, None]
            missing = value - torch.einsum("hkv,hk->hv", state, key)
            state = state + torch.einsum("h,hk,hv->hkv", strength, key, missing)
            outputs.append(torch.einsum("hkv,hk->hv", state, query) / KEY_SIZE**0.5)
        states.append(state)
    return torch.stack(outputs), torch.stack(states)


def check_delta_rule(device):
    for seed, (lengths, few_elements) in enumerate([([1, 200, 64, 65], 2**28), ([130, 3, 1], 1)]):
        torch.manual_seed(seed)
        tokens, d_output = random_tokens(sum(lengths)), torch.randn(sum(lengths), HEADS, VALUE_SIZE)
        leaves = [each.double().requires_grad_() for each in tokens]
        exact, exact_states = by_loop(leaves, lengths)
        exact.backward(d_output.double())
        inputs, chunks = DeltaTokens(*(each.to(device).requires_grad_() for each in tokens)), chunks_of(lengths, device)
        with mock.patch.object(kernel, "FEW_STATE_ELEMENTS", few_elements):
            output = delta_rule(inputs, chunks)
            output.backward(d_output.to(device))
            with torch.no_grad():
                again, states = delta_rule_and_states(inputs, chunks)
        for actual, expected in ((output, exact), (again, exact), (states, exact_states)):
            assert_rounded(actual, expected.detach(), torch.float32)
        for each, leaf in zip(inputs, leaves, strict=True):
            assert_rounded(each.grad, leaf.grad, torch.float32)


@on_both_devices
def test_the_delta_rule_its_gradients_and_its_last_states(device):
    run_on(device, check_delta_rule)


def test_steps_follow_the_loop():
    torch.manual_seed(0)
    tokens, state = random_tokens(9), torch.zeros(1, HEADS, KEY_SIZE, VALUE_SIZE)
    outputs = [delta_step_(DeltaTokens(*(each[row : row + 1] for each in tokens)), state) for row in range(9)]
    exact, exact_state = by_loop([each.double() for each in tokens], [9])
    assert_rounded(torch.cat(outputs), exact, torch.float32)
    assert_rounded(state, exact_state, torch.float32)


def check_nan_stays_in_its_sequence(device):
    lengths, inputs = [70, 70, 70], [*random_tokens(210), torch.randn(210, 5)]
    for each in inputs:
        each[70:140] = torch.nan
    *tokens, rows = inputs = [each.to(device).requires_grad_() for each in inputs]
    outputs = [
        delta_rule(DeltaTokens(*tokens), chunks_of(lengths, device)),
        convolve_packed(rows, torch.ones(4, 5).to(device), positions_of(lengths).to(device)),
    ]
    sum(each.square().sum() for each in outputs).backward()
    for result in (*outputs, *(each.grad for each in inputs)):
        assert result.isnan().flatten(1).any(1).tolist() == [False] * 70 + [True] * 70 + [False] * 70


@on_both_devices
def test_a_nan_reaches_no_other_sequence(device):
    run_on(device, check_nan_stays_in_its_sequence)


@pytest.mark.parametrize("lengths", [[1], [2, 9, 1, 4]], ids=str)
def test_the_convolution_restarts_at_each_sequence(lengths):
    torch.manual_seed(0)
    rows, taps, positions = torch.randn(sum(lengths), 5), torch.randn(4, 5), positions_of(lengths)
    padded = [F.pad(sequence, (0, 0, 3, 0)) for sequence in rows.split(lengths)]
    exact = torch.cat([F.conv1d(each.T.double(), taps.T[:, None].double(), groups=5).T for each in padded])
    assert_rounded(convolve_packed(rows, taps, positions), exact, torch.float32)
    ends = RowGroups.of_sizes(lengths, "cpu").ends
    assert torch.equal(last_rows(rows, 3, ends, positions), torch.stack([each[-3:] for each in padded]))
