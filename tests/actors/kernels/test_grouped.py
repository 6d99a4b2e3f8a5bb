"""The grouped products against a loop over experts and owners, in fp64."""

import itertools
import random
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.actors.kernels import cpu_products
from pissa_serve.actors.kernels.experts import experts_linear
from pissa_serve.actors.kernels.factors import A, B, FactorTable, site_places
from pissa_serve.actors.kernels.low_rank import FactorPairs, LowRank, add_low_rank
from pissa_serve.actors.kernels.row_groups import RowGroups
from tests.actors.kernels.devices import assert_rounded, on_both_devices, run_on, short_dtype


def groups_of(sizes, owners, device):
    return RowGroups(torch.tensor(sizes).cumsum(0).int().to(device), owners, sum(sizes))


def row_slices(sizes):
    return list(itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(sizes)])))


class Owner:
    """Random terms for each part, each (A [experts, r, in], Bᵀ [experts, r, out]). A rank of 0 leaves a part out.

    `shared` names a factor that is the same for all experts. Such an A is the first part's, for all parts.
    """

    def __init__(self, ranks, terms, experts, inputs, widths, dtype, shared):
        if shared == A:
            ranks = [r and ranks[0] for r in ranks]
        self.experts, self.shared = experts, shared
        self.shapes = [(1 if shared == A else experts, r, inputs) for r in ranks]
        self.shapes += [(1 if shared == B else experts, r, width) for r, width in zip(ranks, widths, strict=True)]
        self.sizes = [torch.Size(shape).numel() for shape in self.shapes]
        offsets = [0, *itertools.accumulate(self.sizes)]
        self.places = site_places(offsets[: len(ranks)], offsets[len(ranks) : -1], ranks)[None]
        self.buffer, self.gradient = torch.randn(terms, offsets[-1]).to(dtype), torch.randn(1, offsets[-1])

    def pairs(self, flat):
        factors = [piece.view(shape) for piece, shape in zip(flat.split(self.sizes), self.shapes, strict=True)]
        factors = [factor.expand(self.experts, -1, -1) for factor in factors]
        pairs = zip(factors[: len(factors) // 2], factors[len(factors) // 2 :], strict=True)
        return [(factors[0] if self.shared == A and a.numel() else a, b) for a, b in pairs]


def check_low_rank(device, seed, base_dtype, dtype, shared=None):
    torch.manual_seed(seed)
    pick = random.Random(seed)
    experts, inputs = pick.choice([1, 3] if shared is None else [1, 3, 3, 4]), pick.choice([8, 37, 80])
    widths = [pick.choice([5, 16, 70]) for _ in range(pick.randint(1, 3))]
    owners = [
        Owner(
            [pick.choice([1, 7, 19]), *pick.choices([0, 3, 8], k=len(widths) - 1)],
            terms,
            experts,
            inputs,
            widths,
            dtype,
            shared,
        )
        for terms in pick.choices([1, 2], k=pick.randint(1, 3))
    ]
    if seed % 2:
        owners.insert(pick.randint(0, len(owners)), None)  # the bare base
    sizes = pick.choices([0, 0, 1, 5, 70], k=experts * len(owners))
    sizes[pick.randrange(len(sizes))] += 2
    scales, columns = [pick.choice([1.0, 0.3]) for _ in owners], row_slices(widths)
    x, y, d_y = (torch.randn(sum(sizes), width).to(base_dtype) for width in (inputs, sum(widths), sum(widths)))

    exact_x, exact = x.double().requires_grad_(), y.double()
    trained = [
        owner and torch.zeros(owner.buffer.shape[1], dtype=torch.float64, requires_grad=True) for owner in owners
    ]
    for group, rows in enumerate(row_slices(sizes)):
        expert, number = divmod(group, len(owners))
        owner = owners[number]
        for term, flat in enumerate(owner.buffer.double() if owner else ()):
            for (a, b), (d_a, d_b), part in zip(owner.pairs(flat), owner.pairs(trained[number]), columns, strict=True):
                a, b = a + d_a * (term == 0), b + d_b
                exact[rows, part] += scales[number] * exact_x[rows] @ a[expert].T @ b[expert]
    exact.backward(d_y.double())

    def pairs(buffers):
        table = FactorTable(buffers, [owner and owner.places for owner in owners])
        b = [table.factors(0, B, range(part, part + 1), experts, w, shared == B) for part, w in enumerate(widths)]
        parts_of_a = range(1 if shared == A else len(widths))
        return FactorPairs(table.factors(0, A, parts_of_a, experts, inputs, shared == A), b)

    gradients = [owner and owner.gradient.to(device, copy=True) for owner in owners]
    operands = pairs([owner and owner.buffer.to(device) for owner in owners])
    product = LowRank(operands, pairs(gradients), torch.tensor(scales).to(device))
    x = x.to(device).requires_grad_()
    output = add_low_rank(x, y.to(device, copy=True), product, groups_of(sizes, len(owners), device))
    output.backward(d_y.to(device))
    assert_rounded(output, exact.detach(), base_dtype)
    assert_rounded(x.grad, exact_x.grad, base_dtype)
    for owner, gradient, leaf in zip(owners, gradients, trained, strict=True):
        if owner:
            assert_rounded(gradient[0], owner.gradient[0] + leaf.grad, dtype)


def check_low_ranks(device, short_base, short_adapters):
    dtypes = [short_dtype() if short else torch.float32 for short in (short_base, short_adapters)]
    for seed in range(40 if device == "cpu" else 6):
        check_low_rank(device, seed, *dtypes)
    for seed in range(20 if device == "cpu" else 4):
        check_low_rank(device, seed, *dtypes, shared=(A, B)[seed // 2 % 2])


@on_both_devices
@pytest.mark.parametrize(("short_base", "short_adapters"), [(False, False), (True, False), (True, True)])
def test_low_rank_products_and_their_gradients(device, short_base, short_adapters):
    run_on(device, check_low_ranks, short_base, short_adapters)


def check_experts(device, short):
    dtype = short_dtype() if short else torch.float32
    cases = [([0, 3, 0, 0, 150, 1, 0, 0], 2, 40, 136), ([1, 0, 2], 1, 37, 5), ([9], 1, 8, 8), ([0, 0], 1, 8, 8)]
    for seed, (sizes, owners, inputs, outputs) in enumerate(cases):
        torch.manual_seed(seed)
        shapes = (sum(sizes), inputs), (len(sizes) // owners, outputs, inputs), (sum(sizes), outputs)
        x, weights, d_y = (torch.randn(shape).to(dtype) for shape in shapes)
        exact_x = x.double().requires_grad_()
        exact = torch.cat([exact_x[rows] @ weights[g // owners].double().T for g, rows in enumerate(row_slices(sizes))])
        exact.backward(d_y.double())
        x = x.to(device).requires_grad_()
        with mock.patch.object(cpu_products, "BLOCK_ELEMENTS", 2 * inputs * outputs):
            output = experts_linear(x, weights.to(device), groups_of(sizes, owners, device))
            output.backward(d_y.to(device))
        assert_rounded(output, exact.detach(), dtype)
        assert_rounded(x.grad, exact_x.grad, dtype)


@on_both_devices
@pytest.mark.parametrize("short", [False, True])
def test_frozen_experts_and_the_gradient_of_their_rows(device, short):
    run_on(device, check_experts, short)


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12), st.sampled_from([1, 16, 32]))
def test_blocks_hold_every_row_once_and_never_span_groups(sizes, height):
    held = [
        (row, group)
        for group, first, start, end in groups_of(sizes, 1, "cpu").blocks(height).tolist()
        for row in range(first, min(first + height, end))
        if start == sum(sizes[:group])
    ]
    assert held == list(enumerate(group for group, size in enumerate(sizes) for _ in range(size)))
