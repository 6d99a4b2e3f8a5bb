"""The job on real Ray. Ranks start slowly there, so one artifact meets every fault in turn."""

import psutil
import pytest
from ray._private.state import actors

from pissa_serve.actors.launch.init_job import run_job
from pissa_serve.clients.errors import JobCancelledError, RankError
from tests.actors.pissa.jobs import assert_reproduces, files_in, plan_for
from tests.ray_cluster import eventually, live_placement_groups
from tests.tiny_models import tiny_model


def kill_a_rank():
    """Asks this test's Ray, since the shared server's ranks may descend from this process too."""
    [pid, _] = [actor["Pid"] for actor in actors().values() if actor["State"] == "ALIVE"]
    psutil.Process(pid).kill()


def assert_nothing_published(output):
    eventually(lambda: not live_placement_groups())
    assert not any(name.endswith(("manifest.json", "config.json")) or "claim" in name for name in files_in(output))


def test_a_job_survives_a_cancel_and_a_dead_rank(ray_cluster, tmp_path):
    plan = plan_for(tiny_model("qwen3"), tmp_path, tp=2)
    seen = []
    with pytest.raises(JobCancelledError):
        run_job(plan, on_progress=seen.append, cancelled=live_placement_groups)
    assert_nothing_published(tmp_path)
    assert not files_in(tmp_path)

    def kill_when_writing_starts(progress):
        if (progress.stage, progress.done) == ("writing", 0):
            kill_a_rank()

    with pytest.raises(RankError, match="died"):
        run_job(plan, on_progress=kill_when_writing_starts)
    assert_nothing_published(tmp_path)
    shards = {path: path.stat().st_mtime_ns for path in tmp_path.glob("checkpoint/*")}
    assert len(shards) == 2

    seen.clear()
    manifest = run_job(plan, on_progress=seen.append)
    eventually(lambda: not live_placement_groups())
    assert {path: path.stat().st_mtime_ns for path in shards} == shards
    assert list(dict.fromkeys(progress.stage for progress in seen)) == list(manifest.seconds)
    assert [(p.done, p.total) for p in seen if p.stage == "decomposing"] == [(14, 14)]
    written = [p.done for p in seen if p.stage == "writing"]
    assert written == sorted(written) and written[-1] == sum(plan.weight_sizes().values())
    assert manifest.verification.mean_error <= 1e-4
    assert_reproduces(tiny_model("qwen3"), tmp_path)
