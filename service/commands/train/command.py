"""`pissa train`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from pissa_serve.clients.cli.init import SHARING_HELP
from pissa_serve.clients.cli.sides import JsonOption
from pissa_serve.clients.errors import InvalidRequestError, UnavailableError


def _in_panel(panel: str) -> Any:
    return lambda text, *names: typer.Option(*names, help=text, rich_help_panel=panel, show_default=False)


_data, _adapter, _steps, _pool = map(_in_panel, ("Data", "Adapter", "Training", "Without --server"))


def train(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="A Hub id, a folder or an s3:// prefix; on a server, a pool's name.")],
    data: Annotated[Path, typer.Argument(help="A JSONL file of chats, or of prompts and answers.")],
    output: Annotated[str, typer.Option("--output", "-o", help="A folder for the PEFT adapter.")],
    messages_column: Annotated[str | None, _data("Default: messages or conversations.")] = None,
    prompt_column: Annotated[list[str] | None, _data("Default: prompt or question. Several are joined.")] = None,
    answer_column: Annotated[str | None, _data("Default: answer, completion or response.")] = None,
    eval_data: Annotated[Path | None, _data("A file to measure held-out loss on.")] = None,
    eval_share: Annotated[float | None, _data("Or hold out this share of DATA, such as 0.05.")] = None,
    tokenizer: Annotated[str | None, _data("A Hub id or a folder. Default: the model's.")] = None,
    plain: Annotated[bool, _data("Do not use the model's chat template.", "--plain")] = False,
    max_tokens: Annotated[int | None, _data("The longest example. Default: the pool's limit.")] = None,
    skip_long: Annotated[bool, _data("Leave out longer examples, in place of stopping.", "--skip-long")] = False,
    init: Annotated[str | None, _adapter("pissa (the default), lora or orthonormal.")] = None,
    rank: Annotated[int | None, _adapter("Default: 16.", "--rank", "-r")] = None,
    alpha: Annotated[float | None, _adapter("Default: the rank.")] = None,
    rslora: Annotated[bool, _adapter("Scale by alpha/√rank.", "--rslora")] = False,
    targets: Annotated[list[str] | None, _adapter("Projections, such as q_proj,v_proj. Default: all.")] = None,
    exclude_targets: Annotated[
        list[str] | None, _adapter("Projections or modules to leave out, such as k_proj or experts.")
    ] = None,
    layers: Annotated[list[str] | None, _adapter("Layers from 0, such as 0-3,7. Default: all.")] = None,
    expert_rank: Annotated[int | None, _adapter("The rank for routed experts. Default: the rank.")] = None,
    expert_sharing: Annotated[str | None, _adapter(SHARING_HELP)] = None,
    epochs: Annotated[int | None, _steps("Default: 1.")] = None,
    batch_size: Annotated[int | None, _steps("Examples in a step. Default: 8.")] = None,
    learning_rate: Annotated[float | None, _steps("The peak. Default: 1e-4.", "--learning-rate", "--lr")] = None,
    schedule: Annotated[str | None, _steps("linear (the default), cosine or constant.")] = None,
    warmup_steps: Annotated[int | None, _steps("Default: 0.")] = None,
    weight_decay: Annotated[float | None, _steps("Default: 0.")] = None,
    grad_clip_norm: Annotated[float | None, _steps("Default: 1. With 0, gradients are not clipped.")] = None,
    seed: Annotated[int | None, _steps("For the order, the held-out share and LoRA's start. Default: 0.")] = None,
    eval_every: Annotated[int | None, _steps("Steps between evaluations. Default: an epoch.")] = None,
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
    """Fine-tune an adapter on a JSONL file. The same command continues a run that was stopped."""
    if missing := [name for name in ("transformers", "jinja2") if find_spec(name) is None]:
        raise UnavailableError(
            f"pissa train needs a tokenizer ({missing[0]} is missing): pip install 'pissa-serve[server]', "
            "or to train on a server only: pip install transformers jinja2"
        )
    from pissa_serve.clients.cli.recipe import as_fields
    from pissa_serve.clients.schemas.pools import PoolRequest
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.service.commands.train.run import run_training
    from pissa_serve.service.commands.train.settings import DataSettings, Recipe

    given = {name: value for name, value in context.params.items() if value not in (None, ()) and name != "model"}
    flags = as_fields(given)
    for_data, for_recipe, for_pool = (
        {name: value for name, value in flags.items() if name in schema.model_fields}
        for schema in (DataSettings, Recipe, PoolRequest)
    )
    if (server := server or os.environ.get("PISSA_SERVER", "").strip()) and for_pool:
        raise InvalidRequestError(f"--{min(for_pool).replace('_', '-')} is decided by the pool on {server}.")
    if eval_every is not None and (eval_every < 1 or (eval_data is None and eval_share is None)):
        raise InvalidRequestError("--eval-every must be at least 1, and needs --eval-data or --eval-share.")
    if not output or "://" in output:
        raise InvalidRequestError("--output must be a folder on this machine.")
    settings, recipe = validated(DataSettings, for_data), validated(Recipe, for_recipe)
    folder = Path(os.path.expanduser(output))  # noqa: PTH111 (Path would raise for an unknown user)
    try:
        record, fresh = run_training(
            model, folder, settings, recipe, server=server, pool_options=for_pool, eval_every=eval_every
        )
    except KeyboardInterrupt:
        print("Stopped. The same command continues.", file=sys.stderr)
        raise
    if as_json:
        print(record.model_dump_json(indent=2))
        return
    print(f"Wrote a PEFT adapter to {folder}" if fresh else f"{folder} already holds this run's adapter.")
    if losses := list(record.evaluations.values()):
        print(f"Held-out loss per answer token: {losses[0]:.4f} before, {losses[-1]:.4f} after")
