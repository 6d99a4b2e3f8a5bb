"""Names in paths, shares and a proxy's prefix, on the real routes with the test in the place of the pool."""

from unittest import mock

import httpx
import pytest
from starlette.testclient import TestClient

from pissa_serve.clients import Client, Datum
from pissa_serve.clients.errors import ConflictError, NotFoundError
from pissa_serve.clients.schemas.adapters import AdapterRequest, Origin
from pissa_serve.clients.schemas.uploads import NEEDED
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.http import app as api
from pissa_serve.service.operations.origins import locate
from pissa_serve.service.records.tables import CheckpointRow, PoolRow, new_id
from pissa_serve.service.records.tinker_tables import RUN_LABEL
from tests.service.operations.conftest import ANN, NEXT
from tests.tiny_models import tiny_model

ODD_NAMES = ["team", "team/history", "team/files/x", "/team/", "a?b#c", "100%", "a%2Fb", "a/b", "..", "é @ one"]
PROXIED = {"X-Forwarded-Proto": "https", "X-Forwarded-Prefix": "/team/pissa/"}


@pytest.fixture
def http(replica):
    """Sends with ann's key."""
    replica.coordinators.tiers = lambda *_: {}
    settings = Settings(data_dir=replica.settings.data_dir, database_url=replica.settings.database_url, api_key="tml-x")
    with mock.patch.multiple(
        api, Planner=mock.DEFAULT, RayJobs=mock.DEFAULT, Coordinators=lambda _: replica.coordinators
    ):
        app = api.build_app(settings)
    app.state.services.keys.create("bob")
    yield TestClient(app, headers={"Authorization": f"Bearer {app.state.services.keys.create('ann').key}"})
    app.state.services.database.engine.dispose()


@pytest.fixture
def ann(http):
    def forward(request):
        answer = http.request(
            request.method, request.url.raw_path.decode(), content=request.content, headers=sent(request)
        )
        return httpx.Response(answer.status_code, headers=answer.headers.multi_items(), content=answer.content)

    def sent(request):
        return {name: value for name, value in request.headers.items() if name != "authorization"}

    with Client("http://127.0.0.1", "unused") as client:
        client._transport.http._transport = httpx.MockTransport(forward)
        yield client


def saved(replica, adapter="a", name=None, format="training", labels=None):
    shape = {"settings": {"rank": 2}, "init": "lora", "dtype": "float32", "optimizer": False, "renewed": False}
    row = CheckpointRow(id=new_id("checkpoint"), tenant="ann", adapter=adapter, name=name, format=format, **shape)
    row.labels, row.files = labels or {}, {"file": {"size": 1, "sha256": "0" * 64}}
    row.pool, row.location = replica.column(PoolRow.id)[0], f"store://tenants/ann/checkpoints/{row.id}"
    with replica.database.transaction() as session:
        session.add(row)
    return row.id


def test_any_name_stands_in_a_path(replica, ann):
    requests = [AdapterRequest(model=str(tiny_model("llama")), rank=2, name=name) for name in ODD_NAMES]
    made = {request.name: replica.adapters.create(ANN, request, NEXT).adapter for request in requests}
    for name, adapter_id in made.items():
        adapter, checkpoint = ann.adapter(name), saved(replica, adapter_id, name)
        assert (adapter.info().id, adapter.history()) == (adapter_id, ())
        adapter.forward([Datum(tokens=[1], targets=[2])])
        assert adapter.info().next_seq == 2
        reference = f"{name}@{name}"
        assert ann.checkpoint(reference).id == ann.share(reference, "bob").record == checkpoint
        ann.unshare(reference, "bob")
        assert ann.delete_checkpoint(reference).id == checkpoint


def test_a_relative_folder_with_an_at_sign_is_a_folder_unless_a_checkpoint_has_that_name(
    replica, tmp_path, monkeypatch
):
    def located(principal):
        return locate(replica.settings, replica.database, principal, Origin(checkpoint="mine@best")).location

    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotFoundError, match="no checkpoint 'mine@best'"):
        located(Principal(ADMIN))
    (tmp_path / "mine@best").mkdir()
    assert located(Principal(ADMIN)) == str(tmp_path / "mine@best")
    checkpoint = saved(replica, "mine", "best")
    assert located(ANN).endswith(checkpoint)


def test_taking_a_share_back_fails_where_it_would_only_seem_to_work(replica, ann):
    ann.share(checkpoint := saved(replica), "*")
    with pytest.raises(NotFoundError, match="no tenant 'bbo'"):
        ann.unshare(checkpoint, "bbo")
    with pytest.raises(ConflictError, match="bob can still read it"):
        ann.unshare(checkpoint, "bob")
    for reader in ("*", "*", "bob"):
        ann.unshare(checkpoint, reader)
    assert ann.list_shares() == []


def test_a_full_store_names_the_uploads_that_fill_it(http):
    def announce(size):
        return http.post("/v1/uploads", json={"files": {name: {"size": size, "sha256": "0" * 64} for name in NEEDED}})

    http.patch("/v1/tenants/ann", json={"max_stored_bytes": 100}, headers={"Authorization": "Bearer tml-x"})
    assert "Uploads" not in announce(51).text
    announce(40).raise_for_status()
    assert "Uploads take 80 bytes until they expire" in announce(20).text


def test_the_addresses_that_the_server_gives_out_have_the_proxys_prefix(replica, http):
    outside = "https://testserver/team/pissa"
    assert "'/team/pissa/openapi.json'" in http.get("/docs", headers=PROXIED).text
    assert http.get("/openapi.json", headers=PROXIED).json()["servers"] == [{"url": "/team/pissa"}]
    assert "servers" not in http.get("/openapi.json").json()
    moved = http.get("/v1/usage/", headers=PROXIED, follow_redirects=False)
    assert moved.headers["Location"] == f"{outside}/v1/usage"

    run = "session-0123456789abcdef:train:0"
    saved(replica, name="final", format="peft", labels={RUN_LABEL: run})
    route = f"/api/v1/training_runs/{run}/checkpoints/external_weights/final/external_weights_urls"
    assert http.get(route, headers=PROXIED).json()["urls"]["file"].startswith(f"{outside}/downloads/")

    http.app.state.services.init_jobs._planner.estimate.return_value = mock.Mock(
        bytes_to_write=1, **{"layout.ranks": 1}
    )
    admin = PROXIED | {"Authorization": "Bearer tml-x"}
    job = http.post("/v1/init-jobs", json={"model": str(tiny_model("llama")), "rank": 2}, headers=admin)
    assert job.headers["Location"] == f"/team/pissa/v1/init-jobs/{job.json()['id']}"

    assert "<html" in http.get("/", headers=PROXIED).text
    assert "type" in http.get("/v1/models/none", headers=PROXIED).json()["error"], "OpenAI's shape"


def test_a_prefix_must_be_a_path_and_opens_no_route(http):
    for prefix in ("//example.org", "pissa", "/a'b", "/a?b"):
        assert "X-Forwarded-Prefix must be a path" in http.get("/docs", headers={"X-Forwarded-Prefix": prefix}).text
    keyless = {"Authorization": "", "X-Forwarded-Prefix": "/downloads"}
    assert http.get("/v1/usage", headers=keyless).status_code == 401
    assert http.get("/downloads/v1/usage", headers=keyless).status_code == 404
