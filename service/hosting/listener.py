"""Lets the replicas on one machine take connections themselves, from one socket.

Serve's proxy would cost more CPU than all the rest of a small training step. While a replica is being replaced,
connections wait in the socket's queue.
"""

import asyncio
import socket
import threading
import uuid
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import uvicorn
from fastapi import FastAPI
from starlette.responses import JSONResponse, PlainTextResponse
from starlette.types import Message, Receive, Scope, Send

BACKLOG = 4096
KEEP_ALIVE_SECONDS = 90
_REQUEST_ID = b"x-request-id"


@contextmanager
def handing_out(listener: socket.socket, address: Path) -> Iterator[None]:
    """Give the socket to each process that connects to this address, which must be in a private folder."""

    def hand_out() -> None:
        with suppress(OSError):  # the door has been shut
            while True:
                with door.accept()[0] as replica, suppress(ConnectionError):
                    socket.send_fds(replica, [b"."], [listener.fileno()])

    with listener, socket.create_server(str(address), family=socket.AF_UNIX) as door:
        threading.Thread(target=hand_out, name="listener", daemon=True).start()
        yield


def listen_while_running(app: FastAPI, address: Path, application: str) -> None:
    """In a replica. Serve starts and ends the app's lifespan, and with it the serving of connections."""
    own_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        config = uvicorn.Config(
            _AsServeAnswers(app, application),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        async with own_lifespan(app):
            server = uvicorn.Server(config)
            serving = asyncio.create_task(server.serve([_receive_listener(address)]))
            yield
            # Requests under way end with the process. Cancelled, they would be answered with a 500.
            server.should_exit = server.force_exit = True
            await asyncio.wait([serving], timeout=1)

    app.router.lifespan_context = lifespan


def _receive_listener(address: Path) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as door:
        door.connect(str(address))
        _, [descriptor], *_ = socket.recv_fds(door, 1, 1)
    return socket.socket(fileno=descriptor)


class _AsServeAnswers:
    """What clients get from Serve's proxy besides the app: two routes, and an id for each request."""

    def __init__(self, app: FastAPI, application: str) -> None:
        self._app = app
        self._routes = {"/-/healthz": PlainTextResponse("success"), "/-/routes": JSONResponse({"/": application})}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (request_id := dict(scope["headers"]).get(_REQUEST_ID)) is None:
            scope["headers"].append((_REQUEST_ID, request_id := str(uuid.uuid4()).encode()))

        async def with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], (_REQUEST_ID, request_id)]
            await send(message)

        await self._routes.get(scope["path"], self._app)(scope, receive, with_id)
