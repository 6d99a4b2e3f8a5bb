"""One run of `pissa train`, from the files to the exported adapter."""

import os
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pissa_serve.clients.cli.sides import require_server_extra
from pissa_serve.clients.errors import InvalidRequestError, ModelError, NotFoundError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.sdk.client import Client
from pissa_serve.service.commands.train.corpus import Corpus, answer_tokens, digest, read_corpus
from pissa_serve.service.commands.train.encoding import Encoder, load_tokenizer
from pissa_serve.service.commands.train.loop import fit, open_adapter
from pissa_serve.service.commands.train.private_server import private_server
from pissa_serve.service.commands.train.run_folder import DIGESTS, Record, RunFolder, claim_folder
from pissa_serve.service.commands.train.settings import DataSettings, Recipe


def run_training(
    model: str,
    output: Path,
    data: DataSettings,
    recipe: Recipe,
    *,
    server: str | None,
    pool_options: dict[str, Any],
    eval_every: int | None,
) -> tuple[Record, bool]:
    """The run's record, and whether this call finished it. Faults in the files are found before a server starts."""
    with ExitStack() as stack:
        client = stack.enter_context(Client(server, cancel_on_interrupt=True)) if server else None
        pool, vocab_size = _find_pool(client, model) if client else _plan_pool(model, pool_options, data.max_tokens)
        folder = stack.enter_context(claim_folder(output))
        corpus = _prepare(data, recipe, pool, vocab_size, folder)
        if fresh := not folder.record.finished:
            if client is None:
                print("Starting the trainer...", file=sys.stderr)
                client = stack.enter_context(private_server(folder.server_data, pool))
            adapter = open_adapter(client, pool.name or model, recipe, folder)
            fit(adapter, corpus, recipe, folder, eval_every)
            adapter.export(output)
            folder.update(finished=True)
        if client:
            for used in client.list_adapters(name=folder.adapter_name):
                client.adapter(used.id).delete()
    shutil.rmtree(folder.server_data, ignore_errors=True)
    return folder.record, fresh


def _find_pool(client: Client, model: str) -> tuple[PoolRequest, int]:
    running = [pool for pool in client.list_pools() if pool.status != "stopped"]
    names = [(pool.name, pool) for pool in running] + [(pool.settings.model, pool) for pool in running]
    for wanted in (model.rstrip("/"), os.path.realpath(model)):
        for name, pool in names:
            if name.rstrip("/") == wanted:
                return pool.settings, pool.vocab_size
    served = f"Pools run for: {', '.join(pool.name for pool in running)}." if running else "No pool is running."
    raise NotFoundError(f"No pool of this server serves {model!r}. {served}")


def _plan_pool(model: str, options: dict[str, Any], max_tokens: int | None) -> tuple[PoolRequest, int]:
    require_server_extra("Without --server, pissa train")
    from pissa_serve.actors.launch.machine import check_local_fit
    from pissa_serve.service.base.memory.hardware import this_machine
    from pissa_serve.service.base.memory.refusal import check_memory
    from pissa_serve.service.base.pool_plan import plan_pool
    from pissa_serve.service.hosting.embedded_ray import external_address

    if external_address():
        raise InvalidRequestError(
            "RAY_ADDRESS is set. To train on that cluster, run pissa serve there and give --server. Otherwise unset it."
        )
    alone = {"mixing": False, "device_bytes": 2**50, "max_sequence_tokens": max_tokens}
    plan = plan_pool(validated(PoolRequest, options | alone | {"model": model}))
    check_local_fit(plan.facts.layout.ranks)
    check_memory(plan, this_machine())
    return plan.settings, plan.facts.vocab_size


def _prepare(data: DataSettings, recipe: Recipe, pool: PoolRequest, vocab_size: int, folder: RunFolder) -> Corpus:
    assert pool.max_sequence_tokens is not None
    if (max_tokens := data.max_tokens or pool.max_sequence_tokens) > pool.max_sequence_tokens:
        raise InvalidRequestError(f"--max-tokens is above the {pool.max_sequence_tokens:,} that this pool takes.")
    tokenizer = load_tokenizer(data.tokenizer, None) if data.tokenizer else load_tokenizer(pool.model, pool.revision)
    encoder = Encoder(tokenizer, data.plain, folder.record.started)
    corpus = read_corpus(data, encoder, max_tokens, recipe.seed)
    highest = max(max(passage.tokens) for example in corpus.training + corpus.held_out for passage in example)
    if highest >= vocab_size:
        raise ModelError(f"The tokenizer gives the token {highest}, but the model's end at {vocab_size - 1}.")
    if recipe.warmup_steps >= (steps := corpus.steps_per_epoch(recipe) * recipe.epochs):
        raise InvalidRequestError(f"--warmup-steps must be below the run's {steps:,} steps.")
    folder.agree(
        pool.model_dump(include={"model", "revision", "dtype"})
        | recipe.model_dump(mode="json")
        | dict(zip(DIGESTS, map(digest, (corpus.training, corpus.held_out)), strict=True))
    )
    form = "the model's chat template" if encoder.templated else "plain text"
    print(
        f"{len(corpus.training):,} examples in {form}, with {answer_tokens(corpus.training):,} answer tokens; "
        f"{len(corpus.held_out):,} held out; {steps:,} steps.",
        file=sys.stderr,
    )
    return corpus
