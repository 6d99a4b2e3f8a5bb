"""The log's payloads: what they hold, and how version 1's become today's. The JSON is as release 0.1.0 wrote it."""

import math
import sqlite3
from contextlib import closing
from pathlib import Path

import msgpack
import pytest
import sqlalchemy as sa
from alembic import command, config
from pydantic import BaseModel

from pissa_serve.clients import Columns, Datum, Loss
from pissa_serve.clients.schemas.adapters import AdapterInfo
from pissa_serve.clients.schemas.base import ADDED
from pissa_serve.clients.schemas.checkpoints import CheckpointInfo, SaveRequest
from pissa_serve.clients.schemas.columns import Scores
from pissa_serve.clients.schemas.sampling import SampleRequest, SampleResult
from pissa_serve.clients.schemas.training import PassResult, StepRequest, StepResult
from pissa_serve.service.records import database as databases
from pissa_serve.service.records.payloads import PAYLOADS, Frozen, Nothing, Pass, Sampling, Source, pack_payload
from pissa_serve.service.records.tables import AdapterRow, RequestRow

SEQUENCE = '"tokens":[1,2,3],"targets":[2,3,4]'
RL = f'"data":[{{{SEQUENCE},"logprobs":[-1.0,-0.5,-0.1],"advantages":[1.0,0.0,-1.0]}}]'
PLAIN = Datum(tokens=[1, 2, 3], targets=[2, 3, 4])
ROLLOUT = Columns.of([Datum(tokens=[1, 2, 3], targets=[2, 3, 4], logprobs=[-1, -0.5, -0.1], advantages=[1, 0, -1])])
FROZEN = Frozen(id="checkpoint-1", location="s3://b/c", dtype="float32", expert_dtype=None)
QUEUED = [
    ("create", '{"location":null,"peft":false,"optimizer":null}', Source()),
    ("load", '{"location":"s3://b/c","peft":false,"optimizer":false}', Source(location="s3://b/c", optimizer=False)),
    ("forward", f'{{"data":[{{{SEQUENCE}}}]}}', Pass.of(Columns.of([PLAIN]), Loss())),
    ("forward", f'{{"data":[{{{SEQUENCE}}}],"reference":true}}', Pass.of(Columns.of([PLAIN]), Loss(), reference=True)),
    (
        "forward_backward",
        f'{{"data":[{{{SEQUENCE}}},{{"tokens":[5],"targets":[6],"weights":[0.1]}}]}}',
        Pass.of(Columns.of([PLAIN, Datum(tokens=[5], targets=[6], weights=[0.1])]), Loss()),
    ),
    *(
        ("forward_backward", f'{{{RL},"loss":{loss}}}', Pass.of(ROLLOUT, Loss(**settings)))
        for loss, settings in [
            ('{"name":"importance_sampling"}', {"name": "importance_sampling"}),
            ('{"name":"ppo"}', {"name": "ppo", "clip_low": 0.8, "clip_high": 1.2}),
            ('{"name":"ppo","clip_high":1.5}', {"name": "ppo", "clip_low": 0.8, "clip_high": 1.5}),
            ('{"name":"cispo"}', {"name": "cispo", "clip_low": 0, "clip_high": 4}),
            ('{"name":"dro"}', {"name": "dro", "beta": 0.05}),
        ]
    ),
    ("optim_step", '{"learning_rate":1.0}', StepRequest(learning_rate=1, beta1=0.9, beta2=0.95, eps=1e-8)),
    ("optim_step", '{"learning_rate":0.0,"beta2":0.999}', StepRequest(learning_rate=0, beta2=0.999)),
    ("save", "{}", SaveRequest()),
    (
        "save",
        '{"format":"peft","name":"é","ttl_seconds":60.0,"metadata":{"a":"b"}}',
        SaveRequest(format="peft", name="é", ttl_seconds=60, metadata={"a": "b"}),
    ),
    (
        "sample",
        '{"request":{"prompt":[1],"num_samples":1,"max_tokens":null,"temperature":1.0,"top_k":null,"top_p":1.0,'
        '"seed":null,"stop":[2,"end"],"ignore_eos":false,"prompt_logprobs":false},"seed":9223372036854775807,'
        '"frozen":{"id":"checkpoint-1","location":"s3://b/c","dtype":"float32","expert_dtype":null}}',
        Sampling(request=SampleRequest(prompt=[1], stop=[2, "end"]), seed=2**63 - 1, frozen=FROZEN),
    ),
    ("delete", "{}", Nothing()),
    ("skip", "{}", Nothing()),
]
ENDED = [
    ("forward", '{"loss":1.5,"logprobs":[[-0.5,-0.10000000149011612],[-1.0]]}'),
    ("sample", '{"samples":[{"tokens":[1],"logprobs":[-1.0],"stop_reason":"stop"}],"prompt_logprobs":[null,-2.0]}'),
    ("skip", None),
    ("forward", '{"loss":null,"logprobs":[[null]]}'),
]
RESULTS = {"create": AdapterInfo, "optim_step": StepResult, "save": CheckpointInfo, "sample": SampleResult}
STORED_FIELDS = {
    Nothing: "",
    Source: "location peft optimizer start",
    Pass: "columns loss return_logprobs reference step",
    Columns: "offsets tokens targets weights logprobs advantages routing",
    Loss: "name clip_low clip_high beta",
    StepRequest: "learning_rate beta1 beta2 eps weight_decay grad_clip_norm strict",
    SaveRequest: "format name overwrite optimizer dtype expert_format ttl_seconds metadata engine",
    Sampling: "request seed frozen",
    SampleRequest: "prompt num_samples max_tokens temperature top_k top_p seed stop ignore_eos prompt_logprobs "
    "top_logprobs prompt_top_logprobs prompt_targets routing",
    Frozen: "id location dtype expert_dtype save",
}
"""Whoever changes one of these adds a migration that writes the new value into every kept payload, or marks it
`ADDED`, and then never changes its default."""


