"""One run of `pissa train`, from the files to the exported adapter."""

import os
import shutil
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pissa_serve.clients.cli.sides import require_server_extra
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, ModelError, NotFoundError, PissaError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.sdk.client import Client
from pissa_serve.service.commands.train.corpus import Corpus, digest, read_corpus
from pissa_serve.service.commands.train.loop import fit, open_adapter
from pissa_serve.service.commands.train.preview import Preview, preview
from pissa_serve.service.commands.train.private_server import private_server
from pissa_serve.service.commands.train.run_folder import DIGESTS, Record, RunFolder, claim_folder
from pissa_serve.service.commands.train.settings import DataSettings, Outputs, Recipe
from pissa_serve.service.commands.train.stopping import stop_tokens, with_head_if_needed
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from pissa_serve.service.commands.train.tokens.tokenizer import load_generation, load_tokenizer
from pissa_serve.service.commands.train.writer import Writer


@dataclass(frozen=True)
class Order:
    """What the command was given, but for the output folder."""

    model: str
    data: DataSettings
    recipe: Recipe
    outputs: Outputs
    server: str | None
    pool_options: dict[str, Any]


class Prepared(NamedTuple):
    encoder: Encoder
    corpus: Corpus
    recipe: Recipe
    generation: dict[str, Any]
    """The original model's settings."""
    preview: Preview


def preview_training(order: Order) -> Preview:
    """Writes nothing and starts nothing, so it works on a machine that the model does not fit."""
    with ExitStack() as stack:
        client = stack.enter_context(Client(order.server)) if order.server else None
        pool, vocab_size = _find_pool(client, order.model) if client else _plan_pool(order, must_fit=False)
    return _prepare(order, pool, vocab_size, Record()).preview


def run_training(order: Order, output: Path) -> tuple[Record, bool]:
    """The run's record, and whether this call finished it. Faults in the files are found before a server starts."""
    outputs = order.outputs
    with ExitStack() as stack:
        client = stack.enter_context(Client(order.server, cancel_on_interrupt=True)) if order.server else None
        pool, vocab_size = _find_pool(client, order.model) if client else _plan_pool(order, must_fit=True)
        folder = stack.enter_context(claim_folder(output))
        _check_outputs(folder, outputs)
        encoder, corpus, recipe, generation, shown = _prepare(order, pool, vocab_size, folder.record)
        folder.agree(
            pool.model_dump(include={"model", "revision", "dtype"})
            | recipe.recorded
            | dict(zip(DIGESTS, map(digest, (corpus.training, corpus.held_out)), strict=True))
        )
        print(shown.summary, file=sys.stderr)
        if fresh := not folder.record.finished:
            writer = Writer(folder, encoder, generation, bool(order.data.tokenizer))
            folder.update(kept=folder.record.kept or outputs.keep)
            if client is None:
                print("Starting the trainer...", file=sys.stderr)
                client = stack.enter_context(private_server(folder.server_data, pool))
            adapter = open_adapter(client, pool.name or order.model, recipe, folder)
            if order.server:
                print(f"Its curves are at {order.server.rstrip('/')}/#/adapters/{adapter.id}", file=sys.stderr)
            fit(adapter, corpus, recipe, outputs, folder, writer)
            writer.write_result(adapter, outputs.merged)
            folder.update(finished=True)
        if client and not folder.record.kept:
            for used in client.list_adapters(name=folder.adapter_name):
                client.adapter(used.id).delete()
    shutil.rmtree(folder.server_data, ignore_errors=True)
    return folder.record, fresh


def _check_outputs(folder: RunFolder, outputs: Outputs) -> None:
    """A run may change these as it goes on, until it is too late to honour them."""
    record = folder.record
    if record.export and outputs.merged != (record.export == "merged"):
        held = "a merged model. Give --merged" if record.export == "merged" else "an adapter. Leave out --merged"
        raise ConflictError(f"{folder.path} holds this run as {held}, or choose another --output.")
    if record.finished and outputs.keep and not record.kept:
        raise ConflictError(f"The run in {folder.path} has ended without --keep, and its adapter has left the server.")


