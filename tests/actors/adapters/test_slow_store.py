"""While the object store hangs, calls still return, and only the adapters that wait for it stand still."""

import threading
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from pissa_serve.actors.adapters import spills
from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.storage.folder_store import FolderStore
from pissa_serve.actors.training.calls import BeginCreate, BeginFetch, BeginSave, Delete, Poll, Status
from pissa_serve.clients.errors import ArtifactError, ConflictError, JobCancelledError, NotFoundError, StorageError
from tests.actors.training.pool import assert_identical, batch, read_state, run_pool, spec
from tests.tiny_models import tiny_model

SPEC = spec(targets=("q_proj",))
SIZE = 2 * 1024 * 4 * 5
"""On one rank, and on each of two."""
LAYOUTS = pytest.mark.parametrize("layout", [{}, {"tp": 2}], ids=["one rank", "two ranks"])


@contextmanager
def hanging(method, part, rank=-1, fault=None):
    """On one rank, by default the last, the store's method waits or fails for objects with `part` in their path."""
    real, released = getattr(FolderStore, method), threading.Event()

    def held(store, key, *args):
        if part in store.url(key) and dist.get_rank() == rank % dist.get_world_size():
            if fault:
                raise fault
            assert released.wait(120), "a call has waited for the store"
        return real(store, key, *args)

    with mock.patch.object(FolderStore, method, held):
        yield
    released.set()


def trained(pool, *names):
    """Gives the state that each of them has."""
    for name in names:
        pool.create(name, SPEC)
        pool.train(name, batch(0))
        pool.backward(name, batch(1))
    return pool.state(names[-1])


def spilled_files(pool):
    pool.store.spills.flush()
    dist.barrier()
    files = [path for path in (pool.scratch / "spill").rglob("*") if path.is_file()]
    dist.barrier()
    return files


def saves(pool):
    expected = trained(pool, "a", "b")
    for part in ("rank-", "checkpoint.json"):
        slow = pool.scratch / f"slow {part}"
        with hanging("_write", f"{slow}/{part}", rank=0):
            pool.ask(BeginSave("a", str(slow), True))
            with pytest.raises(ConflictError):
                pool.ask(BeginSave("a", str(slow), True))
            pool.train("a", batch(2))
            pool.save("b")
            pool.ask(Poll(0.05))
            assert not pool.heard["saved"] and not (slow / "checkpoint.json").exists()
        assert pool.hear("saved", str(slow)).step == expected["step"]
        assert_identical(read_state(slow), expected)
        expected = pool.state("a")
        with hanging("_write", part, 0, StorageError("The disk is full.")), pytest.raises(StorageError, match="full"):
            pool.save("a")


def creations(pool):
    expected, origin = trained(pool, "source"), FromCheckpoint(pool.save("source"))
    with hanging("read_into", origin.location):
        for name in ("copy", "unwanted"):
            pool.ask(BeginCreate(name, SPEC, origin))
        with pytest.raises(ConflictError):
            pool.ask(BeginCreate("copy", SPEC))
        pool.create("other", SPEC, FromCheckpoint(pool.save("source")))
        pool.train("other", batch(2))
        assert not pool.heard["created"]
        pool.ask(Delete("unwanted"))
        assert isinstance(pool.heard["created"].pop("unwanted"), JobCancelledError)
    pool.hear("created", "copy")
    assert pool.heard["moved"]["copy"] == "device"
    assert_identical(pool.state("copy"), expected)
    with pytest.raises(ArtifactError, match="settings"):
        pool.create("wrong", spec(rank=2), origin)
    assert not pool.heard["created"] and not {"wrong", "unwanted"} & pool.status().tiers.keys()

    with mock.patch.object(dist, "all_reduce", side_effect=AssertionError("a collective with no transfer pending")):
        pool.ask(Status())
        pool.ask(Poll(60))


def saves_and_creations(pool):
    saves(pool)
    creations(pool)


@LAYOUTS
def test_saves_and_creations_end_in_the_background(layout, tmp_path):
    run_pool(tiny_model("llama"), tmp_path, saves_and_creations, layout=layout)


def fetches(pool, arrives_in):
    expected = trained(pool, "a", "deleted", "needed", "other")
    for name in ("a", "deleted", "needed"):
        pool.evict(name)
    with hanging("read_into", "/spill/"):
        for name in ("a", "deleted", "other", "nobody"):
            pool.ask(BeginFetch(name))
        assert pool.heard["fetched"].pop("other") is None
        assert isinstance(pool.heard["fetched"].pop("nobody"), NotFoundError)
        pool.train("other", batch(2))
        with hanging("delete", "/spill/"):
            pool.ask(Delete("deleted"))
        assert not pool.heard["fetched"] and pool.heard["moved"]["a"] == "storage"
    pool.hear("fetched", "a")
    assert pool.heard["moved"]["a"] == arrives_in
    assert_identical(pool.state("a"), expected)

    with hanging("read_into", "/spill/", fault=StorageError("No answer.")):
        pool.ask(BeginFetch("needed"))
        with pytest.raises(StorageError, match="No answer"):
            pool.hear("fetched", "needed")
    with hanging("read_into", "/spill/"):
        pool.ask(BeginFetch("needed"))
    assert_identical(pool.state("needed"), expected)  # without waiting for the news
    pool.hear("fetched", "needed")
    assert not pool.heard["fetched"]
    for name in ("a", "needed", "other"):
        pool.ask(Delete(name))
    assert not spilled_files(pool)


def spills_behind(pool, in_memory):
    expected = trained(pool, *(f"early {number}" for number in range(in_memory)))
    with hanging("_write", "/spill/"):
        trained(pool, "late")
        assert pool.heard["moved"]["early 0"] == "storage" and not pool.can_swap
        pool.ask(BeginCreate("copy", SPEC, FromCheckpoint(pool.save("late"))))
        pool.ask(BeginFetch("early 0"))
        pool.train("late", batch(2))
        pool.ask(Poll(0.1))
        assert not pool.heard["created"] and not pool.heard["fetched"]  # each would push out one more
    pool.hear("created", "copy")
    pool.hear("fetched", "early 0")
    while not pool.can_swap:
        pool.ask(Poll(60))
    assert_identical(pool.state("early 0"), expected)

    pool.store.spills.flush()
    with mock.patch.object(spills, "RETRY_SECONDS", 0.01):
        with hanging("_write", "/spill/", fault=StorageError("The disk is full.")):
            pool.create("one more", SPEC)
            pool.ask(Poll(0.1))
            assert not pool.can_swap
            with pytest.raises(StorageError, match="full"):  # memory stays bounded for a caller that goes on anyway
                for number in range(4):
                    pool.create(f"too many {number}", SPEC)
        while not pool.can_swap:
            pool.ask(Poll(60))
    for name in ("copy", *(f"early {number}" for number in range(in_memory))):
        assert_identical(pool.state(name), expected)
    for name in pool.status().tiers:
        pool.ask(Delete(name))
    assert not spilled_files(pool)


def fetches_and_spills(pool, host_adapters):
    fetches(pool, "host" if host_adapters else "device")
    spills_behind(pool, 2 + host_adapters)


@LAYOUTS
@pytest.mark.parametrize("host_adapters", [0, 1])
def test_fetches_and_spills_end_in_the_background_and_lose_nothing(host_adapters, layout, tmp_path):
    budgets = {"device_bytes": 2 * SIZE, "host_bytes": host_adapters * SIZE}
    run_pool(tiny_model("llama"), tmp_path, fetches_and_spills, host_adapters, layout=layout, **budgets)
