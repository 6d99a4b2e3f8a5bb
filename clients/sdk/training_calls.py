"""The clients' calls on pools, adapters and checkpoints."""

import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pissa_serve.clients.errors import UnavailableError
from pissa_serve.clients.schemas.adapters import AdapterInfo, AdapterRequest, Pruned
from pissa_serve.clients.schemas.base import Item, Page
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, Format
from pissa_serve.clients.schemas.jobs import MAX_PAGE
from pissa_serve.clients.schemas.lora import left_out_notice
from pissa_serve.clients.schemas.pools import PoolInfo, PoolList, PoolRequest
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.sdk.adapter import Adapter, Stored, origin_fields
from pissa_serve.clients.sdk.download import download_files
from pissa_serve.clients.sdk.exchange import ask, given, segment
from pissa_serve.clients.sdk.flows import Connected, Flow, Transport, operation
from pissa_serve.clients.sdk.future import Future, results, submit
from pissa_serve.clients.sdk.init_job import InitJob
from pissa_serve.clients.sdk.sampler import Sampler
from pissa_serve.clients.sdk.upload import upload_folder

POLL_SECONDS = 0.25
Model = str | os.PathLike[str]


class TrainingCalls(Connected[Transport]):
    @operation
    def create_adapter(
        self,
        /,
        model: Model,
        *,
        job: InitJob[Any] | str | None = None,
        checkpoint: Stored | None = None,
        peft: Stored | None = None,
        **settings: Any,
    ) -> Flow[Adapter[Transport]]:
        """Make an adapter in the model's pool and wait for it. `settings` are the other fields of AdapterRequest."""
        request = validated(AdapterRequest, given(model=model, **settings) | origin_fields(job, checkpoint, peft))
        future = yield from submit(self._transport, "POST", "/v1/adapters", request, AdapterInfo)
        made = yield from future.outcome()
        if made.left_out and request.rank and request.targets is None:
            logging.getLogger("pissa_serve").warning(left_out_notice(made.left_out, request.rank))
        return self.adapter(made.id)

    @operation
    def upload_adapter(
        self, /, model: Model, folder: str | os.PathLike[str], *, job: InitJob[Any] | str | None = None, **settings: Any
    ) -> Flow[Adapter[Transport]]:
        """`create_adapter` from a PEFT adapter on this machine. After an interruption, calling it again goes on."""
        fields = given(model=model, **settings) | origin_fields(job, None, folder)
        validated(AdapterRequest, fields)  # before any byte is sent
        upload = yield from upload_folder(self._transport, Path(folder).expanduser())
        request = validated(AdapterRequest, fields | {"peft": upload})
        future = yield from submit(self._transport, "POST", "/v1/adapters", request, AdapterInfo)
        return self.adapter((yield from future.outcome()).id)

    @operation
    def prune_adapters(self) -> Flow[tuple[str, ...]]:
        """Delete the runs of this tenant's Tinker sessions that have ended, and give their ids. Checkpoints stay."""
        return (yield from ask(self._transport, Pruned, "DELETE", "/api/v1/ended_runs")).adapters

    def adapter(self, adapter_id: str) -> Adapter[Transport]:
        """A handle on an adapter made earlier, by its id or its name. It sends nothing."""
        return Adapter(self._transport, adapter_id)

    @operation
    def wait(self, futures: Iterable[Future[Any, Any]], timeout: float | None = None) -> Flow[list[Any]]:
        """Wait until all have ended. Return their results in order, or raise the error of the first that failed."""
        return results(self._transport, futures, timeout)

    @operation
    def list_adapters(self, *, name: str | None = None) -> Flow[list[AdapterInfo]]:
        """All that this key may see, newest first."""
        return self._all(Page[AdapterInfo], "/v1/adapters", name=name)

    def sampler(self, model: Model, checkpoint: CheckpointInfo | str | None = None) -> Sampler[Transport]:
        """Samples from the model's base, or from a checkpoint. It sends nothing."""
        return Sampler(self._transport, os.fspath(model), None if checkpoint is None else _id(checkpoint))

    @operation
    def list_checkpoints(
        self, adapter: Adapter[Any] | str | None = None, *, name: str | None = None, format: Format | None = None
    ) -> Flow[list[CheckpointInfo]]:
        """All that this key may see, newest first."""
        owner = adapter.id if isinstance(adapter, Adapter) else adapter
        return self._all(Page[CheckpointInfo], "/v1/checkpoints", adapter=owner, name=name, format=format)

    @operation
    def checkpoint(self, checkpoint_id: str) -> Flow[CheckpointInfo]:
        return ask(self._transport, CheckpointInfo, "GET", _path(checkpoint_id), patient=True)

    @operation
    def download_checkpoint(self, checkpoint: CheckpointInfo | str, folder: str | os.PathLike[str]) -> Flow[Path]:
        """Copy a checkpoint or export into a folder, checking every hash."""
        saved = yield from ask(self._transport, CheckpointInfo, "GET", _path(checkpoint), patient=True)
        return (
            yield from download_files(self._transport, f"{_path(saved)}/files", saved.files, Path(folder).expanduser())
        )

    @operation
    def delete_checkpoint(self, checkpoint: CheckpointInfo | str) -> Flow[CheckpointInfo]:
        return ask(self._transport, CheckpointInfo, "DELETE", _path(checkpoint), patient=True)

    @operation
    def list_pools(self) -> Flow[tuple[PoolInfo, ...]]:
        return (yield from ask(self._transport, PoolList, "GET", "/v1/pools", patient=True)).pools

    @operation
    def start_pool(self, /, model: Model, *, wait: bool = True, **settings: Any) -> Flow[PoolInfo]:
        """`settings` are the other fields of PoolRequest. For the administrator."""
        body = validated(PoolRequest, given(model=model, **settings)).model_dump(mode="json", exclude_unset=True)
        pool = yield from ask(self._transport, PoolInfo, "POST", "/v1/pools", json=body)
        while wait and pool.status != "ready":
            if pool.status in ("failed", "stopped"):
                why = f"{pool.error.message} It keeps trying until it is stopped." if pool.error else "it was stopped."
                raise UnavailableError(f"The pool {pool.id} did not start: {why}")
            yield POLL_SECONDS
            pool = yield from ask(self._transport, PoolInfo, "GET", f"/v1/pools/{pool.id}", patient=True)
        return pool

    @operation
    def stop_pool(self, pool_id: str) -> Flow[PoolInfo]:
        """Free its ranks. Its adapters are kept for when it starts again. For the administrator."""
        return ask(self._transport, PoolInfo, "DELETE", f"/v1/pools/{segment(pool_id)}")

    @operation
    def resume_tenant(self, pool_id: str, tenant: str) -> Flow[PoolInfo]:
        """End the pause of a tenant whose requests kept restarting the pool. For the administrator."""
        path = f"/v1/pools/{segment(pool_id)}/pauses/{segment(tenant)}"
        return ask(self._transport, PoolInfo, "DELETE", path, protocol=2)

    def _all(self, answer: type[Page[Item]], path: str, **filters: str | None) -> Flow[list[Item]]:
        items: list[Item] = []
        after = None
        while True:
            query = given(**filters, limit=MAX_PAGE, after=after)
            page = yield from ask(self._transport, answer, "GET", path, params=query, patient=True)
            items += page.items
            if (after := page.next) is None:
                return items


def _id(checkpoint: CheckpointInfo | str) -> str:
    return checkpoint.id if isinstance(checkpoint, CheckpointInfo) else checkpoint


def _path(checkpoint: CheckpointInfo | str) -> str:
    return f"/v1/checkpoints/{segment(_id(checkpoint))}"
