"""schemathesis against the native routes. For a longer run, set FUZZ_EXAMPLES and FUZZ_SEED.

It has a tenant's key on a server that allows no Hub name and no bucket, so no generated location is ever contacted.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from sqlalchemy import func, select

from pissa_serve.clients import Client
from pissa_serve.clients.errors import NotFoundError
from pissa_serve.service.records.tables import RequestRow
from tests.pissa_server import environment
from tests.tiny_models import tiny_model


@pytest.mark.timeout(3600)
def test_no_generated_request_gets_a_5xx(server, tmp_path):
    key = server.new_key().key
    client, model = Client(server.url, key), str(tiny_model("llama"))
    adapter = client.create_adapter(model, rank=2)
    job = client.submit_init(model, rank=2, ranks=1)
    job.cancel()
    saving = adapter.save()
    ids = {"job_id": job.id, "adapter_id": adapter.id, "future_id": saving.id, "checkpoint_id": saving.result().id}
    # Real ids take requests past the look-up. Those that delete, or could wait, keep generated ones.
    (tmp_path / "schemathesis.toml").write_text(
        '[[operations]]\ninclude-method = ["GET", "POST"]\n[operations.parameters]\n'
        + "".join(f'"path.{name}" = {json.dumps(value)}\n' for name, value in ids.items())
    )
    examples, seed = os.environ.get("FUZZ_EXAMPLES"), os.environ.get("FUZZ_SEED", "1")
    options = {
        "--include-path-regex": "^/v1/",
        "--exclude-method": "PUT",  # a part is MessagePack, which it cannot write; test_binary.py tries those
        "--header": f"Authorization: Bearer {key}",
        "--checks": "not_a_server_error",
        "--phases": "coverage,fuzzing,stateful" if examples else "fuzzing",
        "--max-examples": examples or "12",
        "--seed": seed,
        "--max-redirects": "0",
        "--request-timeout": "60",
        "--suppress-health-check": "all",
        "--generation-database": "none",
    }
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{server.url}/openapi.json"]
    command += [word for option in options.items() for word in option]
    run = subprocess.run(command, cwd=tmp_path, env=environment(no_proxy="127.0.0.1"), capture_output=True, text=True)
    print(run.stdout, run.stderr)
    assert run.returncode == 0
    with server.records() as session:  # some were valid, and were accepted
        assert session.scalar(select(func.count()).where(RequestRow.adapter == adapter.id)) > 2
    with suppress(NotFoundError):  # the run may have learnt its id from an answer, and deleted it
        adapter.delete()
    assert {pool.recoveries for pool in client.list_pools()} == {0}
