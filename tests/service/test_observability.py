"""Usage, histories, metrics and the log, against what a client knows that it did."""

import json
import logging
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from safetensors.torch import load_file
from sqlalchemy import func, select

from pissa_serve.actors.training.orders import StoreStatus
from pissa_serve.clients import Client, Datum
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.base.logs import DailyFiles
from pissa_serve.service.pools import meters
from pissa_serve.service.records.tables import RequestRow
from tests.actors.training.pool import batch
from tests.ray_cluster import eventually
from tests.service.pools.training import train
from tests.tiny_models import tiny_model


def scrape(server, key):
    text = server.request("GET", "/metrics", key).text
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {(sample.name, *(sample.labels[name] for name in sorted(sample.labels))): sample.value for sample in samples}


@pytest.mark.records
def test_usage_and_metrics_count_what_succeeded_once(server, finished_job):
    key, model = server.new_key(), str(tiny_model("llama"))
    client = Client(server.url, key.key)
    adapter, before = client.create_adapter(model, rank=2), scrape(server, key.key)
    body = {"data": [datum.model_dump() for datum in batch(0, (10, 6))]}
    for _ in range(2):
        server.request("POST", f"/v1/adapters/{adapter.id}/forward-backward?seq=1", key.key, json=body)
    adapter.forward(batch(0, (32,))).result()
    with pytest.raises(InvalidRequestError):
        adapter.forward_backward([Datum(tokens=[1], targets=[2], weights=[1e300])]).result()
    client.sampler(model).sample([1, 2, 3], num_samples=2, max_tokens=4, ignore_eos=True).result()
    saved, after = adapter.save().result(), scrape(server, key.key)
    [shard] = Path(saved.location).glob("*.safetensors")
    reserved = sum(tensor.nbytes for name, tensor in load_file(shard).items() if not name.endswith("grad"))

    tokens = {"trained": 16, "forward": 32, "prompt": 3, "sampled": 8}
    [used] = client.usage().tenants
    with server.records() as session:
        counted = RequestRow.tenant == key.tenant, RequestRow.kind.in_(("forward_backward", "forward", "sample"))
        results = session.scalar(select(func.sum(func.length(RequestRow.result))).where(*counted))
    assert dict(used) == {f"{kind}_tokens": count for kind, count in tokens.items()} | {
        "tenant": key.tenant,
        "jobs": 0,
        "job_seconds": 0,
        "adapters": 1,
        "stored_bytes": saved.size + reserved,
        "result_bytes": results,
    }
    everyone = {row.tenant: row for row in server.admin.usage().tenants}
    assert everyone[key.tenant] == used and everyone["alice"].jobs >= 1
    job = finished_job[0].info()
    assert everyone["alice"].job_seconds >= (job.finished - job.started).total_seconds()
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    assert client.usage(since=tomorrow).tenants[0].trained_tokens == 0
    assert client.usage(until=tomorrow).tenants == (used,)

    def growth(*name):
        return after[name] - before[name]

    assert {kind: growth("pissa_tokens_total", kind, model) for kind in tokens} == tokens
    assert growth("pissa_queue_wait_seconds_count", model) == 4
    assert growth("pissa_batch_fill_ratio_sum", model) == pytest.approx((16 + 32 + 1) / 64)
    counts = (scraped["pissa_init_job_duration_seconds_count",] for scraped in (after, scrape(server, key.key)))
    assert 1 <= next(counts) <= sum(row.jobs for row in everyone.values()) <= next(counts)  # other tests' jobs may end
    assert (after["pissa_pool_ready", model], after["pissa_queued_requests", model]) == (1, 0)
    assert key.tenant not in str(after) and server.request("GET", "/metrics", "").status_code == 401
    dashboard = (Path(__file__).parents[2] / "deploy/grafana.json").read_text()
    assert set(re.findall(r"pissa_\w+", dashboard)) <= {name for name, *_ in after}


def test_swaps_keep_counting_when_the_ranks_are_rebuilt():
    def status(moves):
        return StoreStatus({"a": "host"}, {"host": 7}, {("device", "host"): moves}, {("device", "host"): 7 * moves})

    for before, after in [(meters.NO_STORE, status(2)), (status(2), status(3)), (meters.NO_STORE, status(1))]:
        meters.observe_store(before, after)
    value, move = meters.REGISTRY.get_sample_value, {"source": "device", "target": "host"}
    assert (value("pissa_swaps_total", move), value("pissa_swap_bytes_total", move)) == (4, 28)
    assert value("pissa_adapters", {"tier": "host"}) == 1


@pytest.mark.records
def test_a_history_holds_each_steps_loss_and_follows_a_load(server):
    adapter = Client(server.url, server.new_key().key).create_adapter(tiny_model("llama"), rank=2)
    masked = [Datum(tokens=[1, 2, 3], targets=[2, 3, 4], weights=[0, 2, 1])]
    plain = [Datum(tokens=[5, 6], targets=[6, 7])]
    first, (second, stepped) = adapter.forward_backward(masked), train(adapter, plain)
    saved = adapter.save().result()
    adapter.forward(masked)
    adapter.optim_step(1.0)
    passed, _ = train(adapter, plain)
    one, two = adapter.history()
    assert (one.step, one.grad_norm) == (1, stepped.grad_norm)
    assert (one.loss, two.step, two.loss) == pytest.approx(
        ((first.result().loss + second.loss) / 5, 2, passed.loss / 2)
    )

    adapter.forward_backward(plain)
    adapter.load(saved).result()
    assert adapter.history() == (one,)
    passed, _ = train(adapter, masked)
    assert [(each.step, each.loss) for each in adapter.history()] == [(1, one.loss), (2, passed.loss / 3)]


def test_the_log_leads_from_an_answer_to_its_tenant_and_its_failure(server):
    key = server.new_key()
    adapter = Client(server.url, key.key).create_adapter(tiny_model("llama"), rank=2)
    body = {"data": [{"tokens": [1], "targets": [2], "weights": [1e300]}]}
    answer = server.request("POST", f"/v1/adapters/{adapter.id}/forward", key.key, json=body)

    def lines():
        texts = [
            line for path in sorted(server.data_dir.glob("logs/*.jsonl")) for line in path.read_text().splitlines()
        ]
        found = [json.loads(text) for text in texts if answer.json()["id"] in text]
        return len(found) == 2 and sorted(found, key=lambda line: line["level"])

    accepted, failed = eventually(lines)
    assert (accepted["request"], accepted["status"]) == (answer.headers["X-Request-Id"], 202)
    assert (accepted["message"], accepted["adapter"]) == ("POST forward", adapter.id)
    assert accepted["tenant"] == failed["tenant"] == key.tenant and "not finite" in failed["message"]


def test_log_files_last_for_their_days(tmp_path):
    handler = DailyFiles(tmp_path, days=1)
    (tmp_path / "notes.jsonl").touch()
    for day in range(4):
        handler.emit(logging.makeLogRecord({"msg": "two\nlines", "levelname": "INFO", "created": 86_400 * day}))
    assert sorted(path.stem for path in tmp_path.iterdir()) == ["1970-01-03", "1970-01-04", "notes"]
    assert json.loads((tmp_path / "1970-01-04.jsonl").read_text())["message"] == "two\nlines"
