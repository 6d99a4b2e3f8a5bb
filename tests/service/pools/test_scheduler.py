"""Fairness between tenants."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.service.pools.planning.scheduler import LEAST_CHARGE, Candidate, Scheduler

BUDGET = 1024
candidates = st.builds(
    Candidate,
    item=st.uuids(),
    tenant=st.sampled_from("abcd"),
    kind=st.sampled_from(["forward", "forward_backward"]),
    load=st.integers(1, BUDGET),
    alone=st.booleans(),
)


def serve(scheduler, waiting):
    chosen, tokens = scheduler.choose(waiting), Counter()
    for candidate in chosen:
        tokens[candidate.tenant] += candidate.load
    scheduler.charge(chosen[0].tenant, tokens, [candidate.tenant for candidate in waiting])
    return chosen, tokens


@given(st.lists(st.lists(candidates, min_size=1, max_size=12, unique=True), max_size=10))
def test_a_pass_holds_one_kind_within_the_budget_and_leaves_no_usable_room(rounds):
    scheduler = Scheduler(BUDGET)
    for waiting in rounds:
        chosen, tokens = serve(scheduler, waiting)
        assert len(set(chosen)) == len(chosen) and set(chosen) <= set(waiting)
        assert len({candidate.kind for candidate in chosen}) == 1 and tokens.total() <= BUDGET
        if any(candidate.alone for candidate in chosen):
            assert len(chosen) == 1
            continue
        left = [c for c in waiting if c not in chosen and c.kind == chosen[0].kind and not c.alone]
        assert all(candidate.load > BUDGET - tokens.total() for candidate in left)


@given(st.lists(st.sampled_from([0.25, 1, 3, 10]), min_size=2, max_size=4), st.booleans())
def test_busy_tenants_get_tokens_in_proportion_to_their_weights(weights, alone):
    scheduler, served = Scheduler(BUDGET), Counter()
    scheduler.weights = {str(tenant): weight for tenant, weight in enumerate(weights)}
    waiting = [Candidate(n, tenant, "forward", 256, alone) for tenant in scheduler.weights for n in range(4)]
    for _ in range(400):
        served += serve(scheduler, waiting)[1]
    for tenant, weight in scheduler.weights.items():
        assert served[tenant] / served.total() == pytest.approx(weight / sum(weights), abs=0.01)


@given(st.lists(st.tuples(st.integers(LEAST_CHARGE, BUDGET), st.integers(1, 20)), min_size=2, max_size=5))
def test_busy_tenants_get_equal_tokens_whatever_their_sizes_and_their_numbers_of_adapters(tenants):
    scheduler, served = Scheduler(BUDGET), Counter()
    waiting = [
        Candidate(adapter, str(tenant), "forward_backward", tokens, alone=True)
        for tenant, (tokens, adapters) in enumerate(tenants)
        for adapter in range(adapters)
    ]
    for _ in range(200):
        served += serve(scheduler, waiting)[1]
    assert len(served) == len(tenants) and max(served.values()) - min(served.values()) <= BUDGET


@given(
    st.lists(st.lists(candidates, min_size=1, max_size=6), max_size=30), st.lists(candidates, min_size=1, max_size=6)
)
def test_no_history_lets_a_flood_starve_a_tenant(history, flood):
    scheduler = Scheduler(BUDGET)
    for waiting in history:
        serve(scheduler, waiting)
    patient = Candidate(None, "a", "sample", BUDGET)
    flood = [candidate for candidate in flood if candidate.tenant != "a"]
    bound = 3 * (2 * BUDGET // LEAST_CHARGE + 1) + 1
    assert any(patient in serve(scheduler, [*flood, patient])[0] for _ in range(bound))


@pytest.mark.parametrize("own", [0, 1])
def test_a_tenant_that_leads_turns_for_a_flood_to_ride_on_starves_nobody(own):
    scheduler, leaders = Scheduler(BUDGET), []
    waiting = [Candidate(None, tenant, tenant, BUDGET) for tenant in ("tiny", "trainer")]
    for _ in range(200):
        leaders.append(leader := scheduler.choose(waiting)[0].tenant)
        scheduler.charge(
            leader, {"tiny": own, "flood": BUDGET} if leader == "tiny" else {leader: BUDGET}, ("tiny", "trainer")
        )
    assert leaders.count("trainer") == pytest.approx(200 / (BUDGET // LEAST_CHARGE + 1), abs=1)


def test_a_newcomer_waits_for_no_pass_of_a_flood_and_has_saved_no_credit():
    scheduler = Scheduler(BUDGET)
    flood, small = (Candidate(None, tenant, "forward_backward", BUDGET) for tenant in ("flood", "small"))
    for _ in range(100):
        serve(scheduler, [flood])
    leaders = [serve(scheduler, [flood, small])[0][0].tenant for _ in range(6)]
    assert leaders[0] == "small" and leaders.count("flood") == 3
