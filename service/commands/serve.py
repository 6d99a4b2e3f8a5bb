"""`pissa serve`. It joins the command line through an entry point, so it imports nothing heavy until it runs."""

import gc
from pathlib import Path
from typing import Annotated, Any

import typer

from pissa_serve.clients.cli.sides import require_server_extra
from pissa_serve.clients.errors import InvalidRequestError


def _pool(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Trainer pools", show_default=False)


def serve(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="The address to listen on. Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, typer.Option(help="Default: 8000.")] = None,
    data_dir: Annotated[Path | None, typer.Option(help="For records and artifacts. Default: ./pissa-data.")] = None,
    config: Annotated[
        Path | None, typer.Option(help="A TOML file, which PISSA_* variables and flags override.")
    ] = None,
    model: Annotated[
        list[str] | None, _pool("Start a pool for this Hub id, folder or s3:// prefix. Repeatable.")
    ] = None,
    revision: Annotated[str | None, _pool("A Hub branch, tag or commit.")] = None,
    dtype: Annotated[str | None, _pool("float32, bfloat16 or float16. Default: the checkpoint's.")] = None,
    tp: Annotated[int | None, _pool("Tensor-parallel size.")] = None,
    pp: Annotated[int | None, _pool("Pipeline-parallel size.")] = None,
    ep: Annotated[int | None, _pool("Expert-parallel size.")] = None,
    etp: Annotated[int | None, _pool("Tensor-parallel size within an expert. Default: tp.")] = None,
    ranks: Annotated[int | None, _pool("More than the layout needs are data-parallel replicas.")] = None,
    max_sequence_tokens: Annotated[int | None, _pool("Default: the model's context, up to 32,768.")] = None,
    micro_batch_tokens: Annotated[int | None, _pool("Default: 2048, or on GPUs from their free memory.")] = None,
    device_bytes: Annotated[
        int | None, _pool("For adapters. Default: 4 GiB, or on GPUs from their free memory.")
    ] = None,
    cache_tokens: Annotated[
        int | None, _pool("For sampling. Default: 65,536, or on GPUs from their free memory.")
    ] = None,
    mixing: Annotated[bool | None, _pool("Pack adapters into one pass. Off: results repeat bit for bit.")] = None,
    recompute: Annotated[bool | None, _pool("Recompute activations, to save memory. Default: off.")] = None,
    kernels: Annotated[str | None, _pool("torch (the default) or transformer-engine.")] = None,
) -> None:
    """Run the REST service until Ctrl-C."""
    require_server_extra("pissa serve")
    gc.set_threshold(50_000)  # at the default, searching the imports for garbage delays the start by a second
    from pissa_serve.clients.schemas.pools import PoolRequest
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.service.base.settings import load_settings

    flags = context.params | {"model": None, "dtype": dtype and dtype.lower()}
    options = {name: value for name, value in flags.items() if name in PoolRequest.model_fields and value is not None}
    if options and not model:
        raise InvalidRequestError(f"--{min(options).replace('_', '-')} is a pool's setting, and needs --model.")
    pools = [validated(PoolRequest, options | {"model": each}) for each in model or ()]
    settings = load_settings(config, host=host, port=port, data_dir=data_dir, pools=pools or None)
    from pissa_serve.service.hosting.server import run_server

    run_server(settings)
