"""What an acknowledged request needs stays until it has run."""

import asyncio
from datetime import timedelta
from pathlib import Path

import pytest
from sqlalchemy import update

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError, StorageError, UnavailableError
from pissa_serve.clients.schemas.adapters import AdapterRequest, LoadRequest
from pissa_serve.clients.schemas.checkpoints import SaveRequest
from pissa_serve.clients.schemas.sampling import SamplingRequest
from pissa_serve.service.base.places import located
from pissa_serve.service.jobs.cleaner import Cleaner
from pissa_serve.service.operations import origins
from pissa_serve.service.operations.checkpoints import Checkpoints
from pissa_serve.service.operations.janitor import clear_checkpoints, sweep
from pissa_serve.service.operations.samples import Samples
from pissa_serve.service.records.jobs import JobRecords
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, JobRow, PoolRow, RequestRow, new_id, now
from tests.service.job_records import job
from tests.service.operations.conftest import ANN, NEXT
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.records


def stored(replica, path):
    (file := Path(located(replica.settings, path), "file")).parent.mkdir(parents=True)
    file.touch()
    return file


@pytest.fixture
def saved(replica):
    """A checkpoint's record and its file."""
    shape = {"settings": {"rank": 2}, "init": "lora", "dtype": "float32", "labels": {}, "files": {}, "adapter": "a"}
    row = CheckpointRow(
        id=new_id("checkpoint"), tenant="ann", format="training", optimizer=True, renewed=False, **shape
    )
    row.pool, row.location = replica.column(PoolRow.id)[0], f"store://tenants/ann/checkpoints/{row.id}"
    with replica.database.transaction() as session:
        session.add(row)
    return row, stored(replica, row.location)


def read(replica, how, row):
    model = str(tiny_model("llama"))
    if how == "sample":
        request = SamplingRequest(model=model, prompt=[1], max_tokens=1, checkpoint=row.id)
        return asyncio.run(Samples(replica.settings, replica.intake).submit(ANN, request, NEXT))
    if how == "create":
        return replica.adapters.create(ANN, AdapterRequest(model=model, checkpoint=row.id), NEXT)
    named = row.id if how == "load" else located(replica.settings, row.location)
    return replica.adapters.load(ANN, replica.adapter(ANN), LoadRequest(checkpoint=named), NEXT)


@pytest.mark.parametrize("how", ["create", "load", "load by path", "sample"])
@pytest.mark.parametrize("end", ["deleted", "expired"])
def test_a_checkpoint_stays_until_the_request_that_reads_it_has_ended(replica, saved, how, end):
    (row, file), settings, database = saved, replica.settings, replica.database
    request = read(replica, how, row)
    if end == "deleted":
        Checkpoints(settings, database).delete(ANN, row.id)
    else:
        with database.transaction() as session:
            session.execute(update(CheckpointRow).values(expires=now()))
    sweep(settings, database)
    assert file.exists()
    with pytest.raises(NotFoundError):
        read(replica, how, row)
    replica.finish(request)
    sweep(settings, database)
    assert not file.exists() and not replica.column(CheckpointRow.id)


def test_a_load_that_a_deletion_overtakes_is_not_acknowledged(replica, saved, monkeypatch):
    def delete_meanwhile(*arguments):
        found = origins.locate(*arguments)
        Checkpoints(replica.settings, replica.database).delete(ANN, saved[0].id)
        return found

    adapter = replica.adapter(ANN)
    monkeypatch.setattr("pissa_serve.service.operations.adapters.locate", delete_meanwhile)
    with pytest.raises(NotFoundError, match="have been deleted"):
        replica.adapters.load(ANN, adapter, LoadRequest(checkpoint=saved[0].id), NEXT)


def test_a_jobs_artifact_stays_too(replica):
    records, path = JobRecords(replica.settings, replica.database), "store://tenants/ann/run"
    row, file = records.add(job(place=located(replica.settings, path))), stored(replica, f"{path}/checkpoint")
    records.succeed(row, {"checkpoint/file": 0}, 0, "")
    request = replica.adapters.load(ANN, replica.adapter(ANN), LoadRequest(job=row.id), NEXT)
    Cleaner(records).delete(ANN, row.id)
    assert file.exists()
    replica.finish(request)
    with replica.database.transaction() as session:
        session.execute(update(JobRow).values(due=now() - timedelta(seconds=1)))
    Cleaner(records).sweep()
    assert not file.exists() and not replica.column(JobRow.id)


@pytest.mark.parametrize("how", ["create", "load"])
def test_a_job_and_the_adapter_that_continues_it_both_stay(replica, saved, how):
    records, paths = JobRecords(replica.settings, replica.database), ["store://tenants/ann/a", "store://tenants/ann/b"]
    rows = [records.add(job(place=located(replica.settings, path))) for path in paths]
    files = [stored(replica, f"{paths[0]}/checkpoint"), stored(replica, f"{paths[1]}/adapter")]
    for row in rows:
        records.succeed(row, {"checkpoint/file": 0, "adapter/file": 0}, 0, "")

    def ask(peft):
        if how == "load":
            return replica.adapters.load(ANN, replica.adapter(ANN), LoadRequest(job=rows[0].id, peft=peft), NEXT)
        request = AdapterRequest(model=str(tiny_model("llama")), job=rows[0].id, peft=peft)
        return replica.adapters.create(ANN, request, NEXT)

    with pytest.raises(InvalidRequestError, match="without the job"):
        ask(saved[0].id)
    request = ask(str(files[1].parent))
    Cleaner(records).delete(ANN, rows[1].id)
    with pytest.raises(NotFoundError, match="have been deleted"):
        ask(str(files[1].parent))
    Cleaner(records).delete(ANN, rows[0].id)
    assert all(file.exists() for file in files)
    replica.finish(request)
    with replica.database.transaction() as session:
        session.execute(update(JobRow).values(due=now() - timedelta(seconds=1)))
    Cleaner(records).sweep()
    assert not any(file.exists() for file in files)


def test_a_record_outlasts_a_store_that_is_missing(replica, saved):
    (row, file), store = saved, Path(replica.settings.store_location)
    away = store.rename(store.with_name("unmounted"))
    Checkpoints(replica.settings, replica.database).delete(ANN, row.id)
    with pytest.raises(StorageError, match="is missing"):
        clear_checkpoints(replica.settings, replica.database, [row])
    sweep(replica.settings, replica.database)
    away.rename(store)
    assert file.exists() and replica.column(CheckpointRow.id)


def test_in_a_stopped_pool_a_deletion_waits_for_the_save_before_it(replica):
    adapter = replica.adapter(ANN)
    with replica.database.transaction() as session:
        session.execute(update(RequestRow).values(status="succeeded"))
    save = replica.adapters.save(ANN, adapter, SaveRequest(), NEXT)
    PoolRecords(replica.database).stop(save.pool)
    deletion = replica.adapters.delete(ANN, adapter, NEXT)
    sweep(replica.settings, replica.database)

    async def wait_and_cancel():
        with pytest.raises(UnavailableError, match=f"is stopped.*cancel the requests before it: {save.id}"):
            await replica.futures.wait(ANN, deletion.id, 1)
        assert replica.column(AdapterRow.status) == ["deleting"]
        assert replica.column(RequestRow.status).count("queued") == 2
        await replica.futures.cancel(ANN, save.id)

    asyncio.run(wait_and_cancel())
    sweep(replica.settings, replica.database)
    assert replica.column(AdapterRow.status) == ["deleted"]
