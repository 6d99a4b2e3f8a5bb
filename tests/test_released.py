"""Programs written against a release keep working: every name, flag, route and setting of it is still there."""

import json
from pathlib import Path

import pytest

from tests.released import broken_promises, surface

RELEASED = json.loads((Path(__file__).parent / "released/0.1.0.json").read_text())


def test_everything_released_is_still_there():
    assert broken_promises(RELEASED, surface()) == []


@pytest.mark.parametrize(
    ("thing", "removed", "added", "breaks"),
    [
        ("pissa init", "--no-verify", None, True),
        ("actors.svd:top_triplets", "rank at 1", "rank at 2", True),
        ("clients:Client.submit_init", None, "needs idempotency_key", True),
        ("POST /v1/init-jobs", "body.dtype = 'float16'", None, True),
        ("POST /api/v1/create_model", None, "needs body.colour", True),
        ("settings", "pools.mixing", None, True),
        ("POST /v1/init-jobs", "needs body.rank", "body.colour", False),
        ("POST /v1/init-jobs", None, "needs body.colour.red", False),
    ],
)
def test_what_counts_as_a_break(thing, removed, added, breaks):
    facts = set(RELEASED[thing]) - {removed} | ({added} - {None})
    assert facts != set(RELEASED[thing])
    assert len(broken_promises(RELEASED, RELEASED | {thing: facts})) == breaks
