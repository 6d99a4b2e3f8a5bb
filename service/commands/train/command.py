"""`pissa train`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pissa_serve.clients.cli.init import SHARING_HELP
from pissa_serve.clients.cli.sides import JsonOption
from pissa_serve.clients.errors import InvalidRequestError, UnavailableError

if TYPE_CHECKING:
    from pissa_serve.service.commands.train.run import Order


def _in_panel(panel: str) -> Any:
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


_data, _columns, _adapter = map(_in_panel, ("Data", "Columns", "Adapter"))
_steps, _output, _pool = map(_in_panel, ("Training", "Output", "Without --server"))


def train(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or an s3:// prefix; on a server, a pool's name.")],
    data: Annotated[str, typer.Argument(help="A JSON, JSONL, CSV, TSV or Parquet file, or a data set's Hub id.")],
    output: Annotated[str | None, typer.Option("--output", "-o", help="A folder for the result.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show what would be trained, and stop.")] = False,
    messages_column: Annotated[str | None, _columns("Default: messages or conversations.")] = None,
    prompt_column: Annotated[
        list[str] | None, _columns("Default: prompt, question or instruction. Several are joined.")
    ] = None,
    answer_column: Annotated[str | None, _columns("Default: answer, completion, response or output.")] = None,
    reasoning_column: Annotated[str | None, _columns("The reasoning that comes before the answer.")] = None,
    chosen_column: Annotated[str | None, _columns("A pair's better answer. Default: chosen.")] = None,
    rejected_column: Annotated[str | None, _columns("A pair's worse answer. Default: rejected.")] = None,
    text_column: Annotated[str | None, _columns("Raw text, all of which is trained. Default: text.")] = None,
    ignore_column: Annotated[list[str] | None, _columns("A field of a row or a message to read as if absent.")] = None,
    subset: Annotated[str | None, _data("Of a data set that has several.")] = None,
    split: Annotated[str | None, _data("Of a data set. Default: train.")] = None,
    eval_data: Annotated[str | None, _data("A file or data set to measure held-out loss on.")] = None,
    eval_split: Annotated[str | None, _data("The data set's split to measure it on.")] = None,
    eval_share: Annotated[float | None, _data("Or hold out this share of DATA, such as 0.05.")] = None,
    tokenizer: Annotated[str | None, _data("A Hub id or a folder. Default: the model's.")] = None,
    plain: Annotated[bool, _data("Do not use the model's chat template.", "--plain")] = False,
    max_tokens: Annotated[int | None, _data("The longest example. Default: the pool's limit.")] = None,
    skip_long: Annotated[bool, _data("Leave out longer examples, in place of stopping.", "--skip-long")] = False,
    skip_invalid: Annotated[bool, _data("Leave out rows that cannot be trained.", "--skip-invalid")] = False,
    allow_special_tokens: Annotated[
        bool, _data("Let the text hold the tokenizer's special tokens.", "--allow-special-tokens")
    ] = False,
    init: Annotated[
        str | None,
        _adapter("pissa (the default), lora, orthonormal, an adapter's folder, or a job's or checkpoint's id."),
    ] = None,
    rank: Annotated[int | None, _adapter("Default: 16.", "--rank", "-r")] = None,
    alpha: Annotated[float | None, _adapter("Default: the rank.")] = None,
    rslora: Annotated[bool, _adapter("Scale by alpha/√rank.", "--rslora")] = False,
    targets: Annotated[list[str] | None, _adapter("Projections, such as q_proj,v_proj. Default: all.")] = None,
    exclude_targets: Annotated[
        list[str] | None, _adapter("Projections or modules to leave out, such as k_proj or experts.")
    ] = None,
    layers: Annotated[list[str] | None, _adapter("Layers from 0, such as 0-3,7. Default: all.")] = None,
    train_head: Annotated[
        bool | None, _adapter("Also target the output head. Default: if answers end with a new token.")
    ] = None,
    expert_rank: Annotated[int | None, _adapter("The rank for routed experts. Default: the rank.")] = None,
    expert_sharing: Annotated[str | None, _adapter(SHARING_HELP)] = None,
    epochs: Annotated[int | None, _steps("Default: 1.")] = None,
    batch_size: Annotated[int | None, _steps("Examples in a step. Default: 8.")] = None,
    learning_rate: Annotated[float | None, _steps("The peak. Default: 1e-4.", "--learning-rate", "--lr")] = None,
    schedule: Annotated[str | None, _steps("linear (the default), cosine or constant.")] = None,
    warmup_steps: Annotated[int | None, _steps("Default: 0.")] = None,
    weight_decay: Annotated[float | None, _steps("Default: 0.")] = None,
    grad_clip_norm: Annotated[float | None, _steps("Default: 1. With 0, gradients are not clipped.")] = None,
    beta: Annotated[float | None, _steps("DPO's, for preference pairs. Default: 0.1.")] = None,
    seed: Annotated[int | None, _steps("For the order, the held-out share and LoRA's start. Default: 0.")] = None,
    eval_every: Annotated[int | None, _steps("Steps between evaluations. Default: an epoch.")] = None,
    merged: Annotated[bool, _output("Write a whole model, with the adapter in adapter/.", "--merged")] = False,
    save_every: Annotated[int | None, _output("Write the adapter to checkpoint-STEP/ after so many steps.")] = None,
    save_limit: Annotated[int | None, _output("Keep only so many of the newest checkpoints.")] = None,
    keep: Annotated[bool, _output("Leave the adapter on the server.", "--keep")] = False,
    revision: Annotated[str | None, _pool("A Hub branch, tag or commit.")] = None,
    dtype: Annotated[str | None, _pool("float32, bfloat16 or float16. Default: the checkpoint's.")] = None,
    tp: Annotated[int | None, _pool("Tensor-parallel size.")] = None,
    pp: Annotated[int | None, _pool("Pipeline-parallel size.")] = None,
    ep: Annotated[int | None, _pool("Expert-parallel size.")] = None,
    etp: Annotated[int | None, _pool("Tensor-parallel size within an expert. Default: tp.")] = None,
    ranks: Annotated[int | None, _pool("More than the layout needs are data-parallel replicas.")] = None,
    micro_batch_tokens: Annotated[int | None, _pool("Default: 2048, or on GPUs from their free memory.")] = None,
    recompute: Annotated[bool | None, _pool("Recompute activations, to save memory. Default: off.")] = None,
    server: Annotated[
        str | None, typer.Option(metavar="URL", help="Train on this server. Default: PISSA_SERVER, or a private one.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Fine-tune an adapter on a file or a data set. The same command continues a run that was stopped."""
    if missing := [name for name in ("transformers", "jinja2") if find_spec(name) is None]:
        raise UnavailableError(
            f"pissa train needs a tokenizer ({missing[0]} is missing): pip install 'pissa-serve[server]', "
            "or to train on a server only: pip install transformers jinja2"
        )
    from pissa_serve.service.commands.train.preview import show_preview
    from pissa_serve.service.commands.train.run import preview_training, run_training

    order = _order(context.params, server or os.environ.get("PISSA_SERVER", "").strip())
    if (not output and not dry_run) or "://" in (output or ""):
        raise InvalidRequestError("--output must be a folder on this machine. Only --dry-run needs none.")
    if dry_run:
        show_preview(preview_training(order), as_json)
        return
    folder = Path(os.path.expanduser(output or ""))  # noqa: PTH111 (Path would raise for an unknown user)
    try:
        record, fresh = run_training(order, folder)
    except KeyboardInterrupt:
        print("Stopped. The same command continues.", file=sys.stderr)
        raise
    if as_json:
        print(record.model_dump_json(indent=2))
        return
    what = "merged model" if merged else "PEFT adapter"
    print(f"Wrote a {what} to {folder}" if fresh else f"{folder} already holds this run's {what}.")
    if record.kept:
        print(f"The adapter stays on the server as {record.adapter}")
    if losses := list(record.evaluations.values()):
        print(f"Held-out loss: {losses[0]:.4f} before, {losses[-1]:.4f} after")


