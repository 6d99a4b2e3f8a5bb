"""Budgets that the ranks choose, as a server's callers see them."""

import pytest

from pissa_serve.clients.errors import ConflictError
from pissa_serve.clients.schemas.pools import PoolInfo, PoolRequest
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_chat_model


@pytest.fixture
def pool(server):
    return eventually(lambda: next((p for p in server.admin.list_pools() if p.name == "chat" and p.budgets), None))


def test_a_pool_reports_its_budgets_in_the_form_that_released_clients_read(server, pool):
    assert dict(pool.budgets) == pool.settings.model_dump(include=set(dict(pool.budgets)))
    settings = server.request("GET", f"/v1/pools/{pool.id}").json()["settings"]
    assert settings.keys() == PoolRequest.model_fields.keys() - {"kernels"}
    assert all(settings[name] == value for name, value in pool.budgets)
    chosen = pool.model_copy(update={"settings": pool.settings.model_copy(update={"kernels": "transformer-engine"})})
    assert PoolInfo.model_validate_json(chosen.model_dump_json()) == chosen


def test_starting_a_running_pool_again_agrees_with_open_budgets_and_with_those_in_use(server, pool):
    assert server.admin.start_pool(tiny_chat_model(), name="chat").id == pool.id
    assert server.admin.start_pool(**pool.settings.model_dump()).id == pool.id
    for other in ({"cache_tokens": 5}, {"kernels": "transformer-engine"}):
        with pytest.raises(ConflictError, match="other settings"):
            server.admin.start_pool(tiny_chat_model(), name="chat", **other)


def test_256_samples_of_a_2000_token_prompt_are_accepted_on_the_defaults(server, pool):
    sampler = server.admin.sampler(pool.name)
    settings = {"num_samples": 256, "max_tokens": 2000, "seed": 0, "stop": tuple(range(128))}
    samples = sampler.sample([5, 6, 7, 8] * 500, **settings).result().samples
    assert [sample.stop_reason for sample in samples] == ["stop"] * 256