def _find_pool(client: Client, model: str) -> tuple[PoolRequest, int]:
    running = [pool for pool in client.list_pools() if pool.status != "stopped"]
    names = [(pool.name, pool) for pool in running] + [(pool.settings.model, pool) for pool in running]
    for wanted in (model.rstrip("/"), os.path.realpath(model)):
        for name, pool in names:
            if name.rstrip("/") == wanted:
                return pool.settings, pool.vocab_size
    served = f"Pools run for: {', '.join(pool.name for pool in running)}." if running else "No pool is running."
    raise NotFoundError(f"No pool of this server serves {model!r}. {served}")


def _plan_pool(order: Order, must_fit: bool) -> tuple[PoolRequest, int]:
    require_server_extra("Without --server, pissa train")
    from pissa_serve.actors.launch.machine import check_local_fit
    from pissa_serve.service.base.memory.hardware import this_machine
    from pissa_serve.service.base.memory.refusal import check_memory
    from pissa_serve.service.base.pool_plan import plan_pool
    from pissa_serve.service.hosting.embedded_ray import external_address

    if must_fit and external_address():
        raise InvalidRequestError(
            "RAY_ADDRESS is set. To train on that cluster, run pissa serve there and give --server. Otherwise unset it."
        )
    alone = {"mixing": False, "device_bytes": 2**50, "max_sequence_tokens": order.data.max_tokens}
    plan = plan_pool(validated(PoolRequest, order.pool_options | alone | {"model": order.model}))
    if must_fit:
        check_local_fit(plan.facts.layout.ranks)
        check_memory(plan, this_machine())
    return plan.settings, plan.facts.vocab_size


def _prepare(order: Order, pool: PoolRequest, vocab_size: int, record: Record) -> Prepared:
    data, recipe = order.data, order.recipe
    assert pool.max_sequence_tokens is not None
    if (max_tokens := data.max_tokens or pool.max_sequence_tokens) > pool.max_sequence_tokens:
        raise InvalidRequestError(f"--max-tokens is above the {pool.max_sequence_tokens:,} that this pool takes.")
    tokenizer = load_tokenizer(data.tokenizer, None) if data.tokenizer else load_tokenizer(pool.model, pool.revision)
    encoder = Encoder(tokenizer, data.plain, record.started, data.allow_special_tokens)
    corpus, intake = read_corpus(data, encoder, max_tokens, recipe.seed)
    highest = max(max(passage.tokens) for example in corpus.training + corpus.held_out for passage in example)
    if highest >= vocab_size:
        raise ModelError(f"The tokenizer gives the token {highest}, but the model's end at {vocab_size - 1}.")
    if recipe.warmup_steps >= (steps := corpus.steps_per_epoch(recipe) * recipe.epochs):
        raise InvalidRequestError(f"--warmup-steps must be below the run's {steps:,} steps.")
    if recipe.beta and not corpus.preferences:
        raise InvalidRequestError(f"--beta is for preference pairs, and {data.data} has none.")
    generation = _generation(data, pool)
    known = {*stop_tokens(generation), *([] if data.tokenizer else [tokenizer.eos_token_id])}
    recipe = with_head_if_needed(recipe, encoder, known, record)
    return Prepared(encoder, corpus, recipe, generation, preview(encoder, corpus, intake, recipe))


def _generation(data: DataSettings, pool: PoolRequest) -> dict[str, Any]:
    """With --tokenizer, the model may lie where only the server can read it."""
    if not data.tokenizer:
        return load_generation(pool.model, pool.revision)
    own = {}
    with suppress(PissaError):
        own = load_generation(pool.model, pool.revision)
    return own or load_generation(data.tokenizer, None)
