"""The planner through thousands of arrivals, crashes, cancels and outages, with no Ray and no database."""

import pickle
import random
from collections import Counter

import pytest

from pissa_serve.clients.errors import RankError, StorageError
from pissa_serve.service.pools.planning.arrivals import begin_draining
from pissa_serve.service.pools.planning.planner import is_drained, next_call
from tests.service.pools.simulation.tenants import Tenant, check_as_if_alone
from tests.service.pools.simulation.world import World

ACTIONS = {"pass": 45, "step": 15, "sample": 12, "cancel": 10, "save": 8, "create": 3, "load": 3, "delete": 1}


class Crowd:
    """Four tenants who act at random. One hint in twenty is lost."""

    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        self.world = World(
            on_device=rng.choice([1, 3, 100]),
            on_host=rng.choice([0, 2, 100]),
            delay=lambda name: rng.choice([0.001, 0.01, 0.01, 0.05, 0.5]) if name else 0.001,
            mixing=rng.random() < 0.8,
            snapshot_requests=rng.choice([1, 5, 500]),
            idle_seconds=rng.choice([0.5, 600]),
        )
        self.tenants = [Tenant(self.world, name, lambda: rng.random() < 0.95) for name in "abcd"]
        self.saves, faultiness = [], rng.choice([0.01, 0.05, 0.2])
        self.world.store_fails = lambda: rng.random() < faultiness

    def act(self):
        rng, log = self.random, self.world.log
        tenant, [action] = rng.choice(self.tenants), rng.choices(list(ACTIONS), ACTIONS.values())
        own = [name for name, record in log.adapters.items() if record.tenant == tenant.name and not record.deleting]
        saved = [row for row in self.saves[-10:] if row.status == "succeeded"]
        save, poison, strict = rng.choice(saved or [None]), rng.random() < 0.005, rng.random() < 0.5
        if action == "create" or not own:
            tenant.create(rng.choice([save, None]))
        elif action == "pass":
            lengths = [rng.choice([1, 20, 64, 200]) for _ in range(rng.choice([1, 1, 2, 6]))]
            kind = rng.choice(["forward", "forward_backward", "forward_backward", "train_step"])
            tenant.run(rng.choice(own), kind, lengths, strict, poison)
        elif action == "step":
            tenant.step(rng.choice(own), strict)
        elif action == "sample":
            under_way = [row for row in self.saves[-3:] if row.status == "queued" and row.payload.format == "sampler"]
            tenant.sample(rng.choice([save, None, *under_way * 3]), rng.choice([1, 8, 40]), rng.choice([1, 8]), poison)
        elif action == "save":
            self.saves.append(tenant.save(rng.choice(own), rng.choice(["training", "sampler", "peft"]), poison))
        elif action == "load" and save:
            tenant.load(rng.choice(own), save)
        elif action == "delete":
            tenant.delete(rng.choice(own))
        elif action == "cancel" and log.open:
            tenant.cancel(rng.choice(list(log.open.values())))

    def cancel_unheard(self):
        """While a call runs, which the pool learns only at its commit."""
        if self.world.log.open and self.random.random() < 0.02:
            self.world.log.cancel(self.random.choice(list(self.world.log.open.values())))

    def run(self, actions):
        for _ in range(actions):
            self.act()
            self.world.crash_next |= self.random.random() < 0.02
            for _ in range(self.random.choice([0, 1, 4, 20])):
                self.world.advance(self.cancel_unheard)


@pytest.mark.parametrize("seed", range(12))
def test_whatever_happens_each_adapter_gets_the_results_of_running_alone(seed):
    crowd = Crowd(seed)
    crowd.run(1000)
    world, rows = crowd.world, crowd.world.log.rows.values()
    world.until(lambda: not world.log.open, most=200_000)

    for record in world.log.adapters.values():
        check_as_if_alone(world, record.rows)
    lone_crashes = Counter(blamed[0].id for blamed in world.crashes if len(blamed) == 1)
    for row in rows:
        assert not isinstance(row.result, StorageError), "a passing fault has failed acknowledged work"
        if isinstance(row.result, RankError) and not row.poison and row.logged.adapter:
            first = world.log.adapters[row.logged.adapter].rows[0]
            assert 2 in (lone_crashes[row.logged.id], lone_crashes[first.logged.id])
        elif isinstance(row.result, RankError) and not row.logged.adapter:
            assert lone_crashes[row.logged.id] == 2
        elif row.logged.kind == "sample" and row.status == "succeeded":
            frozen = row.payload.frozen
            assert row.result.samples[0].tokens == [world.begun[frozen.location].weights if frozen else 0]
    assert len(world.crashes) > 10 and sum(row.status == "succeeded" for row in rows) > 300

    end = world.now + 700
    world.until(lambda: world.now > end)
    pool = world.pool
    assert not (
        pool.requests or pool.queues or pool.copies or pool.writes or world.ranks.models or world.ranks.sampling
    )


@pytest.mark.parametrize("seed", range(3))
def test_deciding_changes_nothing(seed):
    crowd = Crowd(seed)
    for _ in range(100):
        crowd.run(2)
        pool, now = crowd.world.pool, crowd.world.now
        first, before = next_call(pool, now), pickle.dumps(pool)
        assert next_call(pool, now) == first and pickle.dumps(pool) == before


@pytest.mark.parametrize("seed", range(3))
def test_a_drained_pool_leaves_nothing_of_its_adapters_to_replay(seed):
    crowd = Crowd(seed)
    crowd.run(200)
    world = crowd.world
    world.crash_next, world.store_fails = False, lambda: False
    begin_draining(world.pool, world.now)
    world.until(lambda: is_drained(world.pool))
    for queue in world.pool.queues.values():
        if (copy := world.pool.copies.get(queue.id)) and copy.stage == "ready":  # not a load that has no answer yet
            assert all(logged.seq > queue.applied for logged in world.log.to_replay(queue.id))
