"""No route and no origin lets a tenant near another's things."""

from types import SimpleNamespace

import pytest

from pissa_serve.clients import Client, Datum
from pissa_serve.clients.errors import ForbiddenError, NotFoundError
from pissa_serve.clients.schemas.uploads import NEEDED
from pissa_serve.service.http.app import PUBLIC_PATHS
from tests.tiny_models import tiny_model

pytestmark = pytest.mark.records
DATUM = {"tokens": [1, 2], "targets": [2, 3]}
UPLOAD = {"files": {name: {"size": 1, "sha256": "0" * 64} for name in NEEDED}}
OWNED, LISTING, OWN, SHARED, ADMINS = "404", "an empty list", "refused for what it names", "200", "403"
ITS_OWN, BY_ID, OWN_NAMES = "only its own figures", "an error for each id", "a name of its own"
ROUTES = {
    "POST /v1/init-jobs": OWN,
    "POST /v1/init-jobs/dry-run": OWN,
    "GET /v1/init-jobs": LISTING,
    "GET /v1/init-jobs/{job_id}": OWNED,
    "GET /v1/init-jobs/{job_id}/logs": OWNED,
    "GET /v1/init-jobs/{job_id}/manifest": OWNED,
    "GET /v1/init-jobs/{job_id}/files/{path}": OWNED,
    "POST /v1/init-jobs/{job_id}/cancel": OWNED,
    "DELETE /v1/init-jobs/{job_id}": OWNED,
    "POST /v1/adapters": OWN,
    "GET /v1/adapters": LISTING,
    "GET /v1/adapters/{adapter_id}": OWNED,
    "GET /v1/adapters/{adapter_id}/history": OWNED,
    "POST /v1/adapters/{adapter_id}/forward": OWNED,
    "POST /v1/adapters/{adapter_id}/forward-backward": OWNED,
    "POST /v1/adapters/{adapter_id}/optim-step": OWNED,
    "POST /v1/adapters/{adapter_id}/train-step": OWNED,
    "POST /v1/adapters/{adapter_id}/missing-pass": OWNED,
    "POST /v1/adapters/{adapter_id}/save": OWNED,
    "POST /v1/adapters/{adapter_id}/load": OWNED,
    "DELETE /v1/adapters/{adapter_id}": OWNED,
    "GET /v1/futures/{future_id}": OWNED,
    "POST /v1/futures/wait": BY_ID,
    "POST /v1/futures/{future_id}/cancel": OWNED,
    "PUT /v1/batches/{batch}/parts/{number}": OWN_NAMES,
    "DELETE /v1/batches/{batch}": OWN_NAMES,
    "POST /v1/samples": OWN,
    "GET /v1/checkpoints": LISTING,
    "GET /v1/checkpoints/{checkpoint_id}": OWNED,
    "GET /v1/checkpoints/{checkpoint_id}/files/{path}": OWNED,
    "DELETE /v1/checkpoints/{checkpoint_id}": OWNED,
    "GET /v1/pools": SHARED,
    "GET /v1/pools/{pool_id}": SHARED,
    "POST /v1/pools": ADMINS,
    "DELETE /v1/pools/{pool_id}": ADMINS,
    "DELETE /v1/pools/{pool_id}/pauses/{tenant}": ADMINS,
    "GET /v1/usage": ITS_OWN,
    "GET /v1/tenants": ITS_OWN,
    "PATCH /v1/tenants/{tenant}": ADMINS,
    "GET /v1/shares": LISTING,
    "PUT /v1/shares/{record}/{reader}": OWNED,
    "DELETE /v1/shares/{record}/{reader}": OWNED,
    "POST /v1/uploads": SHARED,
    "PUT /v1/uploads/{upload_id}/files/{name}/{number}": OWNED,
    "POST /v1/uploads/{upload_id}/finish": OWNED,
    "DELETE /v1/uploads/{upload_id}": OWNED,
    "GET /v1/models": SHARED,
    "GET /v1/models/{model}": OWN,
    "POST /v1/completions": OWN,
    "POST /v1/chat/completions": OWN,
    "GET /v1/keys": ADMINS,
    "POST /v1/keys": ADMINS,
    "DELETE /v1/keys/{key_id}": ADMINS,
}
"""What another tenant gets from each route."""


@pytest.fixture(scope="module")
def alice(server, finished_job):
    job, key = finished_job
    client, model = Client(server.url, key), str(tiny_model("llama"))
    adapter = client.create_adapter(model, job=job)
    future = adapter.forward_backward([Datum(**DATUM)])
    checkpoint, export = adapter.save().result(), adapter.save(format="peft").result()
    upload = server.request("POST", "/v1/uploads", key, json=UPLOAD).json()["id"]
    client.share(export, server.new_key().tenant)
    yield SimpleNamespace(**locals())
    adapter.delete()


