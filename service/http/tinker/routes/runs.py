"""Describes training runs."""

from typing import Any

from fastapi import APIRouter

from pissa_serve.service.http.context import Caller, Server
from pissa_serve.service.http.tinker import names
from pissa_serve.service.http.tinker.bodies import OfModel
from pissa_serve.service.http.tinker.routes.listing import Listing
from pissa_serve.service.http.tinker.sessions import prune_runs
from pissa_serve.service.http.tinker.views import run_views, shape_view
from pissa_serve.service.records.tables import AdapterRow

router = APIRouter()


@router.post("/get_info")
def get_info(body: OfModel, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        row = names.find_run(session, caller, body.model_id)
    pool = server.pools.records.get(row.pool)
    shape, source = shape_view(row, pool.name), pool.settings["model"]
    model = shape.pop("base_model")
    # The client loads the tokenizer itself, with transformers.
    tokenizer = None if source.startswith("s3://") else source
    data = {"model_name": model, "arch": pool.facts["model_type"], "tokenizer_id": tokenizer}
    return {"model_id": row.name, "model_name": model, "model_data": data, **shape}


@router.get("/training_runs")
def list_runs(listing: Listing, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        rows, cursor = listing.page(session, AdapterRow, names.runs(caller))
    return {"training_runs": run_views(server, caller, rows), "cursor": cursor}


@router.delete("/ended_runs")
def delete_ended_runs(caller: Caller, server: Server) -> dict[str, Any]:
    """Our own: Tinker's clients cannot delete a run."""
    return {"adapters": prune_runs(server, caller)}


@router.get("/training_runs/{run_id}")
def get_run(run_id: str, caller: Caller, server: Server) -> dict[str, Any]:
    with server.database.transaction() as session:
        row = names.find_run(session, caller, run_id)
    return run_views(server, caller, [row])[0]
