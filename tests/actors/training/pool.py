"""Drive a `Trainer` on real ranks, without Ray."""

import json
import os
import uuid
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.actors.training.calls import BeginCreate, BeginSave, Poll, RunPass, RunSampling, TakeSteps
from pissa_serve.actors.training.orders import PassWork, TrainerSettings
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.layout import LayoutOptions
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import AdamSettings, Datum, Loss
from tests.ranks import run_ranks

# Adam turns a gradient near zero into a full step in the direction of its rounding error, unless eps is large.
ADAM = AdamSettings(learning_rate=0.01, beta1=0.8, beta2=0.9, eps=1e-2, weight_decay=0.1)
CROSS_ENTROPY = Loss()


def spec(init="lora", rank=4, seed=0, dtype="float32", expert_dtype=None, **settings):
    return AdapterSpec(LoraSettings(rank=rank, **settings), init, seed, dtype, expert_dtype)


def batch(seed, lengths=(9, 14, 9), weight=1.0):
    generator = torch.Generator().manual_seed(seed)
    rows = [torch.randint(131, (length + 1,), generator=generator) for length in lengths]
    weights = [weight * torch.rand(length, generator=generator) for length in lengths]
    return [Datum(tokens=ids[:-1], targets=ids[1:], weights=w) for ids, w in zip(rows, weights, strict=True)]


def work(name, data, loss=CROSS_ENTROPY, **options):
    return PassWork(name, Columns.of(data), loss, **options)


def describe(model):
    source = resolve_source(str(model))
    return source, read_architecture(source.config, source.shapes)


def run_pool(model, scratch, script, *args, layout=None, run=run_ranks, **settings):
    """Call `script(pool, *args)` on every rank and return the first rank's result."""
    source, architecture, settings = _planned(model, layout, scratch, settings)
    return run(settings.layout.ranks, _main, source, architecture, settings, scratch, script, args)[0]


def run_pools(models, scratch, script, *args, layout=None, run=run_ranks, **settings):
    """`run_pool` for each in turn, in one group of ranks."""
    plans = [_planned(model, layout, scratch, settings) for model in models]
    [ranks] = {settings.layout.ranks for *_, settings in plans}
    return run(ranks, _each_main, plans, scratch, script, args)[0]


def _planned(model, layout, scratch, settings):
    source, architecture = describe(model)
    resolved = resolve_layout(LayoutOptions(**layout or {}), architecture, 1)
    defaults = {"dtype": "float32", "max_sequence_tokens": 256, "spill": str(scratch / "spill")}
    defaults["kernels"] = os.environ.get("PISSA_TEST_KERNELS", "torch")
    return source, architecture, TrainerSettings(resolved, **defaults | settings)


def _each_main(plans, scratch, script, args):
    return [_main(*plan, scratch, script, args) for plan in plans]


def _main(source, architecture, settings, scratch, script, args):
    from pissa_serve.actors.training.trainer import Trainer

    result = script(Pool(Trainer(source, architecture, settings), scratch), *args)
    return result if dist.get_rank() == 0 else None


@dataclass
class Pool:
    trainer: object
    scratch: Path
    heard: dict = field(default_factory=lambda: defaultdict(dict))
    can_swap: bool = True

    def __getattr__(self, name):
        return getattr(self.trainer, name)

    def ask(self, call):
        """The call's result. Its news are kept in `heard`."""
        reply = self.trainer.handle(call)
        for kind in ("created", "fetched", "saved", "moved"):
            self.heard[kind] |= getattr(reply.news, kind)
        self.can_swap = reply.news.can_swap
        return succeeded(reply.result)

    def hear(self, kind, key):
        """Wait for a transfer's end."""
        while key not in self.heard[kind]:
            self.ask(Poll(60))
        return succeeded(self.heard[kind].pop(key))

    def create(self, name, spec, origin=None, frozen=False):
        self.ask(BeginCreate(name, spec, origin, frozen))
        self.hear("created", name)

    def evict(self, name):
        self.trainer.store.evict(name)

    def sample(self, new, steps, cancelled=()):
        return self.ask(RunSampling(new, steps, cancelled))

    def passes(self, data_by_adapter, backward=True, loss=CROSS_ENTROPY, prefetch=(), **options):
        """Results and errors by adapter, on every rank."""
        works = [work(name, data, loss, **options) for name, data in data_by_adapter.items()]
        results = from_first_rank(self.ask(RunPass(works, backward, self.budgets.micro_batch_tokens, prefetch)))
        return dict(zip(data_by_adapter, results, strict=True))

    def backward(self, name, data, loss=CROSS_ENTROPY):
        return succeeded(self.passes({name: data}, loss=loss)[name])

    def forward(self, name, data):
        return succeeded(self.passes({name: data}, backward=False)[name])

    def optimize(self, name, adam=ADAM):
        return succeeded(self.ask(TakeSteps([(name, adam)]))[0])

    def train(self, name, data, adam=ADAM):
        result = self.backward(name, data)
        self.optimize(name, adam)
        return result

    def save(self, name, optimizer=True):
        location = from_first_rank(str(self.scratch / uuid.uuid4().hex))
        self.ask(BeginSave(name, location, optimizer))
        self.hear("saved", location)
        return location

    def state(self, name):
        return read_state(self.save(name))


def read_state(location):
    """A checkpoint as the safetensors library reads it: `{projection}.lora_{A,B}.{kind}`, and the step."""
    folder = Path(location)
    tensors = {name: t.clone() for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    return tensors | {"step": torch.tensor(float(json.loads((folder / "checkpoint.json").read_text())["step"]))}


def from_first_rank(value):
    box = [value]
    dist.broadcast_object_list(box)
    return box[0]


def succeeded(result):
    if isinstance(result, PissaError):
        raise result
    return result


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_near(actual, expected, tolerance=1e-5):
    """Each tensor, relative to its own size."""
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * tensor.norm(), name
