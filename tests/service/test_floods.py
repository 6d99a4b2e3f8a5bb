"""Half a million values in every field of every request. The schemas are tried under a cap on CPU time and memory."""

import json
import resource
import subprocess
import sys

import pytest
from pydantic import ValidationError

from pissa_serve.clients.schemas import adapters, checkpoints, columns, futures, init, keys, sampling  # noqa: F401
from pissa_serve.clients.schemas.base import Schema
from pissa_serve.service.http.tinker import bodies  # noqa: F401

MANY = 500_000
CAPS = {resource.RLIMIT_CPU: 200, resource.RLIMIT_AS: 2**30}
"""One field that described each bad item took more than either."""


def schemas(base=Schema):
    """Those within a request too, since each is a Schema itself."""
    return {each for child in base.__subclasses__() for each in (child, *schemas(child))}


def arrays_in(node):
    """But for pairs, whose length is part of their type."""
    if isinstance(node, dict) and node.get("type") == "array" and "prefixItems" not in node:
        yield node
    for child in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from arrays_in(child)


def failures(schema, name, value):
    """What is said of this field. The others are left out, and so may be missing."""
    try:
        schema.model_validate({name: value})
    except ValidationError as error:
        return [each for each in error.errors(include_url=False) if each["type"] != "missing"]
    return []


def flood_every_field():
    floods = [[item] * MANY for item in (None, -1, "", {}, [])]
    floods += [dict.fromkeys(map(str, range(MANY))), "x" * 10 * MANY]
    fields = [(schema, field.alias or name) for schema in schemas() for name, field in schema.model_fields.items()]
    for schema, name in fields:
        for flood in floods:
            assert len(failures(schema, name, flood)) <= 10, (schema, name)
    print(len(fields))


def test_no_field_describes_a_flood_item_by_item():
    def cap():
        for kind, limit in CAPS.items():
            resource.setrlimit(kind, (limit, limit))

    code = f"import {__name__} as tests; tests.flood_every_field()"
    run = subprocess.run([sys.executable, "-c", code], preexec_fn=cap, capture_output=True, text=True)
    assert run.returncode == 0 and int(run.stdout) > 200, run.stderr


@pytest.mark.parametrize("schema", sorted(schemas(), key=lambda each: each.__name__), ids=lambda each: each.__name__)
def test_every_list_has_a_limit_that_is_checked_before_its_items(schema):
    for name, described in schema.model_json_schema().get("properties", {}).items():
        for array in arrays_in(described):
            found = failures(schema, name, [None] * (array["maxItems"] + 1))
            assert any(f"at most {array['maxItems']:,}" in each["msg"] for each in found), name
            assert not any(isinstance(step, int) for each in found for step in each["loc"]), name


def test_every_route_refuses_a_flood_in_each_of_its_fields(server):
    key, described = server.new_key().key, server.request("GET", "/openapi.json").json()
    flood, headers, tried = json.dumps([None] * MANY), {"Content-Type": "application/json"}, 0
    for path, methods in described["paths"].items():
        body = methods.get("post", {}).get("requestBody", {}).get("content", {}).get("application/json")
        for name in (
            described["components"]["schemas"][body["schema"]["$ref"].split("/")[-1]]["properties"] if body else ()
        ):
            own_key = None if path in ("/v1/keys", "/v1/pools") else key
            answer = server.request("POST", path, own_key, headers, content=f'{{"{name}": {flood}}}')
            status = 400 if path.endswith("completions") else 422  # as OpenAI answers
            assert answer.status_code == status and len(answer.content) < 2000, (path, name)
            tried += 1
    assert tried > 100
    answer = server.request("POST", "/v1/samples", key, headers, content=json.dumps({"stop": [[]] * 3 * MANY}))
    assert answer.status_code == 413 and "lists and objects" in answer.text
