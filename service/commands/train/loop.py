"""Trains a run's adapter from wherever it stands.

The server records every request before it answers, so the adapter itself is the run's state.
"""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich import progress as bars
from rich.console import Console

from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.training import Datum, Loss
from pissa_serve.clients.sdk.adapter import Adapter
from pissa_serve.clients.sdk.client import Client
from pissa_serve.clients.sdk.flows import Blocking
from pissa_serve.service.commands.train.corpus import Corpus, as_data, trained_tokens
from pissa_serve.service.commands.train.losses import LossLog, curve
from pissa_serve.service.commands.train.run_folder import RunFolder
from pissa_serve.service.commands.train.settings import Outputs, Recipe
from pissa_serve.service.commands.train.writer import Writer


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
    labels = {"output": folder.path.absolute().name.encode(errors="replace").decode()}
    made = client.create_adapter(model, name=folder.adapter_name, metadata=labels, **recipe.adapter_settings)
    return _caught_up(made, folder)


def _caught_up(adapter: Adapter[Blocking], folder: RunFolder) -> Adapter[Blocking]:
    """Requests run in order, so after this one all that an earlier command sent has ended."""
    adapter.forward([Datum(tokens=[0], targets=[0])]).result()
    folder.update(adapter=adapter.id)
    return adapter


def fit(
    adapter: Adapter[Blocking], corpus: Corpus, recipe: Recipe, outputs: Outputs, folder: RunFolder, writer: Writer
) -> None:
    per_epoch = corpus.steps_per_epoch(recipe)
    steps = per_epoch * recipe.epochs
    loss = Loss(name="dpo", beta=recipe.beta) if corpus.preferences else Loss()

    def adam(done: int, summed: int = 1) -> dict[str, Any]:
        """The gradient is that of a sum of so many losses, and the limit is for that of their mean."""
        limit = recipe.grad_clip_norm * summed
        return {"learning_rate": recipe.rate(done, steps), "weight_decay": recipe.weight_decay, "grad_clip_norm": limit}

    def do_what_is_due(done: int) -> None:
        due = done == steps or done % (outputs.eval_every or per_epoch) == 0
        if due and corpus.held_out and done not in folder.record.evaluations:
            held_out = _held_out_loss(adapter, corpus, loss, recipe.batch_size)
            folder.update(evaluations=folder.record.evaluations | {done: held_out})
            print(f"Step {done}/{steps}  held-out loss {held_out:.4f}", file=sys.stderr)
        log.write(done, folder.record.evaluations.get(done))
        if done and outputs.save_every and done % outputs.save_every == 0:
            writer.write_checkpoint(adapter, done, outputs.save_limit)

    if (done := adapter.info().step) < steps:
        # Release 0.1 sent a batch and its step apart, and may have ended between them. Otherwise this does nothing.
        done = adapter.optim_step(**adam(done)).result().step
    log = LossLog(folder.path, lambda step: recipe.rate(step - 1, steps))
    if done:
        print(f"Resuming after step {done} of {steps}.", file=sys.stderr)
    log.resume(done, adapter.history() if done else (), folder.record.evaluations)
    with _progress(done, steps) as show:
        do_what_is_due(done)
        for batch in corpus.batches(recipe, done):
            # DPO's weights are inside its sigmoid, so they cannot turn its sum into a mean.
            weight, summed = (1.0, len(batch)) if corpus.preferences else (1 / trained_tokens(batch), 1)
            data = as_data(batch, weight)
            future = adapter.train_step(data, loss, strict=True, return_logprobs=False, **adam(done, summed))
            try:
                result = future.result()
            except InvalidRequestError as error:
                raise InvalidRequestError(f"Step {done + 1} failed: {error}") from None
            if (step := result.step) != done + 1:
                raise ConflictError(f"Something else is training {adapter.id}: it is at step {step}, not {done + 1}.")
            log.losses[step] = result.loss / summed
            show(step, f"loss {log.losses[step]:.4f}  rate {recipe.rate(done, steps):.2e}")
            do_what_is_due(done := step)
    print(curve(log.losses), end="", file=sys.stderr)


def _held_out_loss(adapter: Adapter[Blocking], corpus: Corpus, loss: Loss, batch_size: int) -> float:
    examples = corpus.held_out
    batches = (as_data(examples[start : start + batch_size], 1.0) for start in range(0, len(examples), batch_size))
    total = math.fsum(adapter.forward(batch, loss, return_logprobs=False).result().loss for batch in batches)
    return total / (len(examples) if corpus.preferences else trained_tokens(examples))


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
