"""One rank fails at some step of the arithmetic; all must redo the matrix together."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from pissa_serve.actors.svd import top_triplets
from pissa_serve.clients.errors import RankError
from tests.actors.svd.oracle import Optimum, forced, joined, my_rows, random, with_spectrum
from tests.ranks import run_ranks

STEPS = {"matmul", "mm", "baddbmm_", "linalg_qr", "linalg_eigh", "linalg_svd"}
FAULTS = [torch.OutOfMemoryError, torch.linalg.LinAlgError, "nan"]
RANK = 3


class Fault(TorchFunctionMode):
    """Counts products and factorizations, and spoils those whose number is in `at`."""

    def __init__(self, kind=None, at=()):
        super().__init__()
        self.kind, self.at, self.count = kind, at, 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.__name__ in STEPS:
            self.count += 1
            if self.count in self.at:
                if self.kind != "nan":
                    raise self.kind("injected")
                for tensor in result if isinstance(result, tuple) else [result]:
                    tensor.fill_(torch.nan)
        return result


def _solve(matrix, fault, victim, **options):
    with fault if dist.get_rank() == victim else nullcontext():
        return top_triplets(my_rows(matrix), RANK, **{"group": dist.group.WORLD} | options)


def _fail_everywhere(matrix, route):
    results = []
    with forced(route):
        for victim in range(2):
            counter = Fault()
            _solve(matrix, counter, victim)
            count = torch.tensor(counter.count)
            dist.broadcast(count, victim)
            points = torch.linspace(1, int(count), 6).round().int().unique().tolist()
            results += [_solve(matrix, Fault(FAULTS[(i + victim) % 3], [at]), victim) for i, at in enumerate(points)]
    return results


@pytest.mark.parametrize(("route", "n", "spike"), [("gram", 100, 0), ("krylov", 128, 0), ("gram", 20, 1e7)])
def test_all_ranks_redo_the_matrix(route, n, spike):
    matrix = with_spectrum(0.9 ** torch.arange(n), n + 10).double() + spike
    best = Optimum(matrix, RANK)
    for parts in zip(*run_ranks(2, _fail_everywhere, matrix, route), strict=True):
        triplets = joined(parts)
        assert triplets.routes == (("full" if spike else route) + "+cpu",)
        best.check(triplets)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (torch.OutOfMemoryError, "injected"),
        (RuntimeError, "cusolver error: CUSOLVER_STATUS_INTERNAL_ERROR"),
        (RuntimeError, "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_only_the_failed_matrix_is_redone_and_a_warning_says_why(caplog, kind, message):
    with Fault(lambda _: kind(message), [1]):
        assert top_triplets(random(2, 400, 100), RANK).routes == ("gram+cpu", "gram")
    [warning] = caplog.records
    assert warning.levelname == "WARNING" and message in warning.getMessage()


def test_any_other_error_is_raised_at_once():
    with Fault(RuntimeError, [1]), pytest.raises(RuntimeError, match="injected"):
        top_triplets(random(1, 30, 20), RANK)


def test_a_second_failure_moves_on_to_a_surer_method():
    matrix = random(30, 20)
    with Fault(torch.linalg.LinAlgError, [1, 2]):
        triplets = top_triplets(matrix[None], RANK)
    assert triplets.routes == ("gram64+cpu",)
    Optimum(matrix, RANK).check(triplets)


def _outcomes(kind):
    with pytest.raises((RankError, kind)) as failure:
        _solve(random(30, 20), Fault(kind, range(1, 1000)), victim=1)
    return failure.type, _solve(random(30, 20), Fault(), victim=1).routes


@pytest.mark.parametrize(
    ("kind", "raised"), [(torch.OutOfMemoryError, RankError), (KeyError, KeyError), (RuntimeError, RuntimeError)]
)
def test_a_lasting_failure_raises_on_all_ranks_and_leaves_the_group_usable(kind, raised):
    assert run_ranks(2, _outcomes, kind) == [(RankError, ("gram",)), (raised, ("gram",))]


def _fail_on_a_gpu(matrix):
    torch.cuda.set_device(dist.get_rank())
    options = {"group": dist.new_group(backend="nccl"), "device": torch.device("cuda")}
    return [_solve(matrix, Fault(torch.OutOfMemoryError, at), 1, **options) for at in ([], [1])]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs a GPU per rank")
def test_the_cpu_redo_talks_over_nccl():
    matrix = random(300, 200)
    results = [joined(parts) for parts in zip(*run_ranks(2, _fail_on_a_gpu, matrix), strict=True)]
    assert [triplets.routes for triplets in results] == [("gram",), ("gram+cpu",)]
    for triplets in results:
        Optimum(matrix, RANK).check(triplets)
