"""What was stored with database version 2, queued requests included. `tests/fixtures/record.py` made it."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import msgpack
import pytest
import sqlalchemy as sa
import torch
from alembic import command, config

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients import Client
from pissa_serve.clients.errors import AuthenticationError
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.records import database as databases
from tests.actors.pissa.jobs import load_adapted
from tests.fixtures.record import BATCH, CLIP_HIGH, KEY, LEARNING_RATE, PAUSE_REASON, REVOKED_KEY, ROLLOUTS, copy
from tests.pissa_server import Server
from tests.postgres import database_url

V2 = Path(__file__).parents[1] / "fixtures/v2"
FACTS = json.loads((V2 / "facts.json").read_text())
RESULTS = FACTS["results"]
ARTIFACT = V2 / "bucket/store/tenants/ann/init-jobs" / FACTS["job"]


def test_the_recorded_results_are_those_of_peft_and_adamw():
    model = load_adapted(ARTIFACT / "residual", ARTIFACT / "adapter")
    factors = [factor.requires_grad_() for name, factor in model.named_parameters() if "lora_" in name]
    optimizer = torch.optim.AdamW(factors, LEARNING_RATE, (0.9, 0.95), weight_decay=0)

    def logprobs(datum):
        logits = model(input_ids=torch.tensor([datum.tokens])).logits[0]
        return -torch.nn.functional.cross_entropy(logits, torch.tensor(datum.targets), reduction="none")

    def ppo(datum):
        ratio, advantages = (logprobs(datum) - torch.tensor(datum.logprobs)).exp(), torch.tensor(datum.advantages)
        gains = torch.minimum(ratio * advantages, ratio.clamp(0.8, CLIP_HIGH) * advantages)
        return -(torch.tensor(datum.weights) * gains).sum()

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    losses = [step(-logprobs(BATCH[0]).sum()) for _ in range(2)]
    losses += [step(sum(map(ppo, ROLLOUTS))), -logprobs(BATCH[0]).sum().item()]
    recorded = [RESULTS[name]["loss"] for name in ("first", "pending", "train_step", "forward")]
    assert recorded == pytest.approx(losses, rel=1e-5)


def load_version_2(settings):
    """The dump is SQLite's, so PostgreSQL gets version 2's tables and a copy of each row."""
    with closing(sqlite3.connect(settings.data_dir / "pissa.db")) as recorded:
        recorded.executescript((V2 / "pissa.sql").read_text("utf-8"))
        recorded.execute("UPDATE parts SET created = datetime('now')")  # a part is kept for only an hour
        recorded.commit()
    if settings.database_url is None:
        return
    source, target = sa.create_engine(f"sqlite:///{settings.data_dir}/pissa.db"), databases.Database(settings).engine
    options, tables = config.Config(), sa.MetaData()
    options.set_main_option("script_location", databases._MIGRATIONS)
    with source.connect() as reading, target.begin() as writing:
        options.attributes["connection"] = writing
        command.upgrade(options, "0002")
        tables.reflect(reading, only=lambda name, _: name != "alembic_version")
        for table in tables.sorted_tables:
            for row in reading.execute(table.select()).mappings():
                writing.execute(table.insert().values({name: as_stored(value) for name, value in row.items()}))
            if table.primary_key.columns.keys() == ["number"]:
                sequence = sa.func.pg_get_serial_sequence(table.name, "number")
                writing.execute(sa.select(sa.func.setval(sequence, sa.func.max(table.c.number))))
    source.dispose()
    target.dispose()
    (settings.data_dir / "pissa.db").unlink()


def as_stored(value):
    if isinstance(value, datetime):
        return value.replace(tzinfo=UTC)
    return sa.null() if value is None else value  # a JSON column would take None for JSON's null


def numbers_in(result):
    if isinstance(result, dict | list):
        items = [result[name] for name in sorted(result)] if isinstance(result, dict) else result
        return [number for item in items for number in numbers_in(item)]
    return [] if isinstance(result, str | None) else [result]


@pytest.fixture(scope="module")
def bucket(s3_client):
    s3_client.create_bucket(Bucket="pissa-v2")
    return "s3://pissa-v2"


@pytest.mark.records
def test_a_server_takes_up_the_database_and_runs_what_was_queued(tmp_path, bucket, database_kind):
    open_store(bucket).clear()
    copy(V2 / "bucket", bucket)
    (tmp_path / "data").mkdir()
    load_version_2(Settings(data_dir=tmp_path / "data", database_url=database_url(tmp_path, database_kind)))

    variables = {"PISSA_STORE": f"{bucket}/store", "PISSA_RESULT_SECONDS": 10**9, "PISSA_API_REPLICAS": 1}
    with Server(tmp_path, database=database_kind, **variables) as server:

        def future(future_id):
            for _ in range(8):
                answer = server.request("GET", f"/v1/futures/{future_id}?wait=30", KEY)
                if answer.json().get("status", "queued") != "queued":
                    return answer.json()
            raise AssertionError(answer.text)

        with pytest.raises(AuthenticationError):
            Client(server.url, REVOKED_KEY).list_pools()
        client = Client(server.url, KEY)
        job = client.submit_init(f"{bucket}/model", rank=2, alpha=4, ranks=1, idempotency_key="first")
        assert (job.id, job.info().status) == (FACTS["job"], "succeeded")
        downloaded = job.download(tmp_path / "copy") / "manifest.json"
        assert downloaded.read_bytes() == (ARTIFACT / "manifest.json").read_bytes()
        [info], [checkpoint], [pool] = client.list_adapters(), client.list_checkpoints(), client.list_pools()
        assert (info.id, info.name, info.step, info.metadata) == (FACTS["adapter"], "trained", 1, {"note": "é"})
        assert (checkpoint.id, checkpoint.name) == (FACTS["checkpoint"], "with-pending-gradient")
        assert [(pause.tenant, pause.reason) for pause in pool.paused] == [("ann", PAUSE_REASON)]

        server.admin.resume_tenant(FACTS["pool"], "ann")
        restored = client.create_adapter("tiny", checkpoint=checkpoint)
        assert restored.forward(BATCH).result().loss == pytest.approx(RESULTS["pending"]["loss"], rel=1e-5)
        for name, recorded in RESULTS.items():
            result = future(FACTS["futures"][name])["result"]
            kept = {field: result[field] for field in recorded}
            assert numbers_in(kept) == pytest.approx(numbers_in(recorded), rel=1e-5), name
        assert future(FACTS["futures"]["cancelled"])["error"]["code"] == "cancelled"
        assert [record.step for record in client.adapter(info.id).history()] == [1, 2, 3]

        body, binary = {"parts": {"batch": "uploaded", "count": 1}}, {"Content-Type": "application/msgpack"}
        sent = server.request("POST", f"/v1/adapters/{info.id}/forward", KEY, binary, content=msgpack.packb(body))
        assert future(sent.json()["id"])["result"]["loss"] == pytest.approx(RESULTS["forward"]["loss"], rel=1e-5)
