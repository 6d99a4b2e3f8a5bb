"""What the planner promises tenants, each shown on a simulated pool."""

from collections import Counter

import pytest

from pissa_serve.actors.distributed.refusals import StorageRefusedError
from pissa_serve.clients.errors import InvalidRequestError, JobCancelledError, RankError, StorageError
from pissa_serve.service.pools.planning import calls, passes
from pissa_serve.service.pools.planning.faults import is_passing
from pissa_serve.service.pools.planning.state import Capacity, Request
from pissa_serve.service.records.payloads import Source
from tests.service.pools.simulation.tenants import Tenant, check_as_if_alone, location
from tests.service.pools.simulation.world import World


def settle(world):
    return world.until(lambda: not world.log.open)


def with_adapters(world, name, count):
    tenant = Tenant(world, name)
    adapters = [tenant.create() for _ in range(count)]
    settle(world)
    return tenant, adapters


def of_kind(kind, made):
    return [call for call in made if isinstance(call, kind)]


@pytest.mark.parametrize("adapters", [1, 30])
def test_a_tenants_training_and_its_sampling_take_turns(adapters):
    ann, own = with_adapters(world := World(), "ann", adapters)
    for adapter in own * 40:
        ann.run(adapter, lengths=(64, 64))
    sampling = ann.sample(tokens=40)
    made = world.until(lambda: sampling.status == "succeeded")
    assert len(of_kind(calls.Generate, made)) == 10 and len(of_kind(calls.Train, made)) in (9, 10)


def test_riding_along_in_others_turns_starves_neither_sampling_nor_training():
    world = World(Capacity(1024, 2, 10**6))
    (ann, [anns]), (bob, [bobs]) = with_adapters(world, "ann", 1), with_adapters(world, "bob", 1)
    for _ in range(300):
        bob.run(bobs, lengths=(1,))
        ann.run(anns, lengths=(200,))
    sampling = ann.sample(tokens=4)
    assert len(of_kind(calls.Train, world.until(lambda: sampling.status == "succeeded"))) < 30
    settle(world)

    bob.sample(tokens=4000), ann.sample(tokens=4000, samples=256)
    for _ in range(20):
        world.advance()
    passed = ann.run(anns)
    assert len(of_kind(calls.Generate, world.until(lambda: passed.status == "succeeded"))) < 30


@pytest.mark.parametrize("weight", [1, 3])
def test_busy_tenants_are_sampled_in_proportion_to_their_weights(weight):
    world = World(Capacity(1024, 1, 8 * 41))  # a cache for eight of these requests
    world.pool.scheduler.weights = {"ann": weight}
    sent = {name: [Tenant(world, name).sample(tokens=40) for _ in range(60)] for name in ("ann", "bob")}
    world.until(lambda: all(row.status == "succeeded" for row in sent["ann"]))
    assert sum(row.status == "succeeded" for row in sent["bob"]) == pytest.approx(60 / weight, abs=8)


