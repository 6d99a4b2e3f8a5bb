"""Lists, describes and deletes checkpoints."""

from datetime import timedelta
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header
from sqlalchemy import update

from pissa_serve.clients.errors import ForbiddenError, NotFoundError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.teams import EVERYBODY
from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import names
from pissa_serve.service.http.tinker.bodies import CopyWeights, SetTtl, WeightsInfo
from pissa_serve.service.http.tinker.copies import copy_checkpoint
from pissa_serve.service.http.tinker.models import trained_parts
from pissa_serve.service.http.tinker.routes.listing import Listing
from pissa_serve.service.http.tinker.views import checkpoint_views, shape_view
from pissa_serve.service.records.tables import CheckpointRow, new_id, now

ONE = "/training_runs/{run_id}/checkpoints/{folder}/{name}"
router = APIRouter()


def _named(run_id: str, folder: str, name: str, caller: Caller, server: Server) -> CheckpointRow:
    with server.database.transaction() as session:
        return names.find_checkpoint(session, caller, f"tinker://{run_id}/{folder}/{name}")


Named = Annotated[CheckpointRow, Depends(_named)]


def _owned(row: Named, caller: Caller) -> CheckpointRow:
    if not caller.is_admin and row.tenant != caller.tenant:
        raise ForbiddenError("Only its owner can change a published checkpoint.")
    return row


Owned = Annotated[CheckpointRow, Depends(_owned)]


@router.get("/checkpoints")
def list_checkpoints(listing: Listing, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        rows, cursor = listing.page(session, CheckpointRow, names.checkpoints(caller))
    return {"checkpoints": checkpoint_views(server, rows), "cursor": cursor}


@router.get("/training_runs/{run_id}/checkpoints")
def list_checkpoints_of_run(run_id: str, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        rows = session.scalars(names.checkpoints(caller, run_id).order_by(CheckpointRow.number.desc())).all()
        if not rows:
            names.find_run(session, caller, run_id)
    return {"checkpoints": checkpoint_views(server, rows)}


@router.post("/weights_info")
def weights_info(body: WeightsInfo, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        row = names.find_checkpoint(session, caller, body.tinker_path)
    pool = server.pools.records.get(row.pool)
    return shape_view(row, pool.name) | trained_parts(LoraSettings.model_validate(row.settings), pool)


@router.delete(ONE, status_code=204)
def delete_checkpoint(row: Owned, caller: Caller, server: Server) -> None:
    server.checkpoints.delete(caller, row.id)


@router.post(f"{ONE}/publish", status_code=204)
def publish_checkpoint(row: Owned, caller: Caller, server: Server) -> None:
    server.shares.grant(caller, row.id, EVERYBODY)


@router.delete(f"{ONE}/publish", status_code=204)
def unpublish_checkpoint(row: Owned, caller: Caller, server: Server) -> None:
    server.shares.withdraw(caller, row.id, EVERYBODY)


@router.post("/copy_weights")
def copy_weights(
    body: CopyWeights, caller: Caller, server: Server, x_idempotency_key: Annotated[str | None, Header()] = None
) -> dict[str, Any]:
    return {"tinker_path": copy_checkpoint(server, caller, body, x_idempotency_key or new_id("copy"))}


@router.put(f"{ONE}/ttl", status_code=204)
def set_ttl(row: Owned, body: SetTtl, server: Server) -> None:
    expires = now() + timedelta(seconds=body.ttl_seconds) if body.ttl_seconds else None
    # One that has just expired may already have lost its files.
    kept = update(CheckpointRow).where(CheckpointRow.id == row.id, CheckpointRow.kept())
    with server.database.transaction() as session:
        if not session.connection().execute(kept.values(expires=expires)).rowcount:
            raise NotFoundError(f"The checkpoint {row.name!r} has expired or been deleted.")
