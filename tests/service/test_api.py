"""The REST API of a real server, spoken to in plain HTTP."""

import gzip
import hashlib
import json
import re
import stat
from contextlib import suppress

import httpx
import psutil
import pytest

from pissa_serve.clients import Client
from pissa_serve.clients.errors import AuthenticationError, ForbiddenError, InvalidRequestError, LayoutError
from pissa_serve.service.hosting.ports import free_port
from tests.pissa_server import pissa
from tests.postgres import PASSWORD
from tests.s3 import SECRET_KEY
from tests.tiny_models import tiny_model

JOBS = "/v1/init-jobs"


def problem(response):
    assert set(response.json()) == {"error"}
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.records
def test_a_job_is_served_from_submission_to_download(server, finished_job):
    job, key = finished_job
    info = server.request("GET", f"{JOBS}/{job.id}", key).json()
    assert (info["status"], info["tenant"], info["attempts"], info["progress"]) == ("succeeded", "alice", 1, None)
    assert info["output"] == f"{server.data_dir}/store/tenants/alice/init-jobs/{job.id}"
    assert "Verifying" in server.request("GET", f"{JOBS}/{job.id}/logs", key).text
    manifest = server.request("GET", f"{JOBS}/{job.id}/manifest", key).json()
    assert manifest["layout"]["tp"] == 2
    assert manifest["verification"]["mean_error"] < 1e-4

    name = "adapter/adapter_model.safetensors"
    whole = server.request("GET", f"{JOBS}/{job.id}/files/{name}", key).content
    assert hashlib.sha256(whole).hexdigest() == manifest["files"][name]["sha256"]
    for span, expected in {"3-9": whole[3:10], "-5": whole[-5:], "100-": whole[100:], "9-99999999": whole[9:]}.items():
        part = server.request("GET", f"{JOBS}/{job.id}/files/{name}", key, {"Range": f"bytes={span}"})
        assert (part.status_code, part.content) == (206, expected)
    beyond = server.request("GET", f"{JOBS}/{job.id}/files/{name}", key, {"Range": f"bytes={len(whole)}-"})
    assert problem(beyond) == (416, "invalid_request")
    for path in ("adapter", "%2E%2E/" * 5 + "admin.key", "a%00b"):
        assert problem(server.request("GET", f"{JOBS}/{job.id}/files/{path}", key)) == (404, "not_found")
    assert server.request("POST", f"{JOBS}/{job.id}/cancel", key).json()["status"] == "succeeded"


@pytest.mark.records
def test_a_repeated_idempotency_key_gives_the_first_job(server, finished_job):
    job, key = finished_job
    body, headers = {"model": str(tiny_model("llama")), "tp": 2, "rank": 4}, {"Idempotency-Key": "first"}
    again = server.request("POST", JOBS, key, headers, json=body)
    assert (again.status_code, again.json()["id"], again.headers["Location"]) == (202, job.id, f"{JOBS}/{job.id}")
    assert problem(server.request("POST", JOBS, key, headers, json=body | {"rank": 5})) == (409, "conflict")
    other = server.request("POST", JOBS, server.new_key().key, headers, json=body).json()["id"]
    server.admin.init_job(other).cancel()
    assert other != job.id


@pytest.mark.parametrize(
    ("change", "code", "named"),
    [
        ({"model": "/no/such/model"}, "bad_model", "/no/such/model"),
        ({"model": "~/model"}, "invalid_request", "absolute"),
        ({"rank": 5000}, "invalid_request", "_proj"),
        ({"rank": 0}, "invalid_request", "rank"),
        ({"tp": 3}, "bad_layout", "3"),
        ({"ranks": 4096}, "bad_layout", "4096"),
        ({"rnak": 1}, "invalid_request", "rnak"),
        ({"model": "\ud800"}, "invalid_request", "model"),
        ({"alpha": float("nan")}, "invalid_request", "alpha"),
        ({"output": "/dev/null/below"}, "storage", "/dev/null"),
    ],
)
def test_a_bad_job_is_refused_at_once_by_name(server, change, code, named):
    before = server.admin.list_init_jobs(limit=1).jobs
    body = json.dumps({"model": str(tiny_model("llama")), "rank": 2} | change)
    for route in (JOBS, f"{JOBS}/dry-run"):
        error = server.request("POST", route, headers={"Content-Type": "application/json"}, content=body).json()[
            "error"
        ]
        assert error["code"] == code
        assert named in error["message"]
    assert [job.id for job in server.admin.list_init_jobs(limit=1).jobs] == [job.id for job in before]