@pytest.mark.parametrize("adapters", [1, 8])
def test_long_sequences_fill_all_replicas(adapters):
    ann, own = with_adapters(world := World(Capacity(2048, 8, 0)), "ann", adapters)
    for adapter in own:
        ann.run(adapter, lengths=(8000,) * (16 // adapters))
    trained = of_kind(calls.Train, settle(world))
    assert [sum(len(work.columns.lengths) for work in call.message.works) for call in trained] == [8, 8]


def test_adapters_on_the_device_are_preferred_and_the_next_is_asked_for_ahead():
    world = World(on_device=2, on_host=100)
    crowd = [with_adapters(world, name, 1) for name in "abcdef"]
    for tenant, [adapter] in crowd * 30:
        tenant.run(adapter, lengths=(40,))
    before, trained = world.ranks.swaps, of_kind(calls.Train, settle(world))
    served = [queue.tenant for call in trained for queue in call.queues]
    assert world.ranks.swaps - before < 0.7 * len(served), "in strict rotation, every request would need a swap"
    shares = Counter(served[:90])
    assert len(shares) == 6 and max(shares.values()) - min(shares.values()) <= 6
    assert set(trained[0].message.prefetch) == {adapter for _, [adapter] in crowd[:4]}


@pytest.mark.parametrize("waits_for", ["a fetch", "a load", "a save", "a sampler"])
def test_a_slow_store_stalls_only_the_adapter_that_waits_for_it(waits_for):
    world = World(on_device=2)
    ann, [slow, other, _] = with_adapters(world, "ann", 3)
    saved = ann.save(other)
    settle(world)
    world.delay = lambda name: 100 if name and name != other else 0.001
    stalled = {
        "a fetch": lambda: ann.run(slow),
        "a load": lambda: ann.load(slow, saved),
        "a save": lambda: ann.save(slow),
        "a sampler": lambda: ann.sample(saved),
    }[waits_for]()
    others = [ann.run(other, "train_step"), ann.save(other), ann.sample()]
    start = world.now
    settle(world)
    assert stalled.status == "succeeded" and stalled.ended_at > start + 100
    assert all(row.status == "succeeded" and row.ended_at < start + 1 for row in others)


@pytest.mark.parametrize("crash", [False, True])
def test_in_flight_weights_are_sampled_before_the_store_has_them_and_survive_a_crash(crash):
    ann, [adapter] = with_adapters(world := World(), "ann", 1)
    world.delay = lambda name: 100 if name else 0.001
    ann.run(adapter, "train_step")
    saving, _ = ann.save(adapter, "sampler"), ann.run(adapter, "train_step")
    sampling = ann.sample(saving, tokens=40)
    world.until(lambda: world.ranks.sampling)
    world.crash_next = crash
    world.until(lambda: sampling.status == "succeeded")
    # A write that was under way at a crash is a suspect, and is repeated alone.
    assert saving.status == ("succeeded" if crash else "queued") and len(world.crashes) == crash
    settle(world)
    assert sampling.result.samples[0].tokens == [saving.result.weights] and saving.result.steps == 1


def test_only_the_requests_about_to_run_are_held_in_memory(monkeypatch):
    monkeypatch.setattr(passes, "HELD_BY_TENANT", 1000)
    ann, own = with_adapters(world := World(), "ann", 20)
    for adapter in own * 3:
        ann.run(adapter, lengths=(64,) * 20)
    held = set()
    while world.log.open:
        world.advance()
        held.add(sum(request.payload is not None for request in world.pool.requests.values()))
    assert max(held) <= 2


def test_a_cancel_frees_a_running_samplings_room():
    ann = Tenant(world := World(), "ann")
    long, waiting = ann.sample(tokens=10**6, samples=2), ann.sample()
    world.until(lambda: world.now > 1)
    assert list(world.ranks.sampling) == [long.logged.id]
    ann.cancel(long)
    settle(world)
    assert isinstance(long.result, JobCancelledError) and waiting.status == "succeeded" and world.now < 2


def test_a_pass_that_is_cancelled_while_it_runs_is_undone_also_beside_a_snapshot():
    ann, [adapter] = with_adapters(world := World(snapshot_requests=1), "ann", 1)
    ann.run(adapter, "train_step")
    settle(world)
    world.until(lambda: world.now > 1)
    world.delay = lambda name: 0.3
    _, unwanted, last = (ann.run(adapter, "train_step") for _ in range(3))
    world.until(lambda: world.ranks.models[adapter].steps == 3)
    world.log.cancel(unwanted)
    world.until(lambda: adapter not in world.ranks.models)
    made = world.until(lambda: not world.pool.writes)
    assert of_kind(calls.Publish, made) and not of_kind(calls.Locate, made), "it would read the snapshot being replaced"
    settle(world)
    assert isinstance(unwanted.result, JobCancelledError) and last.result.step == 3
    check_as_if_alone(world, world.log.adapters[adapter].rows)


def test_a_step_counts_its_passes_and_if_strict_fails_without_one():
    ann, [adapter] = with_adapters(world := World(), "ann", 1)
    steps = []
    for strict, cancelled in ((True, False), (True, True), (True, False), (False, True)):
        sent = [ann.run(adapter) for _ in range(3)]
        steps.append(ann.step(adapter, strict))
        if cancelled:
            ann.cancel(sent[1])
    settle(world)
    assert isinstance(steps.pop(1).result, InvalidRequestError)
    assert [(row.result.step, row.result.passes) for row in steps] == [(1, 3), (2, 3), (3, 2)]
    check_as_if_alone(world, world.log.adapters[adapter].rows)


@pytest.mark.parametrize(("kind", "shared"), [("pass", 1), ("sample", 2)])
def test_only_the_request_that_crashes_alone_twice_is_given_up(kind, shared):
    world = World(Capacity(1024, 1, 10**6))
    crowd = [with_adapters(world, name, 1) for name in "abcd"]
    rows = [
        tenant.run(adapter, poison=tenant.name == "c") if kind == "pass" else tenant.sample(poison=tenant.name == "c")
        for tenant, [adapter] in crowd
    ]
    settle(world)
    assert [row.status for row in rows] == ["succeeded", "succeeded", "failed", "succeeded"]
    assert isinstance(rows[2].result, RankError)
    assert [[request.tenant for request in blamed] for blamed in world.crashes if len(blamed) == 1] == [["c"], ["c"]]
    assert len(world.crashes) <= shared + 2


@pytest.mark.parametrize("crashed", [False, True])
def test_a_write_goes_on_beside_passes_unless_it_was_under_way_at_a_crash(crashed):
    world = World(delay=lambda name: 1 if name else 0.001)
    (ann, [anns]), (bob, [bobs]) = with_adapters(world, "ann", 1), with_adapters(world, "bob", 1)
    save, passes_sent = ann.save(anns), [bob.run(bobs) for _ in range(20)]
    world.until(lambda: passes_sent[0].status == "succeeded")
    world.crash_next = crashed
    settle(world)
    assert save.status == "succeeded" and (passes_sent[-1].ended_at > save.ended_at) == crashed


def test_sampling_is_batched_again_after_a_recovery():
    ann = Tenant(world := World(Capacity(64, 1, 10**6)), "ann")
    for _ in range(8):
        ann.sample(tokens=40)
    world.until(lambda: world.ranks.sampling)
    world.crash_next = True
    world.until(lambda: world.crashes)
    assert [len(call.requests) for call in of_kind(calls.Generate, settle(world))] == [8] * 10


def test_a_paused_tenants_requests_wait_and_can_be_cancelled():
    world = World()
    (ann, [anns]), (bob, [bobs]) = with_adapters(world, "ann", 1), with_adapters(world, "bob", 1)
    world.paused.add("ann")
    world.until(lambda: world.pool.paused)
    unwanted, kept, others = ann.run(anns), [ann.run(anns), ann.sample()], bob.run(bobs)
    ann.cancel(unwanted)
    world.until(lambda: world.now > 10)
    assert [row.status for row in (unwanted, *kept, others)] == ["failed", "queued", "queued", "succeeded"]
    world.paused.clear()
    settle(world)
    assert [row.status for row in kept] == ["succeeded"] * 2


def test_a_save_that_is_tried_again_never_overwrites_a_later_one_of_its_name():
    ann, [adapter] = with_adapters(world := World(delay=lambda _: 1), "ann", 1)
    first, _, second = (
        ann.save(adapter, name="latest"),
        ann.run(adapter, "train_step"),
        ann.save(adapter, name="latest"),
    )
    world.until(lambda: world.now > 0.5 and world.pool.writes)
    faults = iter([True])
    world.store_fails = lambda: next(faults, False)
    made = settle(world)
    assert [call.requests[0].id for call in of_kind(calls.Publish, made)] == [first.logged.id, second.logged.id]
    assert next(faults, None) is None


def test_a_sampler_that_cannot_be_read_back_is_made_anew_from_its_checkpoint():
    ann, [adapter] = with_adapters(world := World(), "ann", 1)
    saved = ann.save(adapter, "sampler")
    settle(world)
    damaged, sample = world.pool.copies[location(saved)], world.ranks.sample

    def sample_unless_damaged(message):
        if world.pool.copies[location(saved)] is damaged:
            return {work.id: StorageError("The spill has changed.") for work in message.new}
        return sample(message)

    world.ranks.sample = sample_unless_damaged
    sampling = ann.sample(saved)
    settle(world)
    assert sampling.status == "succeeded" and world.pool.copies[location(saved)] is not damaged


@pytest.mark.parametrize(
    ("path", "waits"),
    [
        ("store://tenants/ann/checkpoints/checkpoint-0123456789abcdef", True),
        ("store://tenants/ann/init-jobs/job-0123456789abcdef/checkpoint", True),
        ("store://tenants/ann/" + "x" * 300, False),
        ("s3://lab/private", False),
    ],
)
def test_a_load_that_is_refused_access_waits_only_where_the_server_chose_the_place(path, waits):
    load = Request("request-1", "ann", "adapter-1", 1, "load", 0, payload=Source(location=path))
    assert is_passing(load, StorageRefusedError()) == waits and is_passing(load, StorageError())
