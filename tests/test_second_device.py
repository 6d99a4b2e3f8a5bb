"""The second device behaves as a card does in what other tests rely on."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.actors.training import pool
from tests.second_device import card, count_work, run_on_second_device
from tests.tiny_models import tiny_model


def tensors_know_where_they_lie():
    host = torch.arange(4.0)
    with torch.device("cuda"):
        by_default = torch.ones(2)
    layer = torch.nn.Linear(4, 4).to("cuda")
    parameter = torch.nn.Parameter(torch.empty(0))
    parameter.data = host.cuda()
    made = [torch.ones(2, device=0), torch.tensor([1.0], device="cuda"), host.to(0), host.to(parameter), by_default]
    derived = [parameter[1:], parameter.new_zeros(1), parameter.new_tensor([1]), layer(parameter), parameter.double()]
    for tensor in [*made, *derived, torch.zeros_like(host, device="cuda")]:
        assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (torch.device("cuda:0"), True, False)
    for tensor in [host, parameter.cpu(), parameter.new_zeros(1, device="cpu"), torch.empty(1, pin_memory=True)]:
        assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (torch.device("cpu"), False, True)
    assert host.pin_memory().is_pinned() and not host.is_pinned()
    assert ThreadPoolExecutor(1).submit(lambda: (parameter + torch.ones(4, device="cuda")).is_cuda).result()


def mixing_is_refused_where_cuda_refuses_it():
    host, device, index = torch.ones(3), torch.ones(3, device="cuda"), torch.tensor([0])
    refused = [
        lambda: host + device,
        lambda: host[index.cuda()],
        lambda: device.index_select(0, index),
        lambda: torch.stack([device[0], host[0]]),
        lambda: host[0].add_(device[0]),
        lambda: F.linear(device, host[None]),
        lambda: torch.rand(1, device="cuda", generator=torch.Generator()),
    ]
    for inference in (False, True):
        for action in refused:
            with torch.inference_mode(inference), pytest.raises(RuntimeError, match="Expected"):
                action()
    with pytest.raises(TypeError, match="numpy"):
        device.numpy()
    allowed = [device * host[0], device[index], device.copy_(host), torch.where(device > 0, device, 0)]
    assert all(tensor.is_cuda for tensor in allowed)
    assert torch.rand(1, device="cuda", generator=torch.Generator("cuda")).is_cuda


def backward_passes_see_the_card():
    seen = []

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(x.is_cuda)
            return 2 * x

        @staticmethod
        def backward(ctx, gradient):
            seen.append(gradient.is_cuda)
            return gradient * torch.full((1,), 2.0, device=gradient.device)

    leaf = torch.ones(3, requires_grad=True)
    checkpoint(Double.apply, leaf.cuda(), use_reentrant=True)[1:].sum().backward()
    assert seen == [True] * 3
    assert leaf.grad.is_cpu and leaf.grad.tolist() == [0, 2, 2]


def work_is_counted():
    host = torch.arange(4)
    for inference in (False, True):
        with torch.inference_mode(inference), count_work() as counts:
            x = (host + 1).to("cuda")
            torch.empty(2, 2, device="cuda").copy_(x.reshape(2, 2) * 2)
            x[host[:2]].cpu()
        assert counts.trace == [("mul", ((2, 2),)), ("copy_", ((2, 2), (2, 2))), ("index", ((4,), (2,)))]
        assert counts.operations == {"mul": 1, "copy_": 1, "index": 1}
        assert (counts.to_device.total(), counts.to_host.total(), counts.reads.total()) == (2, 1, 1)


def reads_are_counted(device="cuda"):
    x = torch.arange(4, device=device)
    rows, weights = torch.ones(4, 8, device=device), torch.ones(2, 8, 8, device=device)
    offsets = torch.tensor([1, 4], dtype=torch.int32, device=device)
    reading = [
        *(x[0].item, x.tolist, x.nonzero, x.unique, x.bincount),
        lambda: bool(x[0]),
        lambda: x[x > 0],
        lambda: x.masked_select(x > 0),
        lambda: x.repeat_interleave(x),
        lambda: F.grouped_mm(rows, weights, offs=offsets),
    ]
    silent = [
        lambda: x.repeat_interleave(x, output_size=6),
        lambda: x.repeat_interleave(2),
        lambda: x[x],
        lambda: F.grouped_mm(rows.bfloat16(), weights.bfloat16(), offs=offsets),
    ]
    for action in reading + silent:
        with count_work() as counts:
            action()
        assert counts.reads.total() == (action in reading), counts


def the_card_fills_up():
    card.total_bytes = 1000
    held = torch.empty(200, device="cuda")
    assert torch.cuda.mem_get_info() == (200, 1000)
    with pytest.raises(torch.OutOfMemoryError):
        held.clone()
    del held
    assert torch.cuda.mem_get_info() == (1000, 1000)


def a_triton_launch_is_one_operation():
    from tests.second_device.example_kernel import copy_from_address

    source, target = torch.arange(4.0, device="cuda"), torch.zeros(4, device="cuda")
    address = torch.tensor([source.data_ptr()], device="cuda")
    with count_work() as counts:
        copy_from_address[(4,)](address, target)
    assert counts.operations == {"triton:copy_from_address": 1} and not counts.reads
    assert target.tolist() == [0, 1, 2, 3]
    with pytest.raises(ValueError, match="cpu tensor"):
        copy_from_address[(4,)](address.cpu(), target)
    card.runs_kernels = False
    target = torch.empty_like(source)
    copy_from_address[(4,)](address, target)
    assert target.tolist() == [0] * 4


@pytest.mark.parametrize(
    "check",
    [
        tensors_know_where_they_lie,
        mixing_is_refused_where_cuda_refuses_it,
        backward_passes_see_the_card,
        work_is_counted,
        reads_are_counted,
        the_card_fills_up,
        a_triton_launch_is_one_operation,
    ],
)
def test_on_one_rank(check):
    run_on_second_device(1, check)


def test_the_counter_works_without_a_card():
    reads_are_counted("cpu")


def gather_uneven_pieces():
    pieces = [torch.empty(size, device="cuda") for size in (1, 2)]
    dist.all_gather(pieces, torch.ones(dist.get_rank() + 1, device="cuda"))
    total = torch.cat(pieces)
    dist.all_reduce(total)
    return total.is_cuda, total.tolist()


def test_collectives():
    assert run_on_second_device(2, gather_uneven_pieces) == [(True, [2, 2, 2])] * 2


def train_a_step(trainer):
    card.runs_kernels = False  # the trainer's own tests check the values
    trainer.create("adapter", pool.spec("pissa"))
    with count_work() as counts:
        trainer.train("adapter", pool.batch(0))
    return counts, torch.cuda.current_device()


@pytest.mark.parametrize("layout", [{}, {"tp": 2}, {"pp": 2}], ids=str)
def test_the_trainer_takes_its_gpu_branches_without_the_cpu_shim(tmp_path, layout):
    settings = {"layout": layout, "run": run_on_second_device, "recompute": True}
    counts, device = pool.run_pool(tiny_model("qwen3"), tmp_path, train_a_step, **settings)
    assert device == 0  # the shim answers with the CPU
    assert any(name.startswith("triton:") for name in counts.operations)
