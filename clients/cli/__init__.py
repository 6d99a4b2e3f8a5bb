"""The `pissa` command."""

import io
import signal
import sys
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from pissa_serve.clients.cli import adapters, chat, checkpoints, init, jobs, keys, pools, shares, tenants
from pissa_serve.clients.errors import PissaError

COMMANDS_GROUP = "pissa_serve.commands"
"""Entry points of server-side commands. Their modules must import quickly, and in the light install."""


def _show_version(asked: bool) -> None:
    if asked:
        print(version("pissa-serve"))
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """PiSSA initialization and adapter training on Ray and Megatron."""


def build_app() -> typer.Typer:
    app = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.command(cls=init.ListOptionsCommand)(init.init)
    app.command()(chat.chat)
    app.command()(tenants.usage)
    for entry in entry_points(group=COMMANDS_GROUP):
        app.command(entry.name)(entry.load())
    app.add_typer(jobs.app, name="jobs")
    app.add_typer(pools.app, name="pools")
    app.add_typer(adapters.app, name="adapters")
    app.add_typer(checkpoints.app, name="checkpoints")
    app.add_typer(shares.app, name="shares")
    app.add_typer(tenants.app, name="tenants")
    app.add_typer(keys.app, name="keys")
    return app


def _interrupt(*_: object) -> None:
    """The first signal unwinds the command, cleaning up. A second ends it at once, and Ray dies with it."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    raise KeyboardInterrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name may hold letters that the locale lacks
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _interrupt)
    try:
        build_app()()
    except PissaError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
