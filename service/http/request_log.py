"""One line in the log for each request."""

import re
import time

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pissa_serve.service.base.logs import about, learn, logger
from pissa_serve.service.base.redaction import redact

_PROBES = ("/healthz", "/readyz")


class RequestLog:
    """It names the route and not the path, which may hold a download link's secret."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PROBES:
            await self._app(scope, receive, send)
            return

        async def watched(message: Message) -> None:
            if message["type"] == "http.response.start":
                learn(status=message["status"])
            await send(message)

        # Serve takes the client's id or makes one, and sends it back with the answer.
        request_id, start = Headers(scope=scope).get("x-request-id", ""), time.monotonic()
        with about(request=re.sub(r"[^\w.:-]", "_", redact(request_id)[:100])):
            try:
                await self._app(scope, receive, watched)
            finally:
                learn(seconds=round(time.monotonic() - start, 4))
                logger.info("%s %s", scope["method"], getattr(scope.get("route"), "name", "unrouted"))
