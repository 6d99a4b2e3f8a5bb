"""What is left of failed and deleted jobs, in a folder and in S3."""

import json
from datetime import timedelta

import pytest
from sqlalchemy import func, select, update

from pissa_serve.actors.pissa.claim import Claim
from pissa_serve.actors.pissa.workspace import JOB_KEY, FileReceipt, UnfinishedJob, Workspace
from pissa_serve.actors.storage.store import open_store, record_of
from pissa_serve.clients.errors import ConflictError, NotFoundError, QuotaError
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.jobs.cleaner import Cleaner
from pissa_serve.service.jobs.turns import start_next
from pissa_serve.service.records.quotas import stored_bytes
from pissa_serve.service.records.tables import JobRow, now
from tests.s3 import unfinished_uploads
from tests.service.job_records import job, records_with

pytestmark = pytest.mark.records
ANN = Principal("ann")
FILES = {"adapter/a": b"12345", "residual/b": b"678"}
SOURCE = {"model": "m", "revision": None, "model_type": "llama", "fingerprint": "f"}
MANIFEST = {"created": 0, "source": SOURCE, "settings": {"model": "m", "rank": 1}, "layout": {}, "matrices": []}
MANIFEST |= {"verification": None, "seconds": {}, "files": {k: dict(record_of([v])) for k, v in FILES.items()}}


class World:
    """Records and a store, with the test in the place of the drivers."""

    def __init__(self, settings, database, store):
        self.records = records_with(settings, database, store=store, max_stored_bytes=100)
        self.cleaner, self.database = Cleaner(self.records), database
        self.output = open_store(f"{store}/tenants/ann/run")

    def start(self, output=None, size=8, **fields):
        self.records.add(job(place=(output or self.output).location, size=size, **fields))
        assert start_next(self.records, "cluster", lambda: 8)
        return self.records.running()[-1]

    def publish(self, output=None, size=8, **fields):
        row = self.start(output, size, **fields)
        for key, data in (FILES | {"manifest.json": json.dumps(MANIFEST).encode()}).items():
            (output or self.output).put(key, data)
        self.records.succeed(row, {key: len(data) for key, data in FILES.items()}, size, "")
        return row

    def fail_halfway(self):
        row = self.start()
        self.output.put(JOB_KEY, UnfinishedJob(identity="", keys=(*FILES, "large")).model_dump_json().encode())
        files = {key: self.output.put(key, data) for key, data in FILES.items()}
        Workspace(self.output).add_receipt("adapter/a", FileReceipt(file=files["adapter/a"]))
        self.records.abandon(row, "failed")
        return row

    def sweep_later(self):
        with self.database.transaction() as session:
            session.execute(update(JobRow).where(JobRow.due.is_not(None)).values(due=now() - timedelta(seconds=1)))
        self.cleaner.sweep()

    def state(self):
        """Records, counted bytes and files."""
        with self.database.transaction() as session:
            keys = {info.key for info in self.output.list() if not info.key.startswith(".")}
            return session.scalar(select(func.count(JobRow.id))), stored_bytes(session, "ann"), keys


@pytest.fixture(params=["folder", "s3"])
def world(request, settings, database, tmp_path):
    root = tmp_path if request.param == "folder" else request.getfixturevalue("s3_bucket")
    return World(settings, database, f"{root}/store")


def test_deleting_frees_the_bytes_and_takes_only_the_jobs_files(world):
    row = world.publish(size=80, key="once")
    world.output.put("adapter/put-here-later", b"")
    with pytest.raises(QuotaError, match="80 of its 100 bytes, and this would add 30"):
        world.records.add(job(size=30))
    with pytest.raises(NotFoundError):
        world.cleaner.delete(Principal("bob"), row.id)
    world.cleaner.delete(ANN, row.id)
    assert world.state() == (0, 0, {"adapter/put-here-later"})
    assert world.records.add(job(size=30, key="once")).id != row.id


@pytest.mark.parametrize("tenant", ["ann", ADMIN])
def test_files_stay_and_count_until_the_last_job_that_points_at_them_is_deleted(world, tenant):
    first, second = world.publish(size=80), world.publish(size=80, tenant=tenant)
    world.cleaner.delete(ANN, first.id)
    world.sweep_later()
    assert world.state() == (2, 80, {*FILES, "manifest.json"})
    assert first.id not in {info.id for info in world.records.page(Principal(ADMIN), None, 9, None).jobs}
    with pytest.raises(NotFoundError):
        world.records.get(ANN, first.id)
    world.cleaner.delete(Principal(tenant), second.id)
    assert world.state() == (0, 0, set())


def test_files_outside_the_store_are_never_removed(world, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "store").mkdir(exist_ok=True)
    (tmp_path / "store/door").symlink_to(tmp_path / "elsewhere")
    for output in map(open_store, (f"{tmp_path}/store2", f"{tmp_path}/store/door")):
        world.cleaner.delete(ANN, world.publish(output, size=0).id)
        assert {info.key for info in output.list()} == {*FILES, "manifest.json"}
    assert world.state()[0] == 0


def test_a_job_that_runs_or_that_another_reads_from_is_not_deleted(world):
    done = world.publish()
    reader = world.start(open_store("/other"), model=world.output.url("residual"))
    for row, why in ((reader, "is running"), (done, "reads its model")):
        with pytest.raises(ConflictError, match=why):
            world.cleaner.delete(ANN, row.id)
    assert world.state() == (2, 16, {*FILES, "manifest.json"})


def test_a_killed_drivers_leavings_go_and_its_whole_files_count(world, request, tmp_path):
    row = world.fail_halfway()
    if world.output.remote:
        client, (bucket, key) = request.getfixturevalue("s3_client"), world.output.url("large")[5:].split("/", 1)
        client.create_multipart_upload(Bucket=bucket, Key=key)
    else:
        (tmp_path / "store/tenants/ann/run/.large.0123.unfinished").touch()
    world.sweep_later()
    assert world.state() == (1, 5, {"adapter/a"})
    assert not list(tmp_path.rglob("*.unfinished"))
    assert not (world.output.remote and unfinished_uploads(client, world.output.location, ["large"]))
    world.cleaner.delete(ANN, row.id)
    assert world.state() == (0, 0, set()) and not list(world.output.list())


def test_the_cleaner_keeps_off_a_destination_that_is_in_use(world):
    world.fail_halfway()
    with Claim(world.output):
        world.sweep_later()
    rerun = world.records.add(job(place=world.output.location))
    assert not start_next(world.records, "cluster", lambda: 8)  # and the other way round
    world.sweep_later()
    assert world.state() == (2, 8, set(FILES))
    assert start_next(world.records, "cluster", lambda: 8) and world.records.running()[0].id == rerun.id


def test_a_deletion_outlasts_a_failing_store(settings, database, s3_bucket, s3_proxy):
    world = World(settings, database, s3_bucket)
    row = world.publish()
    s3_proxy.spoil("503", "DELETE", "residual/b", times=2)
    world.cleaner.delete(ANN, row.id)
    count, size, keys = world.state()
    assert (count, size) == (1, 8) and "residual/b" in keys and "manifest.json" not in keys
    world.sweep_later()
    assert world.state() == (0, 0, set())
