"""A `Trainer` in this process, with no Ray: alone, or as one of torchrun's ranks."""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.kernels.cpu_products import EMULATED
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.training.calls import BeginSave, Poll, RunPass, RunSampling
from pissa_serve.actors.training.orders import PassWork, TrainerSettings
from pissa_serve.actors.training.trainer import Trainer
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.sampling import SampleResult
from pissa_serve.clients.schemas.training import AdamSettings, Datum, Loss

DEFAULT_DTYPE = "float32" if torch.bfloat16 in EMULATED and not torch.cuda.is_available() else "bfloat16"
"""Without 16-bit products, a peer's backward pass in bf16 would take hours."""
ADAM = AdamSettings(learning_rate=1e-4)

Result = TypeVar("Result")


@contextmanager
def local_trainer(model: str, dtype: str, **settings: Any) -> Iterator[Trainer]:
    """Several ranks are data-parallel replicas."""
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    source = resolve_source(model)
    with tempfile.TemporaryDirectory() as spill:
        chosen = TrainerSettings(Layout(ranks=dist.get_world_size()), dtype, 2048, spill, **settings)
        trainer = Trainer(source, read_architecture(source.config, source.shapes), chosen)
        yield trainer
        trainer.store.spills.flush()


def ask(trainer: Trainer, call: RankCall[Result]) -> Result:
    return succeeded(trainer.handle(call).result)


def step_together(trainer: Trainer, names: list[str], data: list[Datum]) -> list[float]:
    """One pass and one optimizer step for each of these adapters. Gives their losses."""
    return step_each(trainer, dict.fromkeys(names, data))


def step_each(trainer: Trainer, batches: Mapping[str, Sequence[Datum]], adam: AdamSettings = ADAM) -> list[float]:
    """The same, where each adapter has its own batch."""
    works = [PassWork(name, Columns.of(data), Loss(), step=adam) for name, data in batches.items()]
    passed = [succeeded(result) for result in ask(trainer, RunPass(works, True, trainer.budgets.micro_batch_tokens))]
    assert all(each.step and each.step.grad_norm > 0 for each in passed)
    return [each.loss for each in passed]


def sample_all(trainer: Trainer, works: Sequence[SampleWork], tokens: int) -> dict[str, SampleResult | PissaError]:
    """For requests that end within so many tokens. Ranks other than the first get nothing."""
    return ask(trainer, RunSampling(works, tokens))


def save(trainer: Trainer, name: str, folder: Path) -> None:
    """Write an adapter's factors as a checkpoint."""
    reply = trainer.handle(BeginSave(name, str(folder), optimizer=False))
    succeeded(reply.result)
    while not reply.news.saved:
        reply = trainer.handle(Poll(60))
    succeeded(reply.news.saved[str(folder)])


def succeeded(result: Result | PissaError) -> Result:
    if isinstance(result, PissaError):
        raise result
    return result


def random_batch(sequences: int, length: int, vocabulary: int = 49152, seed: int = 0) -> list[Datum]:
    rows = torch.randint(vocabulary, (sequences, length + 1), generator=torch.Generator().manual_seed(seed))
    return [Datum(tokens=ids[:-1], targets=ids[1:]) for ids in rows]
