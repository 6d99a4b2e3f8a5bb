"""Whole init jobs on the second device."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pissa_serve.actors.pissa import tasks
from pissa_serve.actors.pissa.distributed import run_distributed
from tests.actors.pissa.jobs import assert_reproduces, plan_for, run_plan, tensors_in
from tests.second_device import count_work, run_on_second_device
from tests.tiny_models import tiny_model


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen3", {}),
        ("qwen3", {"tp": 2}),
        ("qwen3", {"pp": 2}),
        ("qwen3_moe", {}),
        ("qwen3_moe", {"tp": 2}),
        ("granitemoe", {"ep": 2}),
    ],
    ids=str,
)
def test_a_job_gives_the_cpus_factors(tmp_path, family, layout):
    model = tiny_model(family)
    plan = plan_for(model, tmp_path / "gpu", **layout)
    manifest = run_on_second_device(plan.layout.ranks, run_distributed, plan)[0]
    assert {matrix.route for matrix in manifest.matrices} == {"gram"}
    assert manifest.verification.verifier == "megatron"
    assert_reproduces(model, tmp_path / "gpu")
    run_plan(plan_for(model, tmp_path / "cpu", verify=False))
    actual, expected = (tensors_in(tmp_path / device / "adapter") for device in ("gpu", "cpu"))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


def count_job(plan):
    with count_work() as counts:
        run_distributed(plan)
    return counts.operations, counts.reads, counts.to_device


@pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=str)
def test_the_devices_work_does_not_grow_with_the_experts(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(tasks, "BATCH_BYTES", 1)  # a CPU would solve one matrix at a time
    counts = []
    for experts in (4, 24):
        plan = plan_for(tiny_model("qwen3_moe", num_experts=experts), tmp_path / str(experts), verify=False, **layout)
        counts.append(run_on_second_device(plan.layout.ranks, count_job, plan))
    assert counts[0] == counts[1]
    operations = counts[0][0][0]
    assert operations["_linalg_eigh"] == 2 * 4  # in each layer: q with o, k with v, gate with up, and down


class PrecisionOfProducts(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "matmul", "linear"):
            self.seen.append(torch.backends.cuda.matmul.allow_tf32)
        return func(*args, **kwargs or {})


def verify_where_tf32_is_on(plan):
    torch.backends.cuda.matmul.allow_tf32 = True  # as in NVIDIA's containers
    products = PrecisionOfProducts()
    with products:
        run_distributed(plan, on_progress=lambda progress: progress.stage == "verifying" and products.seen.clear())
    return products.seen, torch.backends.cuda.matmul.allow_tf32


def test_verification_never_uses_tf32(tmp_path):
    [(during, after)] = run_on_second_device(1, verify_where_tf32_is_on, plan_for(tiny_model("qwen3"), tmp_path))
    assert during and not any(during)
    assert after
