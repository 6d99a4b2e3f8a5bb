"""`pissa pools`."""

from pathlib import Path
from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect
from pissa_serve.clients.errors import InvalidRequestError

app = typer.Typer(
    help="List a server's trainer pools; with the administrator's key, start and stop them.", no_args_is_help=True
)


@app.command("list")
def list_pools(server: ServerOption = None, as_json: JsonOption = False) -> None:
    """List the pools, and the tenants that they have paused."""
    from pissa_serve.clients.cli.display import show_list, show_table

    with connect(server) as client:
        pools = client.list_pools()
    rows = [
        (p.id, p.status, p.layout, p.settings.dtype, p.queued_requests, p.name, p.error and p.error.message)
        for p in pools
    ]
    show_list(pools, ("POOL", "STATUS", "LAYOUT", "DTYPE", "QUEUED", "MODEL", "ERROR"), rows, as_json)
    pauses = [(pause.tenant, pool.id, pause.until, pause.reason) for pool in pools for pause in pool.paused]
    if pauses and not as_json:
        print()
        show_table([("PAUSED TENANT", "POOL", "UNTIL", "REASON"), *pauses])


@app.command()
def start(
    model: Annotated[str | None, typer.Argument(help="A Hub id, or a folder or s3:// prefix of the server's.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: the checkpoint's.")] = None,
    tp: Annotated[int | None, typer.Option(help="Tensor-parallel size.")] = None,
    pp: Annotated[int | None, typer.Option(help="Pipeline-parallel size.")] = None,
    ep: Annotated[int | None, typer.Option(help="Expert-parallel size.")] = None,
    etp: Annotated[int | None, typer.Option(help="Tensor-parallel size within an expert.")] = None,
    ranks: Annotated[int | None, typer.Option(help="More than the layout needs are data-parallel replicas.")] = None,
    config: Annotated[Path | None, typer.Option(help="A TOML file with any of a pool's settings.")] = None,
    server: ServerOption = None,
) -> None:
    """Start a pool and wait until it is ready."""
    from pissa_serve.clients.schemas.pools import PoolRequest
    from pissa_serve.clients.schemas.problems import validated
    from pissa_serve.clients.sdk.exchange import given
    from pissa_serve.clients.toml_file import read_settings

    flags = given(model=model, dtype=dtype and dtype.lower(), tp=tp, pp=pp, ep=ep, etp=etp, ranks=ranks)
    if "model" not in (fields := (read_settings(config) if config else {}) | flags):
        raise InvalidRequestError("Name a MODEL, or give `model` in the --config file.")
    with connect(server) as client:
        pool = client.start_pool(**validated(PoolRequest, fields).model_dump(exclude_unset=True))
    print(f"{pool.id} serves {pool.name}: {pool.layout}.")


@app.command()
def stop(pool_id: Annotated[str, typer.Argument(metavar="POOL")], server: ServerOption = None) -> None:
    """Free a pool's ranks. Its adapters are kept for when it starts again."""
    with connect(server) as client:
        print(f"Stopping the pool for {client.stop_pool(pool_id).name}.")


@app.command()
def resume(
    pool_id: Annotated[str, typer.Argument(metavar="POOL")],
    tenant: Annotated[str, typer.Argument(metavar="TENANT")],
    server: ServerOption = None,
) -> None:
    """End the pause of a tenant whose requests kept restarting the pool."""
    with connect(server) as client:
        print(f"The pool for {client.resume_tenant(pool_id, tenant).name} runs the requests of {tenant} again.")