def test_a_payload_states_every_value_and_its_fields_are_those_that_are_stored():
    seen = set()

    def check(model, packed):
        seen.add(type(model))
        fields = type(model).model_fields
        assert list(fields) == STORED_FIELDS[type(model)].split()
        unused = [
            name for name, field in fields.items() if ADDED in field.metadata and getattr(model, name) == field.default
        ]
        assert list(packed) == [name for name in fields if name not in unused]
        if isinstance(model, Loss):
            assert model.settings.items() <= packed.items()
        for name, value in model:
            if isinstance(value, BaseModel):
                check(value, packed[name])

    step = Pass.of(ROLLOUT, Loss(name="ppo"), step=StepRequest(learning_rate=1))
    for payload in [step, *(payload for _, _, payload in QUEUED)]:
        check(payload, msgpack.unpackb(pack_payload(payload)))
    assert seen == STORED_FIELDS.keys() >= set(PAYLOADS.values())


def fill_version_1(engine):
    """The recorded adapter with its log, and after that QUEUED and ENDED. Gives the log."""
    options = config.Config()
    options.set_main_option("script_location", databases._MIGRATIONS)
    with closing(sqlite3.connect(":memory:")) as recorded, engine.begin() as connection:
        recorded.executescript((Path(__file__).parents[1] / "fixtures/v1/pissa.sql").read_text("utf-8"))
        options.attributes["connection"] = connection
        command.upgrade(options, "0001")
        source = sa.create_engine("sqlite://", creator=lambda: recorded).connect()
        tables, rows = sa.MetaData(), {}
        tables.reflect(source, only=["adapters", "points", "requests"])
        for name, table in tables.tables.items():
            rows[name] = [dict(row) for row in source.execute(table.select()).mappings()]
        source.close()
        blank = rows["requests"][0] | {"key": None, "crashes": 1, "payload": None, "result": None}
        added = [{"kind": kind, "status": "queued", "payload": text.encode()} for kind, text, _ in QUEUED]
        added += [{"kind": kind, "result": text and text.encode()} for kind, text in ENDED]
        for number, row in enumerate(added, 100):
            rows["requests"].append(blank | row | {"number": number, "seq": number, "id": f"request-{number}"})
        for name, table in tables.tables.items():
            connection.execute(table.insert(), rows[name])
    return rows["requests"]


@pytest.mark.records
def test_version_1s_log_is_migrated(settings):
    database = databases.Database(settings)
    before = fill_version_1(database.engine)
    database.migrate()
    with database.transaction() as session:
        after = session.scalars(sa.select(RequestRow).order_by(RequestRow.number)).all()
        assert [row.payload for row in after if row.status == "queued"] == [pack_payload(new) for *_, new in QUEUED]
        assert [row.payload is None for row in after] == [row["payload"] is None for row in before]
        adapter = session.scalars(sa.select(AdapterRow)).one()
    database.engine.dispose()
    assert (adapter.pending_passes, adapter.missing_pass) == (1, False)
    assert math.isnan(Scores(**msgpack.unpackb(after[-1].result)).as_lists().logprobs[0][0])
    for old, new in zip(before[:-1], after, strict=False):
        is_pass = new.kind.startswith("forward")
        assert (new.crashes, new.shared_crashes, new.digest) == (0, old["crashes"], "" if is_pass else old["digest"])
        if old["result"] is None:
            assert new.result is None
        elif is_pass:
            assert Scores(**msgpack.unpackb(new.result)).as_lists() == PassResult.model_validate_json(old["result"])
        else:
            assert RESULTS[new.kind](**msgpack.unpackb(new.result)) == RESULTS[new.kind].model_validate_json(
                old["result"]
            )
