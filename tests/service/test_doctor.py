import sqlite3
from contextlib import closing

import pytest
from packaging.requirements import Requirement

from pissa_serve.service.base.settings import Settings
from pissa_serve.service.commands.doctor import software
from pissa_serve.service.commands.doctor.resources import resources
from pissa_serve.service.hosting.ports import free_port
from pissa_serve.service.records.database import Database
from tests.pissa_server import pissa
from tests.tiny_models import tiny_model


def test_a_sound_setup_passes_and_nothing_is_created(tmp_path, s3_bucket):
    (config := tmp_path / "server.toml").write_text(
        f"store = '{s3_bucket}'\n[[pools]]\nmodel = '{tiny_model('llama')}'"
    )
    done = pissa("doctor", "--config", config, "--data-dir", tmp_path / "data")
    assert done.returncode == 0, done.stdout + done.stderr
    passed = [line.split()[1].rstrip(":") for line in done.stdout.splitlines() if line.startswith("ok")]
    assert {"Versions", "Data", "Store", "Database", "Pool"} <= set(passed)
    assert list(tmp_path.iterdir()) == [config]


def test_every_problem_is_found_in_one_run_and_has_a_remedy(tmp_path, s3_client):
    (config := tmp_path / "server.toml").write_text(
        f"store = 's3://no-such-bucket'\ndatabase_url = 'postgresql://me:hunter2-long@127.0.0.1:{free_port()}/x'\n"
        f"[[pools]]\nmodel = '{tiny_model('llama')}'\nname = 'odd'\ntp = 3"
    )
    found = {finding.subject: finding for finding in resources(config, config / "below")}
    assert found.keys() == {"Data folder", "Store", "Database", "Pool odd"}
    assert all(finding.verdict == "problem" and finding.remedy for finding in found.values())
    assert "no-such-bucket" in found["Store"].text and "hunter2" not in str(found)
    config.write_text("prot = 1")
    [finding] = resources(config, tmp_path)
    assert (finding.verdict, finding.text) == ("problem", "prot is not a known setting.")


def test_the_schemas_age_is_told(tmp_path):
    def text():
        return next(finding.text for finding in resources(None, tmp_path) if finding.subject == "Database")

    (tmp_path / "pissa.db").touch()
    assert "will be migrated" in text()
    Database(Settings(data_dir=tmp_path)).migrate()
    assert "up to date" in text()
    with closing(sqlite3.connect(tmp_path / "pissa.db", isolation_level=None)) as connection:
        connection.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer release" in text()


def test_missing_and_old_packages_are_named_with_the_command():
    finding = software.versions(map(Requirement, ["ray>=999", "no-such-package", "torch>=2"]))
    assert finding.verdict == "problem" and "no-such-package is missing" in finding.text
    assert finding.remedy == "Run: pip install 'ray>=999' 'no-such-package'"


@pytest.mark.parametrize(
    ("cuda", "gpus", "triton", "verdict", "remedy"),
    [
        (None, [], False, "problem", "built for CPUs"),
        ("13.0", [], False, "problem", "NVIDIA driver"),
        ("13.0", ["H100"] * 2, False, "problem", "triton"),
        ("13.0", ["H100"] * 2, True, "ok", ""),
    ],
)
def test_torch_must_see_the_drivers_gpus(cuda, gpus, triton, verdict, remedy):
    finding = software.judge_devices({"cuda": cuda, "gpus": gpus, "engine": False, "triton": triton}, driver_gpus=2)
    assert finding.verdict == verdict and remedy in finding.remedy
