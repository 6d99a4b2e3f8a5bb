"""Run a function on several real ranks: a GPU each over NCCL where there are GPUs, and otherwise over gloo.

Ranks are forked from one server process that has done the slow imports, so a group starts in a fraction of a second.
"""

import io
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

LATE_MEGATRON_MODULE = "megatron.core.models.gpt.experimental_attention_variant_module_specs"
"""For fork servers to import. megatron-core 0.21 does so as each rank builds its model, which outlasts most tests."""
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.rank_imports"])


def run_ranks(count, function, *args, **kwargs):
    """Call a module-level function on `count` ranks and return their results. The first failure is raised."""
    if 0 < torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} GPUs, or CUDA_VISIBLE_DEVICES= to run on the CPU")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(pickle.dumps((function, args, kwargs)))
        (folder / "environment").write_bytes(pickle.dumps(dict(os.environ)))
        processes = [CONTEXT.Process(target=_rank_main, args=(rank, count, folder)) for rank in range(count)]
        try:
            for process in processes:
                process.start()
            running = {process.sentinel: rank for rank, process in enumerate(processes)}
            results = {}
            while running:
                for sentinel in wait(running):
                    rank = running.pop(sentinel)
                    results[rank] = _outcome(folder, rank)
            return [results[rank] for rank in range(count)]
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _outcome(folder, rank):
    result = folder / f"result-{rank}"
    if result.exists():
        return pickle.loads(result.read_bytes())
    errors = sorted(folder.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
    raise pickle.loads(errors[0].read_bytes()) if errors else AssertionError(f"rank {rank} died")


class _QuickPickler(pickle.Pickler):
    """A state has thousands of small tensors, and torch would pickle each as a file of its own."""

    def reducer_override(self, value):
        plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        if plain and value.dtype == torch.float32:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def _pickled(value):
    _QuickPickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def _rank_main(rank, count, folder):
    torch.set_num_threads(1)
    try:
        os.environ.update(pickle.loads((folder / "environment").read_bytes()))
        if gpus := torch.cuda.device_count():
            torch.cuda.set_device(rank)
        backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
        dist.init_process_group(
            backend, init_method=f"file://{folder}/store", rank=rank, world_size=count, timeout=timedelta(minutes=5)
        )
        function, args, kwargs = pickle.loads((folder / "call").read_bytes())
        name, outcome = f"result-{rank}", _pickled(function(*args, **kwargs))
        dist.barrier()
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        name, outcome = f"error-{rank}", pickle.dumps(error)
    (folder / f"partial-{rank}").write_bytes(outcome)
    (folder / f"partial-{rank}").rename(folder / name)
