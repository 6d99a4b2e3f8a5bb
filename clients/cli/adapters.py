"""`pissa adapters`: the SDK's calls, one to a command."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

from pissa_serve.clients.cli.init import SHARING_HELP, ListOptionsCommand
from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect

app = typer.Typer(help="Create, train, save and export adapters in a server's pools.", no_args_is_help=True)
AdapterArgument = Annotated[str, typer.Argument(metavar="ADAPTER", help="Its id or name.")]
BatchArgument = Annotated[Path, typer.Argument(help='A JSON file: {"data": [{"tokens": …, "targets": …}], "loss": …}.')]
JobOption = Annotated[str | None, typer.Option(help="An init job's id, for its step-zero checkpoint.")]
CheckpointOption = Annotated[
    str | None, typer.Option(help="A checkpoint's id, ADAPTER@NAME or location on the server.")
]
PeftOption = Annotated[
    str | None, typer.Option(help="A PEFT LoRA's location on the server. With --job, one trained on its residual.")
]
OptimizerOption = Annotated[bool | None, typer.Option(help="Include Adam's state. Default: where there is any.")]
NoLogprobsOption = Annotated[bool, typer.Option("--no-logprobs", help="Leave the log-probabilities out.")]
StrictOption = Annotated[
    bool, typer.Option("--strict", help="If a pass since the last step has failed, drop the gradient and fail.")
]
Beta1Option = Annotated[float | None, typer.Option(help="Default: 0.9.")]
Beta2Option = Annotated[float | None, typer.Option(help="Default: 0.95.")]
EpsOption = Annotated[float | None, typer.Option(help="Default: 1e-8.")]
DecayOption = Annotated[float | None, typer.Option(help="Default: 0.")]
ClipOption = Annotated[float | None, typer.Option(help="Default: no clipping.")]


@app.command(cls=ListOptionsCommand)
def create(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="The pool's model.")],
    rank: Annotated[int | None, typer.Option("--rank", "-r")] = None,
    init: Annotated[str | None, typer.Option(help="lora (the default), pissa or orthonormal.")] = None,
    alpha: Annotated[float | None, typer.Option(help="Default: the rank.")] = None,
    rslora: Annotated[bool | None, typer.Option(help="Scale by alpha/√rank.")] = None,
    targets: Annotated[list[str] | None, typer.Option(help="Projections, such as q_proj v_proj. Default: all.")] = None,
    exclude_targets: Annotated[
        list[str] | None, typer.Option(help="Projections or modules to leave out, such as k_proj or experts.")
    ] = None,
    layers: Annotated[list[str] | None, typer.Option(help="Layers from 0, such as 0-3,7. Default: all.")] = None,
    train_head: Annotated[bool | None, typer.Option(help="Also target the output head.")] = None,
    expert_rank: Annotated[int | None, typer.Option(help="The rank for routed experts. Default: the rank.")] = None,
    seed: Annotated[int | None, typer.Option(help="Decides LoRA's random start. Default: 0.")] = None,
    dtype: Annotated[str | None, typer.Option(help="For its products: float32 (the default) or bfloat16.")] = None,
    name: Annotated[str | None, typer.Option(help="Unique among your adapters.")] = None,
    job: JobOption = None,
    checkpoint: CheckpointOption = None,
    peft: PeftOption = None,
    optimizer: OptimizerOption = None,
    expert_sharing: Annotated[str | None, typer.Option(help=SHARING_HELP)] = None,
    server: ServerOption = None,
) -> None:
    """Make an adapter and print its id."""
    from pissa_serve.clients.cli.recipe import as_fields

    flags = context.params | {"targets": targets, "exclude_targets": exclude_targets, "layers": layers, "server": None}
    with connect(server) as client:
        print(client.create_adapter(**as_fields({name: v for name, v in flags.items() if v is not None})).id)


@app.command()
def upload(
    model: Annotated[str, typer.Argument(help="The pool's model.")],
    folder: Annotated[Path, typer.Argument(help="A PEFT LoRA, on this machine.")],
    name: Annotated[str | None, typer.Option(help="Unique among your adapters.")] = None,
    job: Annotated[str | None, typer.Option(help="The init job on whose residual it was trained.")] = None,
    dtype: Annotated[str | None, typer.Option(help="For its products: float32 (the default) or bfloat16.")] = None,
    server: ServerOption = None,
) -> None:
    """Make an adapter from one of your own, and print its id. Run it again to go on after an interruption."""
    with connect(server) as client:
        print(client.upload_adapter(model, folder, job=job, name=name, dtype=dtype and dtype.lower()).id)


@app.command()
def prune(server: ServerOption = None) -> None:
    """Delete the runs of your Tinker sessions that are closed, or silent for an hour. Their checkpoints stay."""
    with connect(server) as client:
        print(f"Deleting {len(client.prune_adapters())} adapters.")


@app.command("list")
def list_adapters(server: ServerOption = None, as_json: JsonOption = False) -> None:
    """List adapters, newest first."""
    from pissa_serve.clients.cli.display import show_list

    with connect(server) as client:
        found = client.list_adapters()
    rows = [(a.id, a.status, a.init, a.settings and a.settings.rank, a.step, a.tier, a.model, a.name) for a in found]
    show_list(found, ("ADAPTER", "STATUS", "INIT", "RANK", "STEP", "TIER", "MODEL", "NAME"), rows, as_json)


@app.command()
def forward(
    adapter: AdapterArgument,
    batch: BatchArgument,
    reference: Annotated[bool, typer.Option("--reference", help="Turn the adapter off.")] = False,
    no_logprobs: NoLogprobsOption = False,
    server: ServerOption = None,
) -> None:
    """Print a batch's loss and log-probabilities, as JSON."""
    fields = _read_batch(batch, no_logprobs)
    with connect(server) as client:
        print(client.adapter(adapter).forward(**fields, reference=reference).result().model_dump_json())


