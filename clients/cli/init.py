"""`pissa init`."""

import re
import sys
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from pissa_serve.clients.cli.sides import JsonOption, connect, require_server_extra
from pissa_serve.clients.errors import InvalidRequestError

if TYPE_CHECKING:
    from pissa_serve.clients.schemas.init import InitRequest

OFFLINE_GROUP = "pissa_serve.offline"
SHARING_HELP = "none (the default), or outer: a layer's experts share the factor on the hidden side."
_NAMES = r"[\w,][\w.,*]*"
_LIST_ITEMS = {"--targets": _NAMES, "--exclude-targets": _NAMES, "--layers": r"[0-9,][0-9,-]*"}


class ListOptionsCommand(TyperCommand):
    """Reads `--targets a b` as `--targets a --targets b`. A word with a slash ends the list, being a model."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        spread: list[str] = []
        option = ""
        for word in args:
            if option and spread[-1] == option:
                pass
            elif option and re.fullmatch(_LIST_ITEMS[option], word):
                spread.append(option)
            else:
                name = word.partition("=")[0]
                option = name if name in _LIST_ITEMS else ""
            spread.append(word)
        return super().parse_args(ctx, spread)


def _adapter(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Adapter", show_default=False)


def _layout(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Layout")


def init(
    context: typer.Context,
    model: Annotated[str | None, typer.Argument(help="A Hub id, a folder or an s3:// prefix.")] = None,
    output: Annotated[str | None, typer.Option("--output", "-o", help="A folder or an s3:// prefix.")] = None,
    revision: Annotated[str | None, typer.Option(help="A Hub branch, tag or commit.")] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The residual's: float32, bfloat16 or float16. Default: the checkpoint's.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(help="nf4: write the residual in 4 bits, for bitsandbytes (QPiSSA).")
    ] = None,
    quantize_iterations: Annotated[
        int | None, typer.Option(help="How often QPiSSA decomposes each matrix. Default: 5.")
    ] = None,
    verify: Annotated[
        bool | None, typer.Option(help="Compare residual + adapter with the source before publishing. Default: on.")
    ] = None,
    rank: Annotated[int | None, _adapter("The adapter's rank.", "--rank", "-r")] = None,
    alpha: Annotated[float | None, _adapter("Default: the rank.")] = None,
    rslora: Annotated[bool | None, _adapter("Scale by alpha/√rank.")] = None,
    targets: Annotated[list[str] | None, _adapter("Projections, such as q_proj v_proj. Default: all.")] = None,
    exclude_targets: Annotated[
        list[str] | None, _adapter("Projections or modules to leave out, such as k_proj or experts.")
    ] = None,
    layers: Annotated[list[str] | None, _adapter("Layers from 0, such as 0-3,7. Default: all.")] = None,
    expert_rank: Annotated[int | None, _adapter("The rank for routed experts. Default: the rank.")] = None,
    expert_sharing: Annotated[str | None, _adapter(SHARING_HELP)] = None,
    init: Annotated[str | None, _adapter("pissa (the default), or orthonormal, which needs no residual.")] = None,
    adapter_dtype: Annotated[str | None, _adapter("Default: float32.")] = None,
    expert_format: Annotated[str | None, _adapter("per-expert (the default, if PEFT loads it) or fused.")] = None,
    seed: Annotated[int | None, _adapter("The solver's seed. Default: 0.")] = None,
    tp: Annotated[int | None, _layout("Tensor-parallel size.")] = None,
    pp: Annotated[int | None, _layout("Pipeline-parallel size.")] = None,
    ep: Annotated[int | None, _layout("Expert-parallel size.")] = None,
    etp: Annotated[int | None, _layout("Tensor-parallel size within an expert. Default: tp.")] = None,
    ranks: Annotated[int | None, _layout("Number of ranks. Default: chosen from the model and the machine.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML recipe, which MODEL and flags override.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the matrices, memory and bytes to write.")] = False,
    server: Annotated[str | None, typer.Option(metavar="URL", help="Run on this server, with its paths.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Split a model into a residual, a PiSSA adapter and a step-zero checkpoint."""
    from pissa_serve.clients.cli.recipe import build_request
    from pissa_serve.clients.schemas.init import InitRequest

    flags = {name: context.params[name] for name in InitRequest.model_fields}
    request = build_request(config, flags | {"targets": targets, "exclude_targets": exclude_targets, "layers": layers})
    if server is None:
        _run_offline(request, dry_run, as_json)
    else:
        _run_on(server, request, dry_run, as_json)


def _run_offline(request: "InitRequest", dry_run: bool, as_json: bool) -> None:
    from pissa_serve.clients.cli.display import progress_bar, show_estimate, show_summary

    require_server_extra("Without --server, pissa init")
    offline = entry_points(group=OFFLINE_GROUP)
    if dry_run:
        show_estimate(offline["estimate"].load()(request), as_json)
        return
    if request.output is None:
        raise InvalidRequestError("Say where to write, with --output DIR or --output s3://BUCKET/PREFIX.")
    try:
        with progress_bar() as advance:
            manifest, fresh = offline["produce"].load()(request, advance)
    except KeyboardInterrupt:
        print("Cancelled.", file=sys.stderr)
        raise
    show_summary(manifest, request.output, as_json, fresh=fresh)


def _run_on(server: str, request: "InitRequest", dry_run: bool, as_json: bool) -> None:
    from pissa_serve.clients.cli.display import show_estimate, show_left_out
    from pissa_serve.clients.cli.jobs import follow

    with connect(server) as client:
        settings = request.model_dump(exclude_unset=True)
        if dry_run:
            show_estimate(client.estimate_init(**settings), as_json)
            return
        if request.targets is None:
            show_left_out(client.estimate_init(**settings).left_out, request.rank)
        job = client.submit_init(**settings)
        try:
            print(f"Submitted job {job.id}.", file=sys.stderr)
            follow(job, as_json)
        except KeyboardInterrupt:
            job.cancel()
            print(f"Cancelled job {job.id}.", file=sys.stderr)
            raise
