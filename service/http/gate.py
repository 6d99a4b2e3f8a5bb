"""What every request passes before a route sees it. A route is closed unless it is listed as public."""

from collections.abc import Collection

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pissa_serve.clients.errors import AuthenticationError, TooLargeError
from pissa_serve.service.base.logs import learn
from pissa_serve.service.http.failures import BodyLimitError, failure_response
from pissa_serve.service.http.tokens import key_of
from pissa_serve.service.records.keys import Keys

MAX_BRACKETS = 2**20
PROTOCOL = (b"pissa-protocol", b"2")
"""Tells the SDK that batches may be sent as columns. The first release sent no such header."""


class Gate:
    """Finds the principal, then reads the body up to its limit, and answers any failure as JSON.

    Below the prefix `links`, a secret in the path stands in for the key, and the route checks it.
    """

    def __init__(self, app: ASGIApp, keys: Keys, public: Collection[str], links: str, max_body_bytes: int) -> None:
        self._app, self._keys, self._public, self._links, self._limit = app, keys, public, links, max_body_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        answering, path = False, scope["path"]

        async def watched(message: Message) -> None:
            nonlocal answering
            if not answering and path.startswith("/v1/"):
                message["headers"] = [*message["headers"], PROTOCOL]
            answering = True
            await send(message)

        try:
            request = Request(scope, receive)
            if path not in self._public and not path.startswith(self._links):
                key = key_in(request.headers)
                principal = self._keys.recall(key) or await run_in_threadpool(self._keys.authenticate, key)
                request.state.principal = principal
                learn(tenant=principal.tenant)
            await self._app(scope, _replay(await self._body(request), receive), watched)
        except ClientDisconnect:
            pass
        except Exception as failure:
            if answering:
                raise  # breaking the connection is the only way left to tell the client
            await failure_response(failure, path)(scope, receive, watched)

    async def _body(self, request: Request) -> bytes:
        if request.scope["path"].startswith("/v1/") and not _plain(request.headers):
            raise HTTPException(415, "Send the body without a Content-Encoding.", {"Accept-Encoding": "identity"})
        if int(request.headers.get("content-length", 0)) > self._limit:
            raise BodyLimitError(self._limit)
        chunks, size = [], 0
        async for chunk in request.stream():
            if (size := size + len(chunk)) > self._limit:
                raise BodyLimitError(self._limit)
            chunks += [chunk] if chunk else []  # a single one is then not copied
        body = b"".join(chunks)
        if size > MAX_BRACKETS and "json" in request.headers.get("content-type", "json").lower():
            _check_brackets(body)
        return body


def _check_brackets(body: bytes) -> None:
    """Parsing turns each pair into an object thirty times its size."""
    if body.count(b"[") + body.count(b"{") > MAX_BRACKETS:
        raise TooLargeError(f"The body has more than {MAX_BRACKETS:,} lists and objects, far more than any request.")


def key_in(headers: Headers) -> str:
    if key := headers.get("x-api-key", "").strip():  # the Tinker SDK's way
        return key_of(key)
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        raise AuthenticationError("Send an API key, as `Authorization: Bearer KEY` or `X-API-Key: KEY`.")
    return key.strip()


def _plain(headers: Headers) -> bool:
    return all(value.strip().lower() in ("", "identity") for value in headers.getlist("content-encoding"))


def _replay(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