@app.command()
def forward_backward(
    adapter: AdapterArgument, batch: BatchArgument, no_logprobs: NoLogprobsOption = False, server: ServerOption = None
) -> None:
    """As forward, and add the gradient to the pending one."""
    fields = _read_batch(batch, no_logprobs)
    with connect(server) as client:
        print(client.adapter(adapter).forward_backward(**fields).result().model_dump_json())


@app.command()
def optim_step(
    context: typer.Context,
    adapter: AdapterArgument,
    learning_rate: Annotated[float, typer.Option()],
    beta1: Beta1Option = None,
    beta2: Beta2Option = None,
    eps: EpsOption = None,
    weight_decay: DecayOption = None,
    grad_clip_norm: ClipOption = None,
    strict: StrictOption = False,
    server: ServerOption = None,
) -> None:
    """Apply the pending gradient with AdamW, and print its norm and the step count, as JSON."""
    with connect(server) as client:
        print(client.adapter(adapter).optim_step(**_adam_settings(context), strict=strict).result().model_dump_json())


@app.command()
def train_step(
    context: typer.Context,
    adapter: AdapterArgument,
    batch: BatchArgument,
    learning_rate: Annotated[float, typer.Option()],
    beta1: Beta1Option = None,
    beta2: Beta2Option = None,
    eps: EpsOption = None,
    weight_decay: DecayOption = None,
    grad_clip_norm: ClipOption = None,
    strict: StrictOption = False,
    no_logprobs: NoLogprobsOption = False,
    server: ServerOption = None,
) -> None:
    """Run forward-backward and optim-step as one request, all or nothing."""
    fields = _read_batch(batch, no_logprobs) | _adam_settings(context)
    with connect(server) as client:
        print(client.adapter(adapter).train_step(**fields, strict=strict).result().model_dump_json())


@app.command()
def save(
    adapter: AdapterArgument,
    name: Annotated[str | None, typer.Option(help="Unique among the adapter's checkpoints.")] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the checkpoint of that name.")] = False,
    optimizer: OptimizerOption = None,
    server: ServerOption = None,
) -> None:
    """Write a checkpoint to the server's store and print its id."""
    with connect(server) as client:
        print(client.adapter(adapter).save(name, overwrite=overwrite, optimizer=optimizer).result().id)


@app.command()
def load(
    adapter: AdapterArgument,
    job: JobOption = None,
    checkpoint: CheckpointOption = None,
    peft: PeftOption = None,
    optimizer: OptimizerOption = None,
    server: ServerOption = None,
) -> None:
    """Replace an adapter's state with stored weights of the same shape."""
    with connect(server) as client:
        loaded = client.adapter(adapter).load(checkpoint, job=job, peft=peft, optimizer=optimizer).result()
    print(f"{loaded.id} is at step {loaded.step}.")


@app.command()
def export(
    adapter: AdapterArgument,
    folder: Annotated[Path, typer.Argument(help="Where to put it, on this machine.")],
    merged: Annotated[bool, typer.Option("--merged", help="A whole model in place of a LoRA.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Default: float32 for a LoRA, the base's for a model.")] = None,
    expert_format: Annotated[str | None, typer.Option(help="per-expert or fused.")] = None,
    engine: Annotated[str, typer.Option(help="Write for peft, vllm, sglang, llama.cpp or tinker-cookbook.")] = "peft",
    server: ServerOption = None,
) -> None:
    """Write a LoRA for the original model, or a merged model."""
    words = {"dtype": dtype, "expert_format": expert_format, "engine": engine}
    choices = cast(Any, {name: word and word.lower() for name, word in words.items()})
    with connect(server) as client:
        print(f"Exported to {client.adapter(adapter).export(folder, merged=merged, **choices)}")


@app.command()
def delete(adapter: AdapterArgument, server: ServerOption = None) -> None:
    """Delete an adapter. Its checkpoints stay."""
    with connect(server) as client:
        print(f"Deleted {client.adapter(adapter).delete().id}.")


def _adam_settings(context: typer.Context) -> dict[str, Any]:
    return {name: value for name, value in context.params.items() if isinstance(value, float)}


def _read_batch(path: Path, no_logprobs: bool) -> dict[str, Any]:
    from pissa_serve.clients.json_file import read_json
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.clients.schemas.training import PassRequest

    request = validated(PassRequest, read_json(path))
    return {"data": request.data, "loss": request.loss, "return_logprobs": request.return_logprobs and not no_logprobs}
