"""Reads a request's address as the client meant it: with a proxy's scheme and prefix, and with slashes in a name."""

import re
from urllib.parse import unquote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from pissa_serve.clients.errors import InvalidRequestError

_NAMED = re.compile(r"(/v1/(?:adapters|checkpoints|shares)/[^/]+)(.*)")
_PREFIX = re.compile(r"(/[\w.~%@:+=,-]+)*", re.ASCII)


class Addresses:
    """It comes after the gate, which must judge the path without a prefix that anyone can claim.

    An adapter's or a checkpoint's name stays escaped, so that its slashes do not end its segment. Routes unquote it.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            if named := _NAMED.fullmatch(scope["raw_path"].decode(errors="replace")):
                scope["path"] = named[1] + unquote(named[2])
            if headers.get("x-forwarded-proto", "").lower().startswith("https"):
                scope["scheme"] = "https"
            if prefix := _stripped_prefix(headers):
                scope["root_path"], scope["path"] = prefix, prefix + scope["path"]
        await self._app(scope, receive, send)


def proxy_prefix(scope: Scope) -> str:
    """What the client puts before the server's paths. Mostly nothing."""
    prefix: str = scope.get("root_path", "")
    return prefix


def own_path(scope: Scope) -> str:
    """Without a proxy's prefix."""
    path: str = scope["path"]
    return path.removeprefix(proxy_prefix(scope))


def _stripped_prefix(headers: Headers) -> str:
    prefix = headers.get("x-forwarded-prefix", "").rstrip("/")
    if not _PREFIX.fullmatch(prefix):
        raise InvalidRequestError(f"X-Forwarded-Prefix must be a path such as /pissa, not {prefix[:100]!r}.")
    return prefix
