"""The next adapters come to the device during a pass."""

import pytest
import torch

from tests.actors.training.pool import assert_identical, batch, run_pool, spec
from tests.ranks import run_ranks
from tests.second_device import run_on_second_device
from tests.tiny_models import tiny_model

SIZE = 2 * 1024 * 4 * 5


def on_device(pool):
    return {name for name, tier in pool.heard["moved"].items() if tier == "device"}


def prefetching(pool):
    data = batch(0, (5,))
    for name in ("stored", "next", "later", "twin", "running", "idle"):
        pool.create(name, spec(targets=("q_proj",)))
    pool.evict("stored")
    expected = pool.backward("twin", data)
    pool.forward("running", data)
    pool.forward("idle", data)
    assert on_device(pool) == {"running", "idle"}

    results = pool.passes({"running": data}, prefetch=["nobody", "stored", "next", "later"])
    assert results == {"running": expected}
    assert on_device(pool) == {"running", "next"}
    assert pool.heard["moved"]["stored"] == "storage"
    assert pool.store.resident("next").tensors["weight"].is_cuda == torch.cuda.is_available()

    moves = pool.status().moves
    assert pool.backward("next", data) == expected
    pool.passes(dict.fromkeys(("running", "next"), data), backward=False, prefetch=["later"])
    for name in ("running", "next"):
        assert_identical(pool.state(name), pool.state("twin"))
    assert pool.status().moves == moves


@pytest.mark.parametrize(
    ("run", "layout"), [(run_ranks, {"tp": 2}), (run_on_second_device, {})], ids=["two ranks", "a card"]
)
def test_a_prefetch_pushes_out_only_idle_adapters_and_changes_no_result(run, layout, tmp_path):
    model = tiny_model("llama", num_hidden_layers=1)
    run_pool(model, tmp_path, prefetching, run=run, layout=layout, device_bytes=2 * SIZE)
