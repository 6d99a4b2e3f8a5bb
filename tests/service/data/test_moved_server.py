"""A real server on a data folder of the first release, which is first copied and then moved."""

import shutil

import pytest

from pissa_serve.clients import Client
from pissa_serve.service.base.settings import Settings
from tests.fixtures.record import BATCH, KEY, LEARNING_RATE
from tests.pissa_server import Server, pissa
from tests.recorded import FIXTURES
from tests.service.data.folders import FACTS, contents, released_folder


def test_a_copy_trains_and_deletes_without_touching_the_original_and_then_moves(tmp_path):
    on_a_folder = f"UPDATE pools SET settings = replace(settings, 's3://pissa-v1/model', '{FIXTURES}/v1/bucket/model')"
    original = released_folder(Settings(data_dir=tmp_path / "original"), on_a_folder).data_dir
    before, data = contents(original), shutil.copytree(original, tmp_path / "data")
    with Server(tmp_path, PISSA_DATABASE_URL="") as server:
        client = Client(server.url, KEY)
        job = client.init_job(FACTS["job"])
        assert job.info().output == f"{data}/store/tenants/ann/init-jobs/{job.id}"
        fresh = client.create_adapter("tiny", job=job)
        assert fresh.forward(BATCH).result().loss == pytest.approx(FACTS["losses"][0], rel=1e-5)
        assert client.adapter(FACTS["adapter"]).optim_step(LEARNING_RATE).result().step == 2
        job.delete()
        client.delete_checkpoint(FACTS["checkpoint"])
        fresh.delete()
    assert contents(original) == before and not contents(data / "store/tenants")

    data.symlink_to(data.rename(tmp_path / "moved"))
    for loss in (FACTS["losses"][2], None):
        with Server(tmp_path, PISSA_DATABASE_URL="") as server:
            adapter = Client(server.url, KEY).adapter(FACTS["adapter"])
            if loss:
                assert adapter.train_step(BATCH, learning_rate=0).result().loss == pytest.approx(loss, rel=1e-5)
            else:
                assert adapter.optim_step(0).result().step == 3
    assert "All 1 records have their files" in pissa("doctor", "--data", "--data-dir", data).stdout
