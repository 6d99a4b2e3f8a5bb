"""Our step against Megatron's own distributed optimizer, on the same gradients."""

import pytest
import torch

from tests.actors.training.pool import ADAM, batch, run_pool, spec
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.layouts
CLIPPED = ADAM.model_copy(update={"eps": 1e-8, "grad_clip_norm": 1.5})


def megatron_optimizer(parameters, config, bf16):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    # The optimizer accepts parameters by their CUDA type names, and makes its counters on "cuda".
    type_name = torch.Tensor.type
    torch.Tensor.type = lambda t, *args: type_name(t, *args) if args else type_name(t).replace("torch.", "torch.cuda.")
    for name in ("tensor", "zeros"):
        factory = getattr(torch, name)
        setattr(torch, name, lambda *args, _make=factory, device=None, **rest: _make(*args, **rest))
    module = torch.nn.ParameterList(parameters)
    module.config = config
    ddp = DistributedDataParallelConfig(use_distributed_optimizer=True, grad_reduce_in_fp32=True)
    wrapped = DistributedDataParallel(config, ddp, module)
    settings = OptimizerConfig(
        lr=CLIPPED.learning_rate,
        adam_beta1=CLIPPED.beta1,
        adam_beta2=CLIPPED.beta2,
        adam_eps=CLIPPED.eps,
        weight_decay=CLIPPED.weight_decay,
        clip_grad=CLIPPED.grad_clip_norm,
        bf16=bf16,
        use_distributed_optimizer=True,
    )
    return wrapped, get_megatron_optimizer(settings, [wrapped], use_gloo_process_groups=False)


def compare(pool, dtypes):
    pool.create("a", spec("pissa"))
    adapter = pool.store.resident("a")
    ours = adapter.tensors["weight"]
    ours.copy_(ours.bfloat16())  # Megatron makes its masters from the 16-bit values
    regions = adapter.layout.regions
    parameters = [torch.nn.Parameter(ours[r.elements].view(-1, 64).to(dtypes[r.experts], copy=True)) for r in regions]
    for parameter, region in zip(parameters, regions, strict=True):
        parameter.allreduce = not region.experts
    wrapped, optimizer = megatron_optimizer(parameters, pool.stage.gpt.config, torch.bfloat16 in dtypes)
    for step in range(3):
        pool.backward("a", batch(step))
        wrapped.zero_grad_buffer()
        optimizer.zero_grad()
        for parameter, region in zip(parameters, regions, strict=True):
            parameter.main_grad.copy_(adapter.tensors["grad"][region.elements].view(-1, 64))
        _, norm, _ = optimizer.step()
        assert pool.optimize("a", CLIPPED).grad_norm == pytest.approx(float(norm), rel=1e-5)
    compared = 0
    for each in optimizer.chained_optimizers:
        for parameter, (group, index) in each.model_param_group_index_map.items():
            master = each.optimizer.param_groups[group]["params"][index]
            own = each._get_model_param_range_map(parameter)["param"]
            [region] = [r for p, r in zip(parameters, regions, strict=True) if p is parameter]
            for name, theirs in {**each.optimizer.state[master], "weight": master}.items():
                state = adapter.tensors[name]
                state = state if name == "step" else state[region.elements][own.start : own.end]
                torch.testing.assert_close(state, theirs.detach(), rtol=1e-4, atol=1e-7)
                compared += 1
    return len(optimizer.chained_optimizers), compared


@pytest.mark.parametrize(
    ("family", "layout", "dtypes", "optimizers"),
    [
        ("llama", {"ranks": 2}, (torch.float32,), 1),
        ("llama", {"ranks": 2}, (torch.bfloat16,), 1),
        ("qwen3_moe", {"ep": 2}, (torch.float32, torch.bfloat16), 2),
    ],
    ids=["fp32", "bf16", "chained"],
)
def test_weights_moments_and_step_match(family, layout, dtypes, optimizers, tmp_path):
    chained, compared = run_pool(tiny_model(family), tmp_path, compare, dtypes, layout=layout)
    assert chained == optimizers
    assert compared >= 4 * optimizers
