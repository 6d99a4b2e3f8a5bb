"""Turn a checkpoint into a LoRA for the original model, or into a merged model. One process, no ranks."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from pissa_serve.actors.adapters.export_readme import (
    adapter_readme,
    cookbook_usage,
    engine_usage,
    merged_readme,
    peft_usage,
)
from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.engines.cookbook import CookbookAdapter
from pissa_serve.actors.formats.engines.llama_cpp import GgufAdapter
from pissa_serve.actors.formats.engines.lora import Lora
from pissa_serve.actors.formats.engines.sglang import SglangAdapter
from pissa_serve.actors.formats.engines.vllm import vllm_command, vllm_layout
from pissa_serve.actors.formats.fingerprint import check_same_weights, fingerprint
from pissa_serve.actors.formats.model_layout import model_layout
from pissa_serve.actors.formats.model_writer import write_model_file
from pissa_serve.actors.formats.peft_format import FactorSource, write_adapter
from pissa_serve.actors.formats.peft_layout import peft_layout
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.pissa.plan import BASE_RECORD, README
from pissa_serve.actors.storage.store import ObjectStore, open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError, NotFoundError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.checkpoints import Engine
from pissa_serve.clients.schemas.init import ExpertFormat
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import FileRecord, SourceRecord

Write = Callable[[ObjectStore, FactorSource], dict[str, FileRecord]]


@dataclass(frozen=True)
class Update:
    """An ordinary LoRA on the original model: each projection that `settings` selects gains `settings.scale·B·A`."""

    factors: FactorSource
    settings: LoraSettings
    base: SourceRecord
    rank_multiple: int = 1
    """The factors have so many times the ranks in `settings`."""
    step: int | None = None
    """Optimizer steps taken, where that is known."""


def read_update(checkpoint: str) -> Update:
    store = open_store(checkpoint)
    index = read_index(store)
    # One reader for each kind, so that each reads straight ahead.
    weights, starts = CheckpointReader(store, index), CheckpointReader(store, index)
    step = index.earlier_steps + index.step
    if index.init != "pissa":
        return Update(weights.read, index.settings, index.base, 1, step)
    return Update(
        lambda projection: difference(weights.read(projection), starts.read(projection, "start")),
        index.settings,
        index.base,
        2,
        step,
    )


def difference(trained: Factors, start: Factors) -> Factors:
    """BA − B₀A₀ = [B, B−B₀]·[A−A₀; A₀], in which no large terms cancel."""
    (a, b), (a0, b0) = trained, start
    return torch.cat((a - a0, a0)), torch.cat((b, b - b0), 1)


def export_peft(
    update: Update | str,
    source: ModelSource,
    architecture: Outline,
    output: str,
    dtype: DType = "float32",
    expert_format: ExpertFormat | None = None,
    engine: Engine = "peft",
) -> dict[str, FileRecord]:
    """`update` may be a checkpoint's location. `source` must be its base. Gives the files written.

    What `engine` could not apply in full is refused before anything is written.
    """
    update, store = read_update(update) if isinstance(update, str) else update, open_store(output)
    lora = Lora(source, architecture.projections, update.settings, update.rank_multiple, dtype)
    rank, usage, write = _lay_out(lora, engine, expert_format)
    notes = {
        README: adapter_readme(rank, update.step, update.base.fingerprint, usage),
        BASE_RECORD: update.base.model_dump_json(indent=1).encode(),
    }
    return {name: store.put(name, data) for name, data in notes.items()} | write(store, update.factors)


def _lay_out(lora: Lora, engine: Engine, expert_format: ExpertFormat | None) -> tuple[int, str, Write]:
    """The adapter's rank, how to use it, and what writes it."""
    if engine != "peft" and expert_format:
        raise InvalidRequestError(f"An expert format does not apply to the engine {engine}, which decides that itself.")
    if engine == "tinker-cookbook":
        stacked = CookbookAdapter(lora)
        return stacked.rank, cookbook_usage(lora), stacked.write
    if engine in ("sglang", "llama.cpp"):
        adapter = SglangAdapter(lora) if engine == "sglang" else GgufAdapter(lora)
        return adapter.rank, engine_usage(engine, adapter.command), adapter.write
    if engine == "vllm":
        layout = vllm_layout(lora)
        usage = engine_usage(engine, vllm_command(lora, layout))
    else:
        layout = peft_layout(
            lora.source,
            lora.projections,
            lora.settings,
            base=lora.source.name,
            dtype=lora.dtype,
            expert_format=expert_format,
            rank_multiple=lora.rank_multiple,
        )
        usage = peft_usage(lora, layout)
    return layout.config["r"], usage, lambda store, factors: write_adapter(store, layout, factors)


def export_merged(
    update: Update | str, source: ModelSource, architecture: Outline, output: str, dtype: DType | None = None
) -> dict[str, FileRecord]:
    """Gives the files written. Unless what it has read is the update's base, it raises before the last ones."""
    update, store = read_update(update) if isinstance(update, str) else update, open_store(output)
    settings = update.settings
    layout = model_layout(source, select_projections(architecture.projections, settings), dtype)
    weights = TensorReader(source.files, source.tensors)
    store.check_room(sum(spec.nbytes for specs in layout.files.values() for spec in specs.values()))
    files, digests = {}, {}
    try:
        for file in layout.files:
            files[file], read = write_model_file(store, layout, file, weights, update.factors, settings.scale)
            digests.update(read)
    except (StorageRefusedError, NotFoundError) as error:
        if source.seems_unchanged():
            raise
        raise ModelError(f"The files of {source.name} have changed since the pool loaded them. {error}") from None
    check_same_weights(source.name, fingerprint(source.tensors, digests), update.base.fingerprint)
    documents = {name: source.files.read(name) for name in source.side_files}
    documents |= {README: merged_readme(update.step, update.base.fingerprint)} | layout.documents()
    return files | {name: store.put(name, data) for name, data in documents.items()}
