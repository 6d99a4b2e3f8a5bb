"""Columns, parts, waits for many futures, cancels and pauses, in plain HTTP."""

from datetime import timedelta

import msgpack
import numpy as np
import pytest

from pissa_serve.clients import Client, Datum
from pissa_serve.clients.schemas.columns import Columns, Scores
from pissa_serve.service.records.tables import PauseRow, now
from tests.tiny_models import tiny_model

MSGPACK = "application/msgpack"
DATA = [{"tokens": [1, 2, 3], "targets": [2, 3, 4]}, {"tokens": [5], "targets": [6], "weights": [0.5]}]
COLUMNS = Columns.of(Datum(**datum) for datum in DATA).model_dump()


class Tenant:
    def __init__(self, server):
        self.server, self.key = server, server.new_key()
        self.client = Client(server.url, self.key.key)
        self.adapter = self.new_adapter()

    def new_adapter(self):
        return self.client.create_adapter(tiny_model("llama"), rank=2, seed=1)

    def request(self, method, path, headers=None, **options):
        return self.server.request(method, f"/v1{path}", self.key.key, headers, **options)

    def binary(self, method, path, body, headers=None):
        content = body if isinstance(body, bytes) else msgpack.packb(body)
        return self.request(method, path, {"Content-Type": MSGPACK} | (headers or {}), content=content)

    def send(self, route, body, headers=None):
        return self.binary("POST", f"/adapters/{self.adapter.id}/{route}", body, headers)

    def wait(self, *ids, binary=False):
        headers = {"Accept": MSGPACK} if binary else {}
        answer = self.request("POST", "/futures/wait", headers, json={"ids": ids, "wait": 30})
        return msgpack.unpackb(answer.content) if binary else answer.json()

    def result(self, answer):
        assert answer.status_code == 202, answer.text
        return self.request("GET", f"/futures/{answer.json()['id']}?wait=30").json()["result"]


@pytest.fixture
def tenant(server):
    made = Tenant(server)
    yield made
    made.adapter.delete()


@pytest.mark.records
def test_json_and_columns_give_the_same_results_in_either_form(tenant):
    twin, step = tenant.new_adapter(), {"learning_rate": 0.1}
    for route, settings in (("forward-backward", {}), ("train-step", step), ("forward", {"reference": True})):
        # One after the other: two requests in flight may share a pass, which rounds differently.
        as_json = tenant.request("POST", f"/adapters/{twin.id}/{route}", json={"data": DATA, **settings})
        expected = tenant.result(as_json)
        as_columns = tenant.send(route, {"columns": COLUMNS, **settings})
        result = tenant.result(as_columns)
        assert [len(row) for row in result["logprobs"]] == [3, 1] and result == expected
        assert (result.get("step"), result.get("passes")) == ((1, 2) if route == "train-step" else (None, None))

        receipt = as_columns.json() | {"status": "succeeded"}
        assert tenant.wait(receipt["id"]) == {"futures": [receipt | {"result": result}], "errors": {}}
        [future] = tenant.wait(receipt["id"], binary=True)["futures"]
        assert Scores(**future.pop("result")).as_lists().logprobs == result["logprobs"] and future == receipt
    brief = tenant.result(tenant.send("forward", {"columns": COLUMNS, "reference": True, "return_logprobs": False}))
    assert brief == {"loss": result["loss"], "logprobs": []}
    twin.delete()


@pytest.mark.records
def test_a_batch_of_a_million_tokens_is_one_request(server, tenant):
    """The tenant is paused, since the point is the door and not the training."""
    pool = pause(server, tenant)
    ids, floats = np.ones(256_000, "<i4").tobytes(), np.ones(256_000, "<f4").tobytes()
    part = {"offsets": np.arange(0, 256_001, 250, dtype="<i4").tobytes(), "tokens": ids, "targets": ids}
    part |= {"weights": floats, "logprobs": floats, "advantages": floats}
    assert {tenant.binary("PUT", f"/batches/big/parts/{number}", part).status_code for number in range(4)} == {204}
    body = {"parts": {"batch": "big", "count": 4}, "loss": "ppo", "learning_rate": 0.1}
    first, again = (tenant.send("train-step", body, {"Idempotency-Key": "big"}) for _ in range(2))
    assert (first.status_code, first.json()["seq"], again.json()) == (202, 1, first.json())
    assert "Part 0 of the batch big" in tenant.send("train-step", body).text

    cancelled = tenant.request("POST", f"/futures/{first.json()['id']}/cancel").json()
    assert (cancelled["status"], cancelled["error"]["code"]) == ("failed", "cancelled")
    server.request("DELETE", f"/v1/pools/{pool}/pauses/{tenant.key.tenant}")
    assert tenant.result(tenant.send("train-step", {"columns": COLUMNS, "learning_rate": 0.1}))["step"] == 1
    assert tenant.wait(cancelled["id"])["futures"] == [cancelled | {"result": None}]


def test_parts_score_like_the_whole_and_can_be_dropped(tenant):
    for number, datum in enumerate(DATA):
        for name in ("kept", "dropped"):
            tenant.binary("PUT", f"/batches/{name}/parts/{number}", Columns.of([Datum(**datum)]).model_dump())
    assert tenant.request("DELETE", "/batches/dropped").status_code == 204
    assert tenant.send("forward", {"parts": {"batch": "dropped", "count": 2}}).status_code == 422
    joined = tenant.result(tenant.send("forward", {"parts": {"batch": "kept", "count": 2}}))
    assert joined == tenant.result(tenant.send("forward", {"columns": COLUMNS}))


