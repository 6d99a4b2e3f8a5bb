"""`pissa convert`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

from typing import Annotated, Any

import typer

from pissa_serve.clients.cli.sides import require_server_extra


def _start(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel="What it started from", show_default=False)


def convert(
    context: typer.Context,
    adapter: Annotated[str, typer.Argument(help="The trained PiSSA adapter: a folder or an s3:// prefix.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="DIR", help="A new folder or s3:// prefix.")],
    artifact: Annotated[str | None, _start("DIR", "The output of `pissa init`, on whose residual it trained.")] = None,
    model: Annotated[str | None, _start("ID|DIR", "The original model. Default: the artifact's.")] = None,
    revision: Annotated[str | None, _start("NAME", "The model's Hub branch, tag or commit.")] = None,
    initial: Annotated[str | None, _start("DIR", "For a start by PEFT: the adapter before training.")] = None,
    residual: Annotated[str | None, _start("ID|DIR", "For a start by PEFT: the model that it trained on.")] = None,
    merged: Annotated[bool, typer.Option("--merged", help="A whole model in place of a LoRA.")] = False,
    dtype: Annotated[str | None, typer.Option(help="Default: float32 for a LoRA, the original's for a model.")] = None,
    expert_format: Annotated[str | None, typer.Option(help="per-expert or fused.")] = None,
    engine: Annotated[str, typer.Option(help="Write for peft, vllm, sglang, llama.cpp or tinker-cookbook.")] = "peft",
    verify: Annotated[bool, typer.Option(help="Check by its numbers that the adapter grew from this start.")] = True,
) -> None:
    """Turn a PiSSA adapter that was trained elsewhere into a LoRA for the original model, or into a whole model."""
    require_server_extra("pissa convert")
    from pissa_serve.actors.adapters.conversion_request import ConvertRequest
    from pissa_serve.clients.schemas.problems import validated

    choices = {name: word.lower() for name in ("dtype", "expert_format", "engine") if (word := context.params[name])}
    request = validated(ConvertRequest, context.params | choices)
    from pissa_serve.actors.adapters import conversion

    done = conversion.convert(request)
    if done.quantized:
        print("It was trained on a 4-bit residual. The result is for the unrounded model, so it differs a little.")
    print(f"Wrote a {'merged model' if merged else f'LoRA for {done.model}'} to {done.location}")
