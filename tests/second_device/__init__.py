"""A simulated H100, on which rank code takes its GPU branches without a GPU and without the CPU shim.

    def work():
        x = torch.ones(3, device="cuda")
        with count_work() as counts:
            (x + x).tolist()
        return counts

    [counts] = run_on_second_device(1, work)  # counts.operations == {"add": 1}, counts.reads == {"tolist": 1}

Its tensors are CPU tensors whose storages carry a mark, so the arithmetic is the CPU's. It shows where tensors lie,
what is issued and when the host waits, and nothing of CUDA's kernels, streams, rounding or speed. Where torch builds an
operation from others, such as `rms_norm`, the parts are the CPU's and may be more than on a card.
"""

import os
import pickle
from multiprocessing import forkserver
from unittest import mock

from tests.ranks import run_ranks
from tests.second_device.counting import Counts, count_work
from tests.second_device.memory import card

__all__ = ["Counts", "card", "count_work", "run_on_second_device"]

# The usual ranks' server has installed the CPU shim, which cannot be undone.
_SERVER = forkserver.ForkServer()
_SERVER.set_forkserver_preload(["tests.second_device.rank"])
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}


def run_on_second_device(count, function, *args, **kwargs):
    """`run_ranks`, with a card for each rank. Tensors in the results come back as host tensors.

    On a rank, `card.total_bytes` sets the card's size, and `card.runs_kernels = False` skips Triton kernels' bodies.
    """
    with (
        mock.patch.dict(os.environ, _ENVIRONMENT),
        mock.patch.object(forkserver, "connect_to_new_process", _SERVER.connect_to_new_process),
    ):
        return run_ranks(count, _call, pickle.dumps((function, args, kwargs)))


def _call(call):
    from tests.second_device.rank import plug_in

    plug_in()
    function, args, kwargs = pickle.loads(call)  # only now, since this imports the function's module
    return function(*args, **kwargs)