@pytest.mark.records
def test_every_failure_has_the_same_form(server):
    def post(content):
        return problem(server.request("POST", JOBS, headers={"Content-Type": "application/json"}, content=content))

    assert post("{") == post("") == post("[]") == (422, "invalid_request")
    assert post(b"\xff\xfe\xfd") == post('{"rank": %s}' % ("9" * 5000)) == (422, "invalid_request")
    assert post(b" " * (16 * 2**20 + 1)) == post(iter([b" " * 2**20] * 17)) == (413, "too_large")
    assert problem(server.request("GET", "/v1/nothing")) == (404, "not_found")
    assert problem(server.request("GET", f"{JOBS}/a%00b")) == (404, "not_found")
    assert problem(server.request("PUT", JOBS)) == (405, "invalid_request")
    assert problem(server.request("GET", f"{JOBS}?limit=0")) == (422, "invalid_request")


@pytest.mark.parametrize("depth", [50, 400, 900, 10**6])
def test_deep_json_is_refused(server, depth):
    for nest in ("[" * depth + "]" * depth, '{"a":' * depth + "1" + "}" * depth):
        for route, field in ((JOBS, "targets"), ("/v1/adapters", "metadata"), ("/v1/samples", "prompt")):
            body = f'{{"model": "chat", "{field}": {nest}}}'
            answer = server.request("POST", route, headers={"Content-Type": "application/json"}, content=body)
            assert problem(answer) == (422, "invalid_request")
            assert ("nested" if depth > 1000 else field) in answer.text


def test_a_broken_rule_between_fields_is_named(server):
    answer = server.request("POST", "/v1/adapters", json={"model": "chat"})
    assert problem(answer) == (422, "invalid_request") and "give a rank" in answer.text


def test_a_flood_of_keys_is_refused_as_one_fault(server):
    flood = dict.fromkeys(map(str, range(100_000)), 0)
    for body, where in ((flood, ""), ({"model": "chat", "rank": 2, "metadata": flood}, "metadata: ")):
        answer = server.request("POST", "/v1/adapters", json=body)
        assert answer.status_code == 422
        assert re.fullmatch(f"{where}[^;]*100,000 keys[^;]*", answer.json()["error"]["message"])


def test_a_compressed_body_is_refused_unread(server):
    body, headers = b'{"tenant": "packed"}', {"Content-Type": "application/json"}
    for encoding in ("gzip", "ZSTD", "identity, br"):
        answer = server.request(
            "POST", "/v1/keys", headers=headers | {"Content-Encoding": encoding}, content=gzip.compress(body)
        )
        assert (problem(answer), answer.headers["Accept-Encoding"]) == ((415, "invalid_request"), "identity")
    assert server.request("POST", "/v1/keys", None, headers | {"Content-Encoding": "Identity"}, content=body).is_success


def test_a_tenant_reaches_only_what_the_operator_lists(server, finished_job):
    theirs = finished_job[0].info().output
    bob, model = Client(server.url, server.new_key("bob").key), tiny_model("llama")
    assert bob.estimate_init(model, rank=2, output=server.folder / "outputs/bob/run").bytes_to_write > 0
    for settings in (
        {"model": f"{theirs}/residual"},
        {"model": "some/hub-model"},
        {"model": model, "output": server.folder / "outputs/bob/../alice"},
    ):
        for call in (bob.submit_init, bob.estimate_init):
            with pytest.raises(ForbiddenError, match="bob may not"):
                call(rank=2, **settings)
    assert Client(server.url, finished_job[1]).estimate_init(f"{theirs}/residual", rank=2).matrices


