"""The SDK against a scripted server on loopback."""

import json
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from pissa_serve.clients import Client, errors
from pissa_serve.clients.sdk import flows
from pissa_serve.service.hosting.ports import free_port

HANG_UP = None
JOB = {"id": "job-1", "status": "queued", "tenant": "t", "model": "m", "rank": 1, "output": "o", "attempts": 0}
JOB |= {"created": "2026-01-01T00:00:00Z", "progress": None, "error": None, "started": None, "finished": None}


def refusal(status, code, retry_after="0"):
    return status, {"error": {"code": code, "message": "no"}}, retry_after


class Scripted(BaseHTTPRequestHandler):
    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.headers)
        if (step := self.server.script.pop(0)) is not HANG_UP:
            self.send_response_only(step[0])
            self.send_header("Retry-After", step[2])
            self.end_headers()
            self.wfile.write(json.dumps(step[1]).encode())

    do_GET = do_POST = answer


@pytest.fixture
def scripted(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Scripted) as server:
        server.seen, server.pauses = [], []
        monkeypatch.setattr(flows, "time", SimpleNamespace(sleep=server.pauses.append))
        server.client = Client(f"127.0.0.1:{server.server_port}", "tml-x")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_submission_is_resent_under_one_key_after_the_pauses_asked_for(scripted):
    date = formatdate(time.time() + 50, usegmt=True)
    busy = [refusal(429, "too_many_requests", "7"), refusal(503, "unavailable", date), (502, "a proxy's page", "soon")]
    scripted.script = [HANG_UP, *busy, (202, JOB, "0")]
    assert scripted.client.submit_init("m", rank=1).id == "job-1"
    assert len(scripted.seen) == 5
    assert len({headers["Idempotency-Key"] for headers in scripted.seen}) == 1
    assert scripted.pauses[1] == 7
    assert 20 < scripted.pauses[2] <= 50


@pytest.mark.parametrize(
    ("script", "kind"),
    [
        ([refusal(422, "bad_model")], errors.ModelError),
        ([refusal(500, "from_a_newer_server")], errors.PissaError),
        ([refusal(429, "too_many_requests", "3600")], errors.TooManyRequestsError),
        ([refusal(503, "unavailable")] * 5, errors.UnavailableError),
        ([(200, "not a job", "0")], errors.PissaError),
    ],
)
def test_an_error_keeps_its_type_and_retries_are_bounded(scripted, script, kind):
    scripted.script = list(script)
    with pytest.raises(errors.PissaError) as raised:
        scripted.client.init_job("job-1").info()
    assert type(raised.value) is kind
    assert len(scripted.seen) == len(script)


def test_a_call_that_may_have_taken_effect_is_not_resent(scripted):
    scripted.script = [HANG_UP]
    with pytest.raises(errors.UnavailableError):
        scripted.client.create_key("ann")
    assert len(scripted.seen) == 1


def test_waiting_outlasts_a_restart_but_not_a_wrong_address(scripted):
    scripted.script = [(200, JOB, "0"), *[HANG_UP] * 12, (200, JOB | {"status": "succeeded"}, "0")]
    assert scripted.client.init_job("job-1").wait().status == "succeeded"
    port = free_port()
    with pytest.raises(errors.UnavailableError, match=str(port)):
        Client(f"http://127.0.0.1:{port}", "tml-x").init_job("job-1").wait()


@pytest.mark.parametrize("name", ["../escaped", "/absolute", "a\\..\\..\\b", ""])
def test_a_manifest_cannot_send_a_download_outside_its_folder(scripted, tmp_path, name):
    manifest = {
        "created": JOB["created"],
        "source": {"model": "m", "revision": None, "model_type": "llama", "fingerprint": "f"},
        "settings": {"model": "m", "rank": 1},
        "files": {name: {"size": 0, "sha256": "0" * 64}},
    }
    scripted.script = [(200, manifest | {"layout": {}, "matrices": [], "verification": None, "seconds": {}}, "0")]
    with pytest.raises(errors.ArtifactError, match="outside"):
        scripted.client.init_job("job-1").download(tmp_path / "copy")
    assert list(tmp_path.iterdir()) == []
