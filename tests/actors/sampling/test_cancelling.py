"""A cancelled request leaves its room to the others."""

import pytest

from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.clients.schemas.sampling import SampleRequest
from tests.actors.training.pool import from_first_rank, run_pool, spec
from tests.tiny_models import tiny_model


def filling_the_cache(name, tokens):
    return SampleWork(name, "a", SampleRequest(prompt=[3] * 50, max_tokens=tokens, ignore_eos=True), 0)


def cancelling(pool):
    pool.create("a", spec(), frozen=True)
    [alone] = from_first_rank(pool.sample([filling_the_cache("kept", 4)], 4)).values()
    works = [filling_the_cache("running", 14), filling_the_cache("waiting", 14), filling_the_cache("kept", 4)]
    assert not pool.sample(works, 5)
    pool.evict("a")
    assert not pool.sample([], 0, cancelled=["waiting", "running", "unknown"])
    assert pool.status().tiers == {"a": "storage"}
    assert from_first_rank(pool.sample([], 4)) == {"kept": alone}
    assert not pool.sample([], 20)


@pytest.mark.parametrize(("mixing", "layout"), [(True, {"tp": 2}), (False, {})], ids=str)
def test_running_and_waiting_requests_are_forgotten(mixing, layout, tmp_path):
    run_pool(tiny_model("llama"), tmp_path, cancelling, layout=layout, mixing=mixing, cache_tokens=64)