@pytest.mark.records
def test_keys_are_made_listed_and_revoked(server):
    made = server.pissa("keys", "create", "carol")
    key, key_id = made.stdout.strip(), re.search(r"key-\w+", made.stderr)[0]
    assert key.startswith("tml-")
    assert Client(server.url, key).list_init_jobs().jobs == ()
    listing = server.pissa("keys", "list").stdout
    assert re.search(rf"{key_id} +carol", listing)
    assert server.pissa("keys", "revoke", key_id).returncode == 0
    with pytest.raises(AuthenticationError, match="revoked"):
        Client(server.url, key).list_init_jobs()
    for name in ("admin", "../x", "Carol"):
        with pytest.raises(InvalidRequestError):
            server.admin.create_key(name)

    assert stat.S_IMODE((server.data_dir / "admin.key").stat().st_mode) == 0o600


@pytest.mark.records
def test_a_key_in_use_stops_working_on_every_replica_when_its_revocation_returns(server):
    key = server.new_key()

    def statuses():
        return {server.request("GET", "/v1/adapters", key.key).status_code for _ in range(8)}

    assert statuses() == {200}
    server.admin.revoke_key(key.id)
    assert statuses() == {401}


@pytest.mark.records
def test_no_secret_is_in_an_answer_a_log_or_a_stored_file(server, finished_job):
    job, key = finished_job
    secrets = [key, server.key, SECRET_KEY, *([PASSWORD] if server.database_url else [])]
    pattern = re.compile("|".join(map(re.escape, secrets)).encode())
    for secret in secrets:  # as if pasted into the wrong place
        refusals = [
            server.request("POST", JOBS, key, json={"model": f"/models/{secret}", "rank": 2}),
            server.request("POST", JOBS, json={"model": f"/models/{secret}", "rank": 2}),
            server.request("POST", JOBS, key, json={"model": "m", "rank": secret, secret: 1}),
            server.request("GET", f"/v1/adapters/{secret}", key),
            server.request("GET", JOBS, f"{secret}x"),
        ]
        assert all(refusal.is_client_error and not pattern.search(refusal.content) for refusal in refusals)
    assert not pattern.search(job.logs().encode() + server.request("GET", "/v1/pools").content)
    for path in [*server.folder.rglob("*"), *server.ray_folder().glob("session_latest/logs/**/*")]:
        if path.is_file() and path.name != "admin.key":
            assert not pattern.search(path.read_bytes()), path
    for process in server.processes("ray::"):
        assert not {"PISSA_API_KEY", "PISSA_DATABASE_URL"} & process.environ().keys()


def test_the_api_process_has_no_torch_even_after_planning_a_model_that_needs_it(server):
    assert server.admin.estimate_init(tiny_model("gpt_neox"), rank=2).matrices
    with pytest.raises(LayoutError, match="runs through transformers"):
        server.admin.start_pool(tiny_model("gpt_neox"), tp=2)

    def has_torch(title):
        processes = server.processes(title)
        assert processes
        return any("libtorch" in region.path for process in processes for region in process.memory_maps())

    assert has_torch("ray::PlanningActor")
    assert not has_torch("ray::ServeReplica")
    assert not has_torch("pissa serve")


def test_every_listener_is_on_loopback_and_the_jobs_api_wants_rays_token(server):
    def listeners(containing=""):
        found = []
        for process in server.processes(containing):
            with suppress(psutil.NoSuchProcess):  # a job's, which has just ended
                found += process.net_connections()
        return [link.laddr for link in found if link.status == "LISTEN"]

    assert len(listeners("ray::ServeReplica")) >= 2
    assert {address.ip.removeprefix("::ffff:") for address in listeners()} == {"127.0.0.1"}
    log = (server.ray_folder() / "session_latest/logs/dashboard.log").read_text()
    port = int(re.search(r"http address: 127\.0\.0\.1:(\d+)", log)[1])
    assert port in {address.port for address in listeners()}
    assert httpx.get(f"http://127.0.0.1:{port}/api/jobs/", trust_env=False).status_code == 401


def test_a_taken_port_or_data_folder_is_refused_by_name(server, tmp_path):
    port = pissa("serve", "--port", server.port, "--data-dir", tmp_path)
    folder = pissa("serve", "--port", free_port(), "--data-dir", server.data_dir)
    assert (port.returncode, folder.returncode) == (1, 1)
    assert port.stderr.startswith(f"Error: Cannot listen on port {server.port}")
    assert folder.stderr.startswith(f"Error: Another server is using the data folder {server.data_dir}")
