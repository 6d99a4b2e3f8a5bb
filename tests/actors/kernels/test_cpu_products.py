"""The route for processors without 16-bit products, taken here on any processor."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pissa_serve.actors.kernels import cpu_products
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.oracle import ModelOracle
from tests.actors.training.pool import batch, run_pool, spec
from tests.tiny_models import tiny_model

SHORT = {torch.bfloat16, torch.float16}
on_cpu = pytest.mark.skipif(torch.cuda.device_count() > 0, reason="needs ranks on CPUs: set CUDA_VISIBLE_DEVICES=")


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float16]),
    rows=st.lists(st.integers(0, 9), min_size=1, max_size=2),
    inputs=st.integers(0, 300),
    outputs=st.integers(1, 300),
    biased=st.booleans(),
)
def test_a_product_and_its_gradient_are_rounded_once_and_keep_no_wide_weight(dtype, rows, inputs, outputs, biased):
    generator, kept = torch.Generator().manual_seed(0), []
    shapes = (*rows, inputs), (outputs, inputs), (outputs,), (*rows, outputs)
    x, weight, bias, d_y = (torch.randn(shape, generator=generator).to(dtype) for shape in shapes)
    biased &= math.prod(rows) > cpu_products.FEW_ROWS  # torch does not say where its own kernels round a bias
    with mock.patch.multiple(cpu_products, EMULATED=SHORT, BLOCK_ELEMENTS=1000):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t.data_ptr()) or t, lambda t: t):
            y = cpu_products.frozen_linear(x.requires_grad_(), weight, bias if biased else None)
        y.backward(d_y)
    assert kept == [weight.data_ptr()] and y.dtype == dtype
    once = {"rtol": torch.finfo(dtype).eps / 2, "atol": 1e-4}
    torch.testing.assert_close(y.double(), x.double() @ weight.double().T + biased * bias.double(), **once)
    torch.testing.assert_close(x.grad.double(), d_y.double() @ weight.double(), **once)


class Products(TorchDispatchMode):
    """Leaves out what costs next to nothing: an expert without rows, and a shared expert's gate of one column."""

    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        multiplies = any(word in operation.name() for word in ("mm", "matmul", "linear", "attention"))
        if multiplies and args[0].numel() and min(args[1].shape[-2:]) > 1:
            self.dtypes.add(args[1].dtype)
        return operation(*args, **kwargs or {})


def dtypes_multiplied(pool):
    pool.create("a", spec("pissa", dtype="bfloat16"))
    pool.freeze("a", "frozen")
    with mock.patch.multiple(cpu_products, EMULATED=SHORT, FEW_ROWS=0), Products() as products:
        pool.train("a", batch(0, (9, 300)))
        sample(pool, ("frozen", {"max_tokens": 3, "ignore_eos": True}))
    return products.dtypes


@on_cpu
@pytest.mark.layouts
@pytest.mark.parametrize("layout", [{}, {"tp": 2, "ep": 2, "etp": 2}], ids=str)
def test_training_and_sampling_leave_no_16_bit_product(layout, tmp_path):
    settings = {"dtype": "bfloat16", "max_sequence_tokens": 300}
    assert run_pool(tiny_model("qwen2_moe"), tmp_path, dtypes_multiplied, layout=layout, **settings) == {torch.float32}


def gradients_by_both_routes(pool):
    states = []
    for name, emulated in (("torch", set()), ("ours", SHORT)):
        pool.create(name, spec("pissa", dtype="bfloat16"))
        with mock.patch.object(cpu_products, "EMULATED", emulated):
            pool.backward(name, batch(0))
        states.append(pool.state(name))
    return states


@on_cpu
def test_a_gradient_is_as_near_to_fp32_as_by_torchs_own_products(tmp_path):
    model = tiny_model("qwen2", "bfloat16")
    states = run_pool(model, tmp_path, gradients_by_both_routes, dtype="bfloat16")
    oracle = ModelOracle(model, states[0], spec().settings.scale)
    oracle.backward(batch(0))
    exact = torch.cat([weight.grad.flatten() for weight in oracle.weights.values()])
    theirs, ours = (
        (torch.cat([state[f"{name}.grad"].flatten() for name in oracle.weights]) - exact).norm() / exact.norm()
        for state in states
    )
    assert ours < 1.5 * theirs < 0.1