def _order(parameters: dict[str, Any], server: str) -> "Order":
    from pissa_serve.clients.cli.recipe import as_fields
    from pissa_serve.clients.schemas.pools import PoolRequest
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.service.commands.train.run import Order
    from pissa_serve.service.commands.train.settings import DataSettings, Outputs, Recipe

    given = {name: value for name, value in parameters.items() if value not in (None, ()) and name != "model"}
    flags = as_fields(given) | {name: given[name] for name in ("init",) if name in given}  # a path keeps its case
    for_data, for_recipe, for_outputs, for_pool = (
        {name: value for name, value in flags.items() if name in schema.model_fields}
        for schema in (DataSettings, Recipe, Outputs, PoolRequest)
    )
    if server and for_pool:
        raise InvalidRequestError(f"--{min(for_pool).replace('_', '-')} is decided by the pool on {server}.")
    data, outputs = validated(DataSettings, for_data), validated(Outputs, for_outputs)
    if outputs.eval_every and not data.evaluates:
        raise InvalidRequestError("--eval-every needs --eval-data, --eval-split or --eval-share.")
    if outputs.keep and not server:
        raise InvalidRequestError("--keep needs --server: a private one ends with the command.")
    return Order(parameters["model"], data, validated(Recipe, for_recipe), outputs, server or None, for_pool)