def pause(server, tenant):
    [pool] = [pool.id for pool in tenant.client.list_pools() if pool.name != "chat" and pool.status != "stopped"]
    with server.records() as session:
        reason = "It kept restarting the pool."
        session.add(PauseRow(pool=pool, tenant=tenant.key.tenant, reason=reason, until=now() + timedelta(1)))
    return pool


@pytest.mark.records
def test_a_pause_is_shown_to_its_tenant_and_ended_by_the_administrator(server, tenant):
    pool, name = pause(server, tenant), tenant.key.tenant

    def paused(key):
        return [each["tenant"] for each in server.request("GET", f"/v1/pools/{pool}", key).json()["paused"]]

    assert (paused(tenant.key.key), paused(server.new_key().key), name in paused(None)) == ([name], [], True)
    held = tenant.send("forward?seq=2", {"columns": COLUMNS}).json()["id"]  # behind a gap, should the pool be late
    refusal = tenant.request("GET", f"/futures/{held}?wait=30")
    assert refusal.status_code == 503 and "It kept restarting the pool." in refusal.text
    assert tenant.wait(held, binary=True) == {"futures": [], "errors": {held: refusal.json()["error"]}}
    assert server.request("DELETE", f"/v1/pools/{pool}/pauses/{name}").json()["paused"] == []
    assert tenant.result(tenant.send("forward?seq=1", {"columns": COLUMNS}))


def test_a_wait_names_what_it_does_not_know(server, tenant):
    theirs = server.admin.sampler("chat").sample([1], max_tokens=1).id
    for binary in (False, True):
        answer = tenant.wait(theirs, "nothing", binary=binary)
        assert (answer["futures"], list(answer["errors"])) == ([], [theirs, "nothing"])
        assert {error["code"] for error in answer["errors"].values()} == {"not_found"}
    for body in (b"", b"[]", b'{"ids": []}', b'{"ids": ["a"], "wait": 31}', b"[" * 10**6):
        for accept in (MSGPACK, "*/*"):
            headers = {"Accept": accept, "Content-Type": "application/json"}
            assert tenant.request("POST", "/futures/wait", headers, content=body).status_code == 422, body[:30]
    headers = {"Content-Type": "application/json"}
    assert tenant.request("POST", "/futures/wait", headers, content=b'{"ids": ["\\ud800"]}').json()["errors"]


def tree(depth):
    return {str(key): tree(depth - 1) for key in range(10)} if depth else {}


BAD_BODIES = [
    (b"", "MessagePack"),
    (b"\xc1", "MessagePack"),
    (b'{"data": []}', "MessagePack"),
    (b"\x01", "one MessagePack map"),
    (b"\x81\x01\x01", "MessagePack"),
    (b"\x81\xa1\xff\x01", "MessagePack"),
    (b"\xdd\xff\xff\xff\xff", "max_array_len"),
    (b"\x81\xa1a" * 10**5 + b"\x01", "nested"),
    (tree(4), "more maps"),
    ({"columns": COLUMNS | {"tokens": [1, 2, 3, 5]}}, "columns as bin"),
    ({b"columns": COLUMNS}, "Keys should be strings"),
    ({}, "either columns or parts"),
    ({"columns": COLUMNS, "learning_rate": 1}, "learning_rate is not a known setting"),
    ({"columns": COLUMNS | {"targets": b"1234"}}, "targets has 4 bytes"),
    ({"columns": COLUMNS | {"tokens": b"\xff" * 16}}, "Datum 0"),
    ({"columns": COLUMNS, "loss": "ppo"}, "needs logprobs"),
    ({"parts": {"batch": "../a", "count": 1}}, "parts.batch"),
]


def test_a_bad_binary_request_is_refused_by_name(tenant):
    answers = [(tenant.send("forward", body), words) for body, words in BAD_BODIES] + [
        (tenant.send("forward?seq=0", {"columns": COLUMNS}), "seq"),
        (tenant.send("forward", {"columns": COLUMNS}, {"Idempotency-Key": "a b"}), "idempotency-key"),
        (tenant.binary("PUT", "/batches/a.b/parts/0", COLUMNS), "batch"),
        (tenant.binary("PUT", "/batches/a/parts/4096", COLUMNS), "number"),
        (tenant.binary("PUT", "/batches/a/parts/0", {}), "offsets is required"),
    ]
    for answer, words in answers:
        assert answer.status_code == 422 and words in answer.json()["error"]["message"], (words, answer.text)
    assert tenant.adapter.info().next_seq == 1


def test_answers_name_the_protocol_and_the_limit_on_bodies(server, tenant):
    large = tenant.send("forward", bytes(16 * 2**20 + 1))
    assert (large.status_code, large.headers["Pissa-Max-Body-Bytes"]) == (413, str(16 * 2**20))
    others = [tenant.request("GET", "/pools"), tenant.request("GET", "/nothing"), server.request("GET", "/v1/keys", "")]
    assert {answer.headers["Pissa-Protocol"] for answer in (large, *others)} == {"2"}
    described = server.request("GET", "/openapi.json").json()["paths"]["/v1/adapters/{adapter_id}/train-step"]
    assert described["post"]["requestBody"]["content"].keys() == {"application/json", MSGPACK}
