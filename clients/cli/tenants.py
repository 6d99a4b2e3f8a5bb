"""`pissa tenants` and `pissa usage`."""

from typing import Annotated

import typer

from pissa_serve.clients.cli.sides import JsonOption, ServerOption, connect

app = typer.Typer(help="Show and change tenants' quotas and scheduling weights.", no_args_is_help=True)
Limit = Annotated[int | None, typer.Option()]
Day = Annotated[str | None, typer.Option(help="A day in UTC, such as 2026-01-31. It is included.")]


@app.command("set")
def set_tenant(
    context: typer.Context,
    tenant: Annotated[str, typer.Argument(help="The tenant's name.")],
    max_adapters: Limit = None,
    max_stored_bytes: Limit = None,
    max_result_bytes: Limit = None,
    max_queued_tokens: Limit = None,
    max_queued_requests: Limit = None,
    max_unfinished_jobs: Limit = None,
    weight: Annotated[float | None, typer.Option(help="Its share of a busy pool, beside others' 1.")] = None,
    reset: Annotated[bool, typer.Option("--reset", help="Take all the rest from the server's settings.")] = False,
    server: ServerOption = None,
) -> None:
    """Change a tenant's limits while the server runs, with the administrator's key."""
    from pissa_serve.clients.cli.display import show_table
    from pissa_serve.clients.schemas.teams import TenantChange

    names = list(TenantChange.model_fields)
    limits = {name: context.params[name] for name in names if reset or context.params[name] is not None}
    with connect(server) as client:
        info = client.set_tenant(tenant, **limits)
    show_table((name, getattr(info, name), "" if name in info.changed else "(default)") for name in names)


@app.command("list")
def list_tenants(server: ServerOption = None, as_json: JsonOption = False) -> None:
    """List your limits, or with the administrator's key everybody's."""
    from pissa_serve.clients.cli.display import show_list
    from pissa_serve.clients.schemas.teams import TenantChange

    with connect(server) as client:
        found = client.list_tenants()
    names = ["tenant", *TenantChange.model_fields]
    header = [name.removeprefix("max_").upper() for name in names]
    show_list(found, header, ([getattr(info, name) for name in names] for info in found), as_json)


def usage(since: Day = None, until: Day = None, server: ServerOption = None, as_json: JsonOption = False) -> None:
    """Show your work in a period and what you hold now, or with the administrator's key everybody's."""
    from rich.filesize import decimal

    from pissa_serve.clients.cli.display import show_list

    with connect(server) as client:
        found = client.usage(since=since, until=until).tenants
    rows = []
    for used in found:
        tokens = (used.trained_tokens, used.forward_tokens, used.prompt_tokens, used.sampled_tokens)
        rows.append((used.tenant, *map("{:,}".format, tokens), used.jobs, used.adapters, decimal(used.stored_bytes)))
    show_list(found, ("TENANT", "TRAINED", "FORWARD", "PROMPT", "SAMPLED", "JOBS", "ADAPTERS", "STORED"), rows, as_json)
