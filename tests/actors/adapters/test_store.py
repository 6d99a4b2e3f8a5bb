"""The store's tiers, budgets and failures."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

from pissa_serve.actors.adapters import tiers
from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, NotFoundError, StorageError, UnavailableError
from tests.actors.training.pool import assert_identical, batch, run_pool, spec
from tests.second_device import run_on_second_device
from tests.tiny_models import tiny_model

SPECS = [spec("lora", targets=("q_proj",)), spec("pissa", targets=("q_proj",)), spec("pissa", 12, targets=("o_proj",))]
SIZE = 2 * 1024 * 4 * 5
"""SPECS[0] on one rank: two regions of 1,024 fp32 numbers, in five buffers."""


def least_recently_used(pool):
    for name in "abcde":
        pool.create(name, SPECS[0])
    assert pool.status().tiers == {"a": "storage", "b": "host", "c": "host", "d": "device", "e": "device"}
    before = pool.status().moves
    address = pool.store.resident("d").tensors["weight"].data_ptr()
    for name in "eded":
        pool.train(name, batch(0))
    assert pool.status().moves == before
    assert pool.store.resident("d").tensors["weight"].data_ptr() == address
    pool.forward("b", batch(0))
    assert pool.status().tiers == {"a": "storage", "c": "storage", "e": "host", "d": "device", "b": "device"}
    assert pool.status().used_bytes == {"storage": 2 * SIZE, "host": SIZE, "device": 2 * SIZE}

    with pytest.raises(InvalidRequestError, match="lower rank"):
        pool.create("large", spec(rank=32))
    with pytest.raises(ConflictError):
        pool.create("a", SPECS[0])
    with pytest.raises(NotFoundError):
        pool.forward("nobody", batch(0))
    for name in "abcde":
        pool.delete(name)
    pool.store.spills.flush()
    assert not any(path.is_file() for path in (pool.scratch / "spill").rglob("*"))


def test_the_least_recently_used_leaves_and_residents_are_not_copied(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, least_recently_used, device_bytes=2 * SIZE, host_bytes=2 * SIZE)


def cached_decomposition(pool):
    """Of q_proj in two layers, at rank 64: four factors of 64×64."""
    cached = 4 * 64 * 64 * 4
    pool.create("first", SPECS[1])
    expected = pool.state("first")
    assert pool.status().used_bytes["host"] == pool.pissa.nbytes == cached
    pool.freeze("first", "sampler")
    assert pool.store.size("first") == SIZE // 20 * 32 and pool.store.size("sampler") == SIZE // 20 * 8
    for name in "abc":
        pool.create(name, SPECS[0])
    assert pool.pissa.nbytes == 0
    assert pool.status().tiers["sampler"] != "device"
    pool.create("second", SPECS[1])
    assert pool.pissa.nbytes == cached and pool.status().used_bytes["host"] <= 3 * SIZE
    assert_identical(pool.state("second"), expected)


def test_the_decomposition_and_samplers_are_counted_and_make_way(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, cached_decomposition, device_bytes=2 * SIZE, host_bytes=3 * SIZE)


def pinned_sizes(pool):
    for name in "ab":
        pool.create(name, spec(rank=12, targets=("q_proj", "up_proj")))
    assert all(tensor.is_pinned() for tensor in pool.store._entries["a"].state.tensors.values())
    return pool.status().used_bytes


def test_pinned_buffers_count_as_torch_rounds_them(tmp_path):
    buffer = 4 * 7168
    used = run_pool(tiny_model("llama"), tmp_path, pinned_sizes, run=run_on_second_device, device_bytes=5 * buffer)
    assert used == {"device": 5 * buffer, "host": 5 * 2**15}


def failing_moves(pool, function, fault, reported):
    for name in ("a", "twin", "b"):
        pool.create(name, SPECS[0])
    for name in ("a", "twin"):
        pool.train(name, batch(0))
        pool.backward(name, batch(1))
    pool.forward("b", batch(0))
    pool.store.spills.flush()
    real = getattr(tiers, function)

    def fail_on_one_rank(*args):
        result = real(*args)
        if dist.get_rank() == 1:
            raise fault
        return result

    with mock.patch.object(tiers, function, fail_on_one_rank), pytest.raises(reported):
        if function == "spill":
            pool.evict("b")
        pool.optimize("a")
    seen = [None] * 2
    dist.all_gather_object(seen, pool.status())
    assert seen[0] == seen[1]
    with contextlib.suppress(StorageError):  # the attempt that began while the store still failed
        pool.store.spills.flush()
    for name in ("a", "twin"):
        assert pool.optimize(name).step == 2
    assert_identical(pool.state("a"), pool.state("twin"))


@pytest.mark.parametrize(
    ("function", "host_bytes", "fault", "reported"),
    [
        ("copy_tensors", 9 * SIZE, torch.OutOfMemoryError(), UnavailableError),
        ("spill", 0, StorageError("The disk is full."), StorageError),
        ("read_back", 0, StorageError("No answer."), StorageError),
    ],
    ids=["copy", "spill", "read"],
)
def test_a_move_that_fails_on_one_rank_loses_nothing(function, host_bytes, fault, reported, tmp_path):
    budgets = {"device_bytes": SIZE, "host_bytes": host_bytes}
    run_pool(tiny_model("llama"), tmp_path, failing_moves, function, fault, reported, layout={"tp": 2}, **budgets)


def damaged_state(pool):
    pool.create("a", SPECS[0])
    pool.create("b", SPECS[0])
    real = tiers.copy_tensors
    with (
        mock.patch.object(tiers, "copy_tensors", lambda *a: {k: t for k, t in real(*a).items() if k != "step"}),
        pytest.raises(AssertionError, match="step"),
    ):
        pool.forward("a", batch(0))
    pool.evict("a")
    [file] = (path for path in (pool.scratch / "spill").rglob("*") if path.is_file())
    file.write_bytes(b"\x01" + file.read_bytes()[1:])
    with pytest.raises(StorageError, match="has changed"):
        pool.forward("a", batch(0))


def test_a_missing_tensor_or_a_changed_object_is_noticed(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, damaged_state, device_bytes=SIZE)


def test_object_storage_can_be_s3(tmp_path, s3_bucket):
    budgets = {"device_bytes": SIZE, "host_bytes": 0, "spill": s3_bucket}
    fault = StorageError("No answer.")
    run_pool(tiny_model("llama"), tmp_path, failing_moves, "spill", fault, StorageError, layout={"tp": 2}, **budgets)


def any_history(pool):
    """Each adapter must equal its own history, replayed with no other adapter in between."""
    names, picks = itertools.count(), st.integers(0, 99)

    def act(name, action):
        return pool.optimize(name) if action is None else pool.backward(name, batch(action, (5,)))

    class Adapters(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.live, self.saved = {}, []

        def pick(self, number):
            return sorted(self.live)[number % len(self.live)]

        @rule(adapter=st.sampled_from(SPECS))
        def create(self, adapter):
            pool.create(name := str(next(names)), adapter)
            self.live[name] = (adapter, [])

        @precondition(lambda self: self.live)
        @rule(number=picks, action=st.none() | st.integers(0, 3))
        def train(self, number, action):
            act(self.pick(number), action)
            self.live[self.pick(number)][1].append(action)

        @precondition(lambda self: self.live)
        @rule(number=picks)
        def evict(self, number):
            pool.evict(self.pick(number))

        @precondition(lambda self: self.live)
        @rule(number=picks)
        def save(self, number):
            adapter, history = self.live[self.pick(number)]
            self.saved.append((pool.save(self.pick(number)), adapter, list(history)))

        @precondition(lambda self: self.saved)
        @rule(number=picks)
        def load(self, number):
            location, adapter, history = self.saved[number % len(self.saved)]
            pool.create(name := str(next(names)), adapter, FromCheckpoint(location))
            self.live[name] = (adapter, list(history))

        @precondition(lambda self: len(self.live) > 2)
        @rule(number=picks)
        def delete(self, number):
            self.check_and_delete(self.pick(number))

        @invariant()
        def within_budgets(self):
            status = pool.status()
            assert status.tiers.keys() == self.live.keys()
            assert max(status.used_bytes.get(tier, 0) for tier in ("device", "host")) <= 3 * SIZE

        def check_and_delete(self, name):
            adapter, history = self.live.pop(name)
            state = pool.state(name)
            pool.delete(name)
            pool.create(name, adapter)
            for action in history:
                act(name, action)
            assert_identical(state, pool.state(name))
            pool.delete(name)

        def teardown(self):
            for name in list(self.live):
                self.check_and_delete(name)

    quick = settings(max_examples=15, stateful_step_count=30, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(Adapters, settings=quick)
    return pool.status().moves


def test_any_history_of_create_train_evict_save_load_and_delete(tmp_path):
    moves = run_pool(tiny_model("llama"), tmp_path, any_history, device_bytes=3 * SIZE, host_bytes=3 * SIZE)
    assert len(moves) == 5  # every move but from storage to host
