"""`pissa chat`."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from pissa_serve.clients.cli.sides import ServerOption, connect
from pissa_serve.clients.errors import InvalidRequestError

if TYPE_CHECKING:
    from pissa_serve.clients.sdk.client import Client

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""A terminal would obey these."""


def chat(
    model: Annotated[str, typer.Argument(help="The pool's model.")],
    adapter: Annotated[str | None, typer.Option(metavar="NAME", help="An adapter's name or id.")] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="ID", help="A checkpoint's id, or ADAPTER@NAME.")] = None,
    system: Annotated[str | None, typer.Option(help="A system message to begin with.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Default: 1. With 0, the likeliest token.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="For each answer. Default: as many as fit.")] = None,
    seed: Annotated[int | None, typer.Option(help="Default: a fresh one.")] = None,
    server: ServerOption = None,
) -> None:
    """Talk to a pool's base, an adapter or a checkpoint. Each line of input is one message."""
    if adapter is not None and checkpoint is not None:
        raise typer.BadParameter("Give --adapter or --checkpoint, not both.")
    messages = [{"role": "system", "content": system}] if system is not None else []
    settings = {"temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    with connect(server) as client:
        name = _served_name(client, model, checkpoint if adapter is None else adapter)
        for line in _lines():
            messages.append({"role": "user", "content": line})
            answer = _show(client.stream_chat(name, messages, **settings))
            messages.append({"role": "assistant", "content": answer})


def _served_name(client: "Client", model: str, weights: str | None) -> str:
    base = client.model(model)
    if weights is None:
        return base.id
    if (parent := client.model(weights).parent) != base.id:
        raise InvalidRequestError(
            f"{weights} was trained on {parent}, not on {base.id}."
            if parent
            else f"{weights} is the name of a pool. Give the adapter's id."
        )
    return weights


def _lines() -> Iterator[str]:
    """Those that are not blank, until the input ends."""
    typed = sys.stdin.isatty()
    if typed:
        with suppress(ImportError):  # Windows edits lines by itself
            import readline  # noqa: F401 (importing it gives `input` its editing keys)
        print("Ctrl-D ends the chat.", file=sys.stderr)
    while True:
        try:
            line = input("> " if typed else "").removeprefix("\ufeff").strip()
        except EOFError:
            return
        except UnicodeDecodeError as error:
            raise InvalidRequestError(f"The input is not {error.encoding} text.") from None
        if line:
            yield line


def _show(choices: Iterable[dict[str, Any]]) -> str:
    """Gives the answer. The reasoning goes to standard error."""
    answer, reasoning = "", False
    for choice in choices:
        if thought := choice["delta"].get("reasoning_content"):
            typer.secho(_CONTROL.sub("", thought), dim=True, nl=False, err=True)
            reasoning = True
        if text := choice["delta"].get("content"):
            if reasoning and not answer:
                print(file=sys.stderr)
            print(_CONTROL.sub("", text), end="", flush=True)
            answer += text
        if choice["finish_reason"]:
            print(flush=True)
        if choice["finish_reason"] == "length":
            print("The answer was cut off at its limit of tokens.", file=sys.stderr)
    return answer
