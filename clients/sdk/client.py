"""The two clients, and the calls that they share."""

import os
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import Any, Self

import httpx

from pissa_serve.clients.errors import AuthenticationError, InvalidRequestError
from pissa_serve.clients.schemas.init import InitEstimate, InitRequest
from pissa_serve.clients.schemas.jobs import JobInfo, JobPage, JobStatus
from pissa_serve.clients.schemas.keys import KEY_PATTERN, KeyInfo, KeyList, NewKey
from pissa_serve.clients.schemas.models import ModelCard
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.usage import Usage
from pissa_serve.clients.sdk.batches import ENVELOPE_BYTES
from pissa_serve.clients.sdk.chat import stream_choices
from pissa_serve.clients.sdk.exchange import ask, given, segment
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow, Retries, Transport, operation
from pissa_serve.clients.sdk.init_job import InitJob
from pissa_serve.clients.sdk.team_calls import TeamCalls

DEFAULT_SERVER = "http://127.0.0.1:8000"
DEFAULT_TIMEOUT = 150.0  # longer than the server may take to plan a job
DEFAULT_RETRIES = 4
DEFAULT_PATIENCE = 600.0
DEFAULT_BODY_BYTES = 8 * 2**20


class _Calls(TeamCalls[Transport]):
    @operation
    def submit_init(
        self, /, model: str | os.PathLike[str], *, rank: int, idempotency_key: str | None = None, **settings: Any
    ) -> Flow[InitJob[Transport]]:
        """Queue an init job. `settings` are the other fields of InitRequest; paths are the server's."""
        key = uuid.uuid4().hex if idempotency_key is None else idempotency_key
        if not re.fullmatch(KEY_PATTERN, key):
            raise InvalidRequestError("An idempotency key is 1 to 256 ASCII characters without spaces.")
        body, headers = _init_body(model=model, rank=rank, **settings), {"Idempotency-Key": key}
        job = yield from ask(self._transport, JobInfo, "POST", "/v1/init-jobs", json=body, headers=headers)
        return self.init_job(job.id)

    @operation
    def estimate_init(self, /, model: str | os.PathLike[str], *, rank: int, **settings: Any) -> Flow[InitEstimate]:
        """What `submit_init` would do with these arguments."""
        body = _init_body(model=model, rank=rank, **settings)
        return ask(self._transport, InitEstimate, "POST", "/v1/init-jobs/dry-run", json=body)

    def init_job(self, job_id: str) -> InitJob[Transport]:
        """A handle on a job submitted earlier. It sends nothing."""
        return InitJob(self._transport, job_id)

    @operation
    def list_init_jobs(
        self, *, status: JobStatus | None = None, limit: int = 50, after: str | None = None
    ) -> Flow[JobPage]:
        """One page of jobs, newest first. Pass its `next` as `after` for the following one."""
        return ask(
            self._transport, JobPage, "GET", "/v1/init-jobs", params=given(status=status, limit=limit, after=after)
        )

    @operation
    def usage(self, *, since: date | str | None = None, until: date | str | None = None) -> Flow[Usage]:
        """This tenant's work, or for the administrator every tenant's. Both days are included, in UTC."""
        return ask(self._transport, Usage, "GET", "/v1/usage", params=given(since=since, until=until))

    @operation
    def model(self, name: str) -> Flow[ModelCard]:
        """The base, adapter or checkpoint that OpenAI's routes know by this name."""
        return ask(self._transport, ModelCard, "GET", f"/v1/models/{segment(name)}")

    @operation
    def create_key(self, tenant: str) -> Flow[NewKey]:
        """Make a key for a tenant. For the administrator."""
        return ask(self._transport, NewKey, "POST", "/v1/keys", json={"tenant": tenant}, repeatable=False)

    @operation
    def list_keys(self) -> Flow[tuple[KeyInfo, ...]]:
        """All tenants' keys, without their secrets. For the administrator."""
        return (yield from ask(self._transport, KeyList, "GET", "/v1/keys")).keys

    @operation
    def revoke_key(self, key_id: str) -> Flow[KeyInfo]:
        """Stop a key from working. The tenant's jobs stay. For the administrator."""
        return ask(self._transport, KeyInfo, "DELETE", f"/v1/keys/{segment(key_id)}")


class Client(_Calls[Blocking]):
    """The blocking client. `server` defaults to PISSA_SERVER or the local server, `api_key` to PISSA_API_KEY.

    A batch above `body_bytes` is sent in parts. With `cancel_on_interrupt`, Ctrl-C cancels what is being waited for.
    """

    def __init__(
        self,
        server: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        patience: float = DEFAULT_PATIENCE,
        body_bytes: int = DEFAULT_BODY_BYTES,
        cancel_on_interrupt: bool = False,
    ) -> None:
        http = httpx.Client(**_http_options(server, api_key, timeout))
        super().__init__(Blocking(http, Retries(retries, patience), _checked_size(body_bytes), cancel_on_interrupt))

    def stream_chat(
        self, model: str, messages: Sequence[Mapping[str, Any]], **settings: Any
    ) -> Iterator[dict[str, Any]]:
        """The chunks of an answer's choices, as /v1/chat/completions sends them. `settings` are its other fields."""
        return stream_choices(self._transport.http, {"model": model, "messages": messages, **settings})

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Calls[Awaiting]):
    """`Client` for asyncio: the same calls, awaited."""

    def __init__(
        self,
        server: str | None = None,
        api_key: str | None = None,
        *,
        timeout: float = DEFAULT_TIMEOUT,
        retries: int = DEFAULT_RETRIES,
        patience: float = DEFAULT_PATIENCE,
        body_bytes: int = DEFAULT_BODY_BYTES,
    ) -> None:
        http = httpx.AsyncClient(**_http_options(server, api_key, timeout))
        super().__init__(Awaiting(http, Retries(retries, patience), _checked_size(body_bytes)))

    async def close(self) -> None:
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _init_body(**fields: Any) -> dict[str, Any]:
    return validated(InitRequest, given(**fields)).model_dump(mode="json", exclude_unset=True)


def _checked_size(body_bytes: int) -> int:
    if not isinstance(body_bytes, int) or body_bytes <= ENVELOPE_BYTES:
        raise InvalidRequestError(f"body_bytes must be a whole number above {ENVELOPE_BYTES}.")
    return body_bytes


def _http_options(server: str | None, api_key: str | None, timeout: float) -> dict[str, Any]:
    address = (server or os.environ.get("PISSA_SERVER") or DEFAULT_SERVER).strip()
    try:
        url = httpx.URL(address if "://" in address else f"http://{address}")
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo or (url.port or 0) > 65535:
        raise InvalidRequestError(f"The server's address must look like {DEFAULT_SERVER}.")
    key = (api_key or os.environ.get("PISSA_API_KEY", "")).strip()
    if not key:
        raise AuthenticationError("No API key: set PISSA_API_KEY. The server says at its start where its key is.")
    if not re.fullmatch(KEY_PATTERN, key):
        raise AuthenticationError("The API key holds characters that no key has.")
    return {
        "base_url": url,
        "headers": {"Authorization": f"Bearer {key}"},
        "timeout": httpx.Timeout(timeout, connect=min(timeout, 10)),
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64),  # each wait holds one
        "trust_env": url.host not in ("127.0.0.1", "::1", "localhost"),  # a proxy has another loopback
    }