def body_for(route, alice):
    """One that the route would take from Alice."""
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in route else {"prompt": [1]}
    bodies = {
        "init-jobs": {"model": f"{alice.job.info().output}/residual", "rank": 2},
        "adapters": {"model": alice.model, "checkpoint": alice.checkpoint.id},
        "samples": {"model": alice.model, "checkpoint": alice.checkpoint.id, "prompt": [1], "max_tokens": 1},
        "forward": {"data": [DATUM]},
        "forward-backward": {"data": [DATUM]},
        "optim-step": {"learning_rate": 1},
        "train-step": {"data": [DATUM], "learning_rate": 1},
        "wait": {"ids": [alice.future.id]},
        "save": {},
        "load": {"checkpoint": alice.checkpoint.id},
        "pools": {"model": alice.model, "name": "another"},
        "uploads": UPLOAD,
        "completions": {"model": alice.checkpoint.id, **prompt},
        "keys": {"tenant": "alice"},
    }
    return bodies.get(route.removesuffix("/dry-run").rpartition("/")[2]) if route.startswith("POST") else None


def test_every_route_wants_a_key_and_hides_other_tenants_things(server, alice):
    paths = server.request("GET", "/openapi.json", "").json()["paths"]
    native = {f"{method.upper()} {path}" for path in paths for method in paths[path] if path.startswith("/v1/")}
    assert native == ROUTES.keys(), "say in ROUTES what another tenant gets from a new route"
    assert {server.request("GET", path, "").status_code for path in PUBLIC_PATHS} == {200}

    stranger, revoked = server.new_key(), server.new_key("alice")
    server.admin.revoke_key(revoked.id)
    ids = {"job_id": alice.job.id, "adapter_id": alice.adapter.id, "checkpoint_id": alice.checkpoint.id}
    ids |= {"future_id": alice.future.id, "pool_id": alice.client.list_pools()[0].id, "key_id": stranger.id}
    ids |= {"record": alice.checkpoint.id, "upload_id": alice.upload, "model": alice.adapter.id}
    unknown = {name: f"{value[:-16]}{'0' * 16}" for name, value in ids.items()}
    before = alice.adapter.info().next_seq
    for route, expected in ROUTES.items():
        method, template = route.split()
        file = "manifest.json" if "job" in route else "checkpoint.json"
        others = {"path": file, "batch": "b", "number": 0, "tenant": "alice", "reader": "*", "name": NEEDED[0]}
        path, body = template.format(**ids, **others), body_for(route, alice)
        for key in ("", "tml-wrong", revoked.key):
            assert server.request(method, path, key, json=body).status_code == 401, route
        answer = server.request(method, path, stranger.key, json=body)
        if expected == LISTING:
            assert list(answer.json().values()) == [[], None], route
        elif expected == ITS_OWN:
            assert [row["tenant"] for row in answer.json()["tenants"]] == [stranger.tenant]
        elif expected == BY_ID:
            assert (answer.json()["futures"], answer.json()["errors"][alice.future.id]["code"]) == ([], "not_found")
        elif expected == OWN_NAMES:  # that a name is each tenant's own is tested with the intake
            assert answer.status_code == (422 if method == "PUT" else 204)
        elif expected == OWN:
            assert answer.status_code == (403 if "init-jobs" in route else 404), route
        else:
            assert str(answer.status_code) == expected, route
        if expected == OWNED:  # the same words as for a thing that does not exist
            missing = server.request(method, template.format(**unknown, **others), stranger.key, json=body).text
            [name] = [name for name in ids if f"{{{name}}}" in template]
            assert answer.text.replace(ids[name], unknown[name]) == missing, route
        if method == "GET" and expected in (OWNED, LISTING):
            own = server.request(method, path, alice.key)
            assert own.status_code == 200 and own.content != answer.content, route
    for filters in ({"adapter": alice.adapter}, {"format": "training"}):
        assert Client(server.url, stranger.key).list_checkpoints(**filters) == []
    assert (alice.adapter.info().next_seq, alice.job.info().status) == (before, "succeeded")
    assert alice.client.checkpoint(alice.checkpoint.id) == alice.checkpoint


def test_another_tenants_weights_are_no_origin_and_no_sampler(server, alice):
    key = server.new_key()
    stranger, output = Client(server.url, key.key), alice.job.info().output
    own = stranger.create_adapter(alice.model, rank=4, init="pissa")
    home = server.data_dir / "store/tenants" / key.tenant
    by_id = [{"job": alice.job.id}, {"checkpoint": alice.checkpoint.id}, {"peft": alice.export.id}]
    places = [
        alice.checkpoint.location,
        alice.export.location,
        f"{output}/checkpoint",
        f"{home}/../alice/checkpoints/{alice.checkpoint.id}",
        f"{server.data_dir}/store/snapshots/alice/{alice.adapter.id}/a",
    ]
    by_place = [{kind: place} for kind in ("checkpoint", "peft") for place in places]
    for origins, kind in ((by_id, NotFoundError), (by_place, ForbiddenError)):
        for origin in origins:
            with pytest.raises(kind):
                stranger.create_adapter(alice.model, **origin)
            with pytest.raises(kind):
                own.load(**origin)
    for name in (alice.checkpoint.id, alice.checkpoint.location, alice.adapter.id):
        body = {"model": alice.model, "checkpoint": name[-200:], "prompt": [1], "max_tokens": 1}
        assert server.request("POST", "/v1/samples", key.key, json=body).status_code == 404
    with pytest.raises(ForbiddenError):
        stranger.submit_init(alice.model, rank=4, output=output)
    assert [info.id for info in stranger.list_adapters()] == [own.id]
    own.delete()
