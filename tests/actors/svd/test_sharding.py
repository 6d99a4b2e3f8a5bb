from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import matrices
from pissa_serve.actors.svd import exchange, top_triplets
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.svd.hard_matrices import RANK, M, N, optimum
from tests.actors.svd.oracle import Optimum, forced, joined, my_rows, random, slow_decay, solve_on_ranks, with_spectrum
from tests.ranks import run_ranks


@pytest.fixture(scope="module")
def real():
    problems = [(weight, 32) for weight in matrices.smollm2([11])]
    problems += [(weight, 16) for weight in matrices.granite_experts([9], [17])]
    return problems, [Optimum(*problem) for problem in problems], solve_on_ranks(1, problems)


@pytest.mark.parametrize(("count", "route"), [(1, "krylov"), (2, "gram"), (3, "gram"), (4, "gram")])
def test_real_weights_give_the_same_triplets_on_any_number_of_ranks(real, count, route):
    problems, optima, on_one = real
    for best, one, many in zip(optima, on_one, solve_on_ranks(count, problems, route), strict=True):
        best.check(one)
        best.check(many)
        torch.testing.assert_close((many.u, many.v), (one.u, one.v), rtol=0, atol=1e-3)


@pytest.mark.parametrize("route", ["gram", "krylov"])
def test_hard_matrices_on_empty_short_and_unequal_shards(route):
    names = ["slow decay", "a tie wider than the Lanczos block", "few rows", "spike 1e9", "tiny"]
    results = solve_on_ranks(4, [(optimum(name).matrix, RANK) for name in names], route, cuts=[0, 3, 150])
    for name, triplets in zip(names, results, strict=True):
        optimum(name).check(triplets)
    one = top_triplets(optimum(names[0]).matrix[None], RANK)
    torch.testing.assert_close((results[0].u, results[0].v), (one.u, one.v), rtol=0, atol=1e-4)


def test_full_rank_when_every_shard_is_shorter_than_the_rank():
    matrix = random(9, 8)
    Optimum(matrix, 8).check(solve_on_ranks(3, [(matrix, 8)])[0])


def _solve_in_subgroup(batch):
    group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return None
    with mock.patch.object(exchange, "STAGE_BYTES", 1024):
        return top_triplets(batch.tensor_split([11], dim=1)[dist.get_rank() - 1], 4, group=group)


def test_a_batch_in_a_subgroup_through_a_small_stage():
    batch = random(5, 40, 24)
    many, one = joined(run_ranks(3, _solve_in_subgroup, batch)[1:]), top_triplets(batch, 4)
    torch.testing.assert_close((many.u, many.s, many.v), (one.u, one.s, one.v), rtol=0, atol=1e-4)


def _largest_message(route):
    sizes, collect = [], exchange.Exchange._collect

    def spy(self, tensor, collective):
        sizes.append(tensor.numel())
        return collect(self, tensor, collective)

    matrix = with_spectrum(slow_decay(N), 2 * M)
    if route == "full":
        matrix[0, 0] = 1e9
    with mock.patch.object(exchange.Exchange, "_collect", spy), forced("krylov" if route == "krylov" else "gram"):
        return top_triplets(my_rows(matrix), RANK, group=dist.group.WORLD).routes, max(sizes)


@pytest.mark.parametrize(("route", "limit"), [("gram", N * N), ("krylov", N * RANK), ("full", N * N)])
def test_no_message_grows_with_the_rows(route, limit):
    assert run_ranks(2, _largest_message, route) == [((route,), limit)] * 2


def _disagree():
    with pytest.raises(InvalidRequestError) as refusal:
        top_triplets(random(1, 9, 5), 2 + dist.get_rank(), group=dist.group.WORLD)
    return str(refusal.value)


def test_ranks_that_disagree_are_all_refused():
    assert all("disagree" in message for message in run_ranks(2, _disagree))
