"""A job's output after its files were removed, and after others were put there."""

import json
from datetime import timedelta

import pytest

from pissa_serve.clients.errors import NotFoundError
from pissa_serve.service.jobs.artifacts import check_artifact, check_not_replaced
from pissa_serve.service.records.tables import now
from tests.service.test_job_cleaner import ANN, FILES, MANIFEST, World


@pytest.fixture
def world(settings, database, tmp_path):
    return World(settings, database, f"{tmp_path}/store")


def put_manifest(world, **changes):
    world.output.put("manifest.json", json.dumps(MANIFEST | changes, default=str).encode())


def test_a_rerun_that_finds_the_artifact_shares_it(world):
    jobs = [world.records.get(ANN, row.id) for row in (world.publish(), world.publish())]
    for job in jobs:
        check_artifact(job, world.output)
    world.output.clear()
    for job in jobs:
        check_not_replaced(job, world.output)
        with pytest.raises(NotFoundError, match="no longer at"):
            check_artifact(job, world.output)


@pytest.mark.parametrize("other", ["later, with the same sizes", "earlier, with other files"])
def test_another_artifact_in_its_place_is_not_the_jobs(world, other):
    job = world.records.get(ANN, world.publish().id)
    check_artifact(job, world.output)
    later = {"created": job.finished + timedelta(milliseconds=1)}
    put_manifest(world, **later if other.startswith("later") else {"files": {}})
    for check in (check_artifact, check_not_replaced):
        with pytest.raises(NotFoundError, match="now holds another"):
            check(job, world.output)


def test_a_job_that_was_recorded_by_a_clock_behind_its_nodes_names_the_remedy(world):
    job, created = world.records.get(ANN, world.publish().id), now() + timedelta(minutes=5)
    put_manifest(world, created=created)
    with pytest.raises(NotFoundError, match="a node's clock, submit the job again"):
        check_artifact(job, world.output)


def test_a_job_keeps_an_artifact_from_a_node_whose_clock_is_ahead(world):
    row, created = world.start(), now() + timedelta(minutes=5)
    put_manifest(world, created=created)
    world.records.succeed(row, {key: len(data) for key, data in FILES.items()}, 8, "", created)
    check_artifact(job := world.records.get(ANN, row.id), world.output)
    assert job.finished == created
