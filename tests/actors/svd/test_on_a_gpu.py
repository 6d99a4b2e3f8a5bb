"""The solver's GPU branches: on the second device, and on a card where there is one."""

import logging
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist

from pissa_serve.actors.svd import top_triplets
from tests.actors.svd.hard_matrices import HARD, RANK, optimum
from tests.actors.svd.oracle import forced, random, slow_decay, with_spectrum
from tests.second_device import card, count_work, run_on_second_device

CUDA = torch.device("cuda")


def solve_hard_matrices(matrices, route):
    with forced(route):
        return [top_triplets(matrix[None], RANK, device=CUDA) for matrix in matrices]


@pytest.mark.parametrize("route", ["gram", "krylov"])
@pytest.mark.parametrize(
    "real", [False, pytest.param(True, marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]
)
def test_hard_matrices_are_solved_on_the_device(route, real):
    job = [optimum(name).matrix for name in HARD], route
    results = solve_hard_matrices(*job) if real else run_on_second_device(1, solve_hard_matrices, *job)[0]
    for name, triplets in zip(HARD, results, strict=True):
        optimum(name).check(triplets)
        assert triplets.routes[0] in (route, f"{route}64", "full"), name
        if name == "slow decay":
            assert triplets.routes == (route,)


def count_batches(batches):
    results = []
    for batch in batches:
        mine = batch.tensor_split(dist.get_world_size(), dim=1)[dist.get_rank()]
        with count_work() as counts:
            triplets = top_triplets(mine, 4, group=dist.group.WORLD, device=CUDA)
        results.append((triplets, (counts.operations, counts.reads, counts.to_device)))
    return results


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_hosts_work_does_not_grow_with_the_batch(ranks):
    """Every other matrix needs fp64. The larger batch's Gram matrices are several times the exchange's buffer."""
    batch = random(64, 120, 100)
    batch[::2] += 100
    [(_, few), (triplets, many)] = run_on_second_device(ranks, count_batches, [batch[:4], batch])[0]
    assert many == few and few[0]["_linalg_eigh"] == 2
    assert triplets.routes == ("gram64", "gram") * 32
    torch.testing.assert_close(triplets.s.double(), torch.linalg.svdvals(batch.double())[:, :4], rtol=1e-5, atol=0)


def test_a_batch_too_wide_for_a_cpus_gram_route_is_still_solved_together():
    matrix = with_spectrum(slow_decay(1040), 1100)[None]
    [(one, _), (two, _)] = run_on_second_device(1, count_batches, [matrix, matrix.repeat(2, 1, 1)])[0]
    assert (one.routes, two.routes) == (("krylov",), ("gram", "gram"))
    torch.testing.assert_close(two.v[1], one.v[0], rtol=0, atol=1e-4)


def solve_on_a_small_card(batch, size):
    card.total_bytes = size
    log = BufferingHandler(100)
    logging.getLogger().addHandler(log)
    return top_triplets(batch, 4, device=CUDA), [record.getMessage() for record in log.buffer]


@pytest.mark.parametrize(("matrices_that_fit", "route", "warnings"), [(8, "gram", 0), (0.5, "gram+cpu", 9)])
def test_a_full_card_takes_smaller_batches_before_the_cpu_takes_over(matrices_that_fit, route, warnings):
    batch = random(9, 60, 40)
    [(triplets, log)] = run_on_second_device(1, solve_on_a_small_card, batch, int(matrices_that_fit * batch[0].nbytes))
    assert triplets.routes == (route,) * 9
    assert len(log) == warnings and all("out of memory" in line for line in log)
    torch.testing.assert_close(triplets.v, top_triplets(batch, 4).v, rtol=0, atol=1e-4)
