"""Sends a completion, whole or as server-sent events, and stops the work when the client hangs up."""

import asyncio
import json
import secrets
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable

from starlette.concurrency import run_in_threadpool
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from pissa_serve.service.http.addresses import own_path
from pissa_serve.service.http.failures import failure_response
from pissa_serve.service.http.openai.bodies import SamplingBody
from pissa_serve.service.http.openai.choices import Form, Json
from pissa_serve.service.operations.completions import Deliver, Piece, Used

FEW_TOKENS = 64
"""A piece with the log-probabilities of more is written on another thread."""
_EVENTS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


class Answer(Response):
    """The status waits for the first piece, so that whatever fails before that is an ordinary error."""

    def __init__(self, body: SamplingBody, form: Form, complete: Callable[[Deliver], Awaitable[Used]]) -> None:
        super().__init__()
        self._asked, self._form, self._complete = body, form, complete
        kind, name = form.chunk_object if body.stream else form.whole_object, f"{form.prefix}-{secrets.token_hex(12)}"
        self._head = {"id": name, "object": kind, "created": int(time.time()), "model": body.model}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        work = self._stream(scope, send) if self._asked.stream else self._whole(scope, receive, send)
        answering, listening = asyncio.create_task(work), asyncio.create_task(hang_up())
        try:
            await asyncio.wait([answering, listening], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            listening.cancel()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces: dict[int, list[Piece]] = defaultdict(list)

        async def keep(piece: Piece) -> None:
            pieces[piece.choice].append(piece)

        def write(used: Used) -> str:
            choices = [self._form.whole(pieces[choice]) for choice in sorted(pieces)]
            return _json(self._head | {"choices": choices, "usage": _usage(used)})

        body = await run_in_threadpool(write, await self._complete(keep))
        await Response(body, media_type="application/json")(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> None:
        begun, sending = False, asyncio.Lock()

        async def event(data: str, more: bool = True) -> None:
            nonlocal begun
            async with sending:
                if not begun:
                    begun = True
                    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
                await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        def write(piece: Piece) -> str:
            return _json(self._head | {"choices": [self._form.chunk(piece)]})

        async def deliver(piece: Piece) -> None:
            large = piece.scores and len(piece.scores.tokens) > FEW_TOKENS
            await event(await run_in_threadpool(write, piece) if large else write(piece))

        try:
            used = await self._complete(deliver)
        except Exception as failure:
            if not begun:
                raise
            await event(bytes(failure_response(failure, own_path(scope)).body).decode(), more=False)
            return
        if self._asked.stream_options and self._asked.stream_options.include_usage:
            await event(_json(self._head | {"choices": [], "usage": _usage(used)}))
        await event("[DONE]", more=False)


def _usage(used: Used) -> Json:
    return {
        "prompt_tokens": used.prompt_tokens,
        "completion_tokens": used.completion_tokens,
        "total_tokens": used.prompt_tokens + used.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": used.cached_tokens},
    }


def _json(value: Json) -> str:
    """In ASCII: some clients split events at every character that Unicode calls a line break."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False)
