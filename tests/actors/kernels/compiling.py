"""Compile the Triton kernels for a card that is not there, with the arguments that their callers really give.

    python -m tests.actors.kernels.compiling ARCHITECTURE BASE_DTYPE ADAPTER_DTYPE HEAD_SIZE

It prints each kernel's shared memory in bytes, as JSON.
"""

import json
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from pissa_serve.actors.kernels.branches import Branches
from pissa_serve.actors.kernels.factors import A, FactorTable, site_places
from pissa_serve.actors.kernels.gpu import (
    continued_attention,
    experts,
    grouped,
    packed_attention,
    paged_attention,
    scan,
)
from pissa_serve.actors.kernels.pages import Pages
from pissa_serve.actors.kernels.row_groups import RowGroups


def launch_all(base, adapters, head_size):
    groups, rows = RowGroups.of_sizes([8192, 8192], "cpu"), torch.zeros(16384, 256, dtype=base)
    places = site_places([0, 0, 0], [0, 0, 0], [32, 32, 32])[None]
    operands, gradients = (
        FactorTable([torch.zeros(1, 32 * 256, dtype=dtype)] * 2, [places] * 2).factors(0, A, range(3), 1, 256)
        for dtype in (adapters, torch.float32)
    )
    inner = grouped.contract(rows, operands, groups, torch.ones(2))
    grouped.expand(inner, operands, groups, rows, True)
    grouped.accumulate(gradients, inner, rows, groups)
    operands.shared = gradients.shared = True
    grouped.expand(grouped.contract(rows, operands, groups, None), operands, groups, rows, True)
    grouped.accumulate(gradients, inner, rows, groups)
    with mock.patch.object(experts, "_grouped_mm_is_one_kernel", return_value=False):
        experts.multiply_experts(rows, torch.zeros(2, 256, 256, dtype=base).mT, groups)
    query, key, value = (torch.zeros(512, heads, head_size, dtype=base, requires_grad=True) for heads in (32, 8, 8))
    sinks = torch.zeros(32)
    packed_attention.attend(query, key, value, groups, None, 0.1).sum().backward()
    packed_attention.attend(query, key, value, groups, None, 0.1, sinks)
    branches = Branches(torch.zeros(512, dtype=torch.int32), torch.zeros(512, dtype=torch.int64))
    packed_attention.attend(query, key, value, groups, None, 0.1, None, branches).sum().backward()
    continued_attention.attend(query, key, value, groups, groups, None, 0.1, sinks)
    pages = Pages(torch.zeros(32, dtype=torch.int32), torch.zeros(512, 4, dtype=torch.int32))
    paged_attention.attend(query, key, value, pages, None, 0.1)
    paged_attention.attend(query, key, value, pages, None, 0.1, sinks)
    for backward in (False, True):
        scan.scan(*torch.zeros(2, 4, 32, 128, 128), groups, backward)


def main(architecture, base, adapters, head_size):
    target, shared, run = GPUTarget("cuda", int(architecture), 32), {}, triton.JITFunction.run
    answers = {"get_current_target": lambda: target, "get_current_device": lambda: 0, "get_current_stream": lambda _: 0}
    triton.runtime.driver.set_active(SimpleNamespace(**answers))

    def compile_only(kernel, *args, **kwargs):
        compiled = run(kernel, *args, **kwargs | {"warmup": True})
        assert compiled.asm["cubin"] and f"sm_{architecture}" in compiled.asm["ptx"]
        shared[kernel.__name__] = max(shared.get(kernel.__name__, 0), compiled.metadata.shared)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        launch_all(getattr(torch, base), getattr(torch, adapters), int(head_size))
    print(json.dumps(shared))


if __name__ == "__main__":
    main(*sys.argv[1:])
