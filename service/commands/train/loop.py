"""Trains a run's adapter from wherever it stands.

No checkpoint is saved. The server records every request before it answers, so the adapter itself is the run's state.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich import progress as bars
from rich.console import Console

from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import Datum
from pissa_serve.clients.sdk.adapter import Adapter
from pissa_serve.clients.sdk.client import Client
from pissa_serve.clients.sdk.flows import Blocking
from pissa_serve.service.commands.train.corpus import Corpus, answer_tokens, as_data
from pissa_serve.service.commands.train.run_folder import RunFolder
from pissa_serve.service.commands.train.settings import Recipe


def open_adapter(client: Client, model: str, recipe: Recipe, folder: RunFolder) -> Adapter[Blocking]:
    if found := client.list_adapters(name=folder.adapter_name):
        adapter = client.adapter(found[0].id)
        with suppress(NotFoundError):  # its creation was cancelled, and the pool had not yet come to that
            return _caught_up(adapter, folder)
    if folder.record.adapter:
        raise ConflictError(
            f"The run in {folder.path} trained {folder.record.adapter}, which this server does not have for this key. "
            "Continue where the run began, or choose another --output."
        )
    shape = recipe.model_dump(include={*LoraSettings.model_fields, "exclude_targets", "init", "seed"})
    return _caught_up(client.create_adapter(model, name=folder.adapter_name, **shape), folder)


def _caught_up(adapter: Adapter[Blocking], folder: RunFolder) -> Adapter[Blocking]:
    """Requests run in order, so after this one all that an earlier command sent has ended."""
    adapter.forward([Datum(tokens=[0], targets=[0])]).result()
    folder.update(adapter=adapter.id)
    return adapter


def fit(adapter: Adapter[Blocking], corpus: Corpus, recipe: Recipe, folder: RunFolder, eval_every: int | None) -> None:
    per_epoch = corpus.steps_per_epoch(recipe)
    steps = per_epoch * recipe.epochs

    def adam(done: int) -> dict[str, Any]:
        return {
            "learning_rate": recipe.rate(done, steps),
            **recipe.model_dump(include={"weight_decay", "grad_clip_norm"}),
        }

    def evaluate_if_due(done: int) -> None:
        due = done == steps or done % (eval_every or per_epoch) == 0
        if due and corpus.held_out and done not in folder.record.evaluations:
            loss = _held_out_loss(adapter, corpus, recipe.batch_size)
            folder.update(evaluations=folder.record.evaluations | {done: loss})
            print(f"Step {done}/{steps}  held-out loss {loss:.4f}", file=sys.stderr)

    if (done := adapter.info().step) < steps:
        # Release 0.1 sent a batch and its step apart, and may have ended between them. Otherwise this does nothing.
        done = adapter.optim_step(**adam(done)).result().step
    if done:
        print(f"Resuming after step {done} of {steps}.", file=sys.stderr)
    with _progress(done, steps) as show:
        evaluate_if_due(done)
        for batch in corpus.batches(recipe, done):
            data = as_data(batch, 1 / answer_tokens(batch))
            future = adapter.train_step(data, strict=True, return_logprobs=False, **adam(done))
            try:
                result = future.result()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Step {done + 1} failed: {error}") from None
            if (step := result.step) != done + 1:
                raise ConflictError(f"Something else is training {adapter.id}: it is at step {step}, not {done + 1}.")
            show(step, f"loss {result.loss:.4f}  rate {recipe.rate(done, steps):.2e}")
            evaluate_if_due(done := step)


def _held_out_loss(adapter: Adapter[Blocking], corpus: Corpus, batch_size: int) -> float:
    batches = (corpus.held_out[start : start + batch_size] for start in range(0, len(corpus.held_out), batch_size))
    total = math.fsum(adapter.forward(as_data(batch, 1.0), return_logprobs=False).result().loss for batch in batches)
    return total / answer_tokens(corpus.held_out)


@contextmanager
def _progress(done: int, steps: int) -> Iterator[Callable[[int, str], None]]:
    """A bar on a terminal, and elsewhere a line for each step."""
    console = Console(stderr=True)
    columns = ("Step", bars.MofNCompleteColumn(), bars.BarColumn(), "{task.description}", bars.TimeRemainingColumn())
    with bars.Progress(*columns, console=console, disable=not console.is_terminal, speed_estimate_period=3600) as bar:
        task = bar.add_task("", total=steps, completed=done)

        def show(step: int, text: str) -> None:
            bar.update(task, completed=step, description=text)
            if not console.is_terminal:
                print(f"Step {step}/{steps}  {text}", file=sys.stderr)

        yield show
