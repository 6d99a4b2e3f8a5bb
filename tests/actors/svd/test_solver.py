import subprocess
import sys
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.allocations import peak_bytes
from pissa_serve.actors.svd import pissa_factors, rows, subspaces, top_triplets, working_bytes
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.svd.hard_matrices import HARD, RANK, M, N, optimum
from tests.actors.svd.oracle import Optimum, assert_orthonormal, forced, product, random, slow_decay, with_spectrum

ROUTES = ["gram", "krylov"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", HARD)
def test_hard_matrices_match_an_fp64_svd(name, route):
    with forced(route):
        triplets = top_triplets(optimum(name).matrix[None], RANK)
    optimum(name).check(triplets)
    assert not triplets.routes[0].endswith("+cpu")


@pytest.mark.parametrize(
    ("name", "route"), [("tiny", "gram"), ("huge", "gram"), ("outlier 1e4", "gram64"), ("spike 1e9", "full")]
)
def test_the_cheapest_sufficient_method_answers(name, route):
    assert top_triplets(optimum(name).matrix[None], RANK).routes == (route,)


def test_a_wide_matrix_takes_the_krylov_route_and_finds_every_copy_of_a_tie():
    values = slow_decay(1040)
    values[:22] = 2
    matrix = with_spectrum(values, 1100)[None]
    triplets = top_triplets(matrix, RANK)
    assert triplets.routes == ("krylov",)
    torch.testing.assert_close(triplets.s[0].double(), values[:RANK], rtol=1e-5, atol=0)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("seed", range(3))
def test_a_small_gap_above_a_flat_spectrum(route, seed):
    values = torch.ones(N)
    values[:2] = 1.00101
    matrix = with_spectrum(values, M)
    with forced(route):
        Optimum(matrix, 2).check(top_triplets(matrix[None], 2, seed=seed))


@pytest.mark.parametrize("spread", [0, 1e-5, 1e-4, 4e-4, 2e-3])
@pytest.mark.parametrize("copies", [3, 4, 5, 7])
def test_a_cluster_about_as_wide_as_the_gram_routes_block_is_found_whole(copies, spread):
    """Its last value stands apart by `spread`. It ends at the rank, where there is least time to resolve it."""
    values = slow_decay(N)
    values[RANK - copies : RANK] = float(values[RANK - copies])
    values[RANK - 1] *= 1 - spread
    matrix = with_spectrum(values, M)[None]
    for seed in range(3):
        triplets = top_triplets(matrix, RANK, seed=seed)
        assert triplets.routes == ("gram",)
        torch.testing.assert_close(triplets.s[0].double(), values[:RANK], rtol=1e-5, atol=0)


@pytest.mark.parametrize("rank", [1, 5, RANK, 60])
def test_restarts_solve_a_flat_spectrum_without_the_dense_eigensolver(rank):
    matrix = optimum("flat noise").matrix
    with mock.patch.object(torch.linalg, "eigh", wraps=torch.linalg.eigh) as eigh:
        triplets = top_triplets(matrix[None], rank)
    assert triplets.routes == ("gram",)
    assert eigh.call_count > 1 and all(len(call.args[0]) < N for call in eigh.call_args_list)
    Optimum(matrix, rank).check(triplets)


@given(st.data(), st.integers(1, 40), st.integers(0, 30), st.sampled_from(DTYPES), st.booleans())
def test_any_small_shape_type_and_rank(data, n, extra, dtype, transposed):
    matrix = (random(n, n + extra).T if transposed else random(n + extra, n)).to(dtype)
    rank = data.draw(st.one_of(st.just(n), st.integers(1, n)))
    Optimum(matrix, rank).check(top_triplets(matrix[None], rank))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.bfloat16, 1e-20), (torch.float64, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_large_shards_are_read_in_blocks_and_left_unchanged(monkeypatch, route, dtype, scale, transposed):
    monkeypatch.setattr(rows, "CONVERTED_ELEMENTS", 70 * N)
    monkeypatch.setattr(rows, "CACHED_BYTES", 4 * 90 * N)
    matrix = (optimum("slow decay").matrix * scale).to(dtype)
    matrix = matrix.T.contiguous().T if transposed else matrix
    before = matrix.clone()
    with forced(route):
        triplets = top_triplets(matrix[None], RANK)
    assert torch.equal(matrix, before)
    assert triplets.routes == (route,)
    Optimum(matrix, RANK).check(triplets)


@pytest.mark.parametrize("route", ROUTES)
def test_a_zero_matrix_has_zero_factors(route):
    with forced(route):
        triplets = top_triplets(torch.zeros(1, M, N), RANK)
    assert_orthonormal(triplets)
    assert not any(factor.any() for factor in pissa_factors(triplets, 2))
    assert (float(triplets.energy), float(triplets.error), triplets.routes) == (1, 0, (route,))


def test_an_empty_batch_gives_empty_results():
    triplets = top_triplets(torch.zeros(0, 9, 5), 2)
    assert (triplets.u.shape, triplets.v.shape, triplets.routes) == ((0, 9, 2), (0, 5, 2), ())


@pytest.mark.parametrize(("m", "n"), [(40, 24), (130, 120)])
def test_batch_neighbours_do_not_matter(m, n):
    spiked = random(m, n, seed=3)
    spiked[0, 0] = 1e9
    batch = torch.stack([random(m, n) * 1e30, torch.zeros(m, n), spiked, random(m, n, seed=1) * 1e-30])
    together = top_triplets(batch, 4)
    for i in (0, 2, 3):
        alone = top_triplets(batch[i : i + 1], 4)
        assert together.routes[i] == alone.routes[0]
        torch.testing.assert_close(together.s[i], alone.s[0], rtol=1e-5, atol=0)
        torch.testing.assert_close((together.u[i], together.v[i]), (alone.u[0], alone.v[0]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("route", ROUTES)
def test_a_seed_repeats_and_the_global_generator_is_untouched(route):
    matrix, state = optimum("slow decay").matrix[None], torch.get_rng_state()
    with forced(route):
        first, again, other = (top_triplets(matrix, RANK, seed=seed) for seed in (7, 7, 8))
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(first.u, again.u) and torch.equal(first.v, again.v)
    assert 0 < (first.v - other.v).abs().max() < 1e-4


def test_signs_survive_entries_of_equal_size():
    half = with_spectrum(slow_decay(N // 2), M)
    matrix = torch.cat([half, -half], dim=1)[None]
    reference = top_triplets(matrix, 8)
    for seed, route in enumerate(ROUTES * 2):
        with forced(route):
            triplets = top_triplets(matrix + 1e-8 * random(M, N, seed=seed), 8, seed=seed)
        torch.testing.assert_close((triplets.u, triplets.v), (reference.u, reference.v), rtol=0, atol=1e-4)


def test_a_wrong_subspace_fails_the_check():
    wrong = torch.linalg.qr(random(N, RANK)).Q.T
    with mock.patch.object(subspaces, "lanczos_eigenvectors", lambda _, like, *rest: wrong.to(like)):
        triplets = top_triplets(optimum("slow decay").matrix[None], RANK)
    assert triplets.routes == ("full",)
    optimum("slow decay").check(triplets)


def test_the_reported_error_is_the_residual_against_the_matrix():
    matrix = optimum("slow decay").matrix
    near = torch.linalg.qr(optimum("slow decay").right.T.float() + 1e-4 * random(N, RANK)).Q.T
    with (
        mock.patch.object(subspaces, "lanczos_eigenvectors", return_value=near),
        mock.patch("pissa_serve.actors.svd.tolerances.ACCEPT", 1),
    ):
        triplets = top_triplets(matrix[None], RANK)
    u, s, v = triplets.u[0].double(), triplets.s[0].double(), triplets.v[0].double()
    expected = float((matrix.double().T @ u - v * s).norm(dim=0).max() / s[0])
    assert expected > 1e-5
    assert float(triplets.error) == pytest.approx(expected, rel=1e-2)


def test_the_factors_are_pefts():
    from peft.tuners.lora.layer import _pissa_decomposition

    matrix = optimum("slow decay").matrix
    a, b, residual = _pissa_decomposition(matrix, 8, 2.0, "pissa")
    triplets = top_triplets(matrix[None], 8)
    left, right = (factor[0] for factor in pissa_factors(triplets, 2.0))
    signs = (right * a).sum(1).sign()
    torch.testing.assert_close((left * signs, right * signs[:, None]), (b, a), rtol=0, atol=1e-4)
    torch.testing.assert_close(matrix - product(triplets).float(), residual, rtol=0, atol=1e-5)


def test_the_callers_precision_and_gradients_are_neither_used_nor_changed():
    matrix = optimum("slow decay").matrix[None]
    expected = top_triplets(matrix, RANK)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            triplets = top_triplets(matrix.clone().requires_grad_(), RANK)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(triplets.u, expected.u)
    assert not triplets.u.requires_grad and not triplets.u.is_inference()


@pytest.mark.parametrize(
    ("shards", "rank", "message"),
    [
        (torch.ones(4, 3), 1, "shaped"),
        (torch.ones(1, 4, 3, dtype=torch.int8), 1, "floating-point"),
        (torch.ones(1, 3, 4), 1, "transpose"),
        (torch.ones(1, 4, 3), 0, "from 1 to 3"),
        (torch.ones(1, 4, 3), 4, "from 1 to 3"),
        (torch.full((1, 4, 3), 3e38), 1, "beyond the range"),
    ],
)
def test_bad_requests_are_refused(shards, rank, message):
    with pytest.raises(InvalidRequestError, match=message):
        top_triplets(shards, rank)


@pytest.mark.parametrize(
    ("m", "n", "rank", "by_rows"),
    [(1024, 512, 16, True), (720, 720, 128, True), (8192, 1040, 4, True), (4096, 1040, 4, False)],
)
def test_the_memory_estimate_covers_the_peak(m, n, rank, by_rows):
    matrix = (random(m, n) * slow_decay(n).float()).bfloat16()
    matrix = matrix if by_rows else matrix.T.contiguous().T
    peak = peak_bytes(lambda: top_triplets(matrix[None], rank), torch.device("cpu"))
    assert peak <= working_bytes(m, n, rank, by_rows=by_rows) <= 4 * peak


def test_the_memory_estimate_needs_no_torch():
    code = (
        "import sys; from pissa_serve.actors.svd import working_bytes;"
        "assert 0 < working_bytes(12288, 4096, 64) < 3 * 4 * 12288 * 4096; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
