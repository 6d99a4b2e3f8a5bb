"""Accepting jobs and choosing the next, with several replicas at work on the records."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from pissa_serve.clients.errors import QuotaError, TooManyRequestsError
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.jobs.turns import start_next
from pissa_serve.service.records.database import Database
from tests.service.job_records import job, records_with

pytestmark = pytest.mark.records


def replicas(settings, **limits):
    return [records_with(settings, Database(settings), **limits) for _ in range(2)] * 4


def race(action, over):
    with ThreadPoolExecutor(len(over)) as pool:
        return list(pool.map(action, over))


def fill(records, capacity):
    while start_next(records, "cluster", lambda: capacity):
        pass
    return records.running()


def run_all(records, capacity):
    """Ends the oldest running job each time, and gives all in the order in which they started."""
    seen = {}
    while running := fill(records, capacity):
        seen |= {row.id: row for row in running}
        assert len(running) == 1 or sum(row.ranks for row in running) <= capacity
        assert len({row.place for row in running}) == len(running)
        records.succeed(min(running, key=lambda row: row.started), {}, 0, "")
    return sorted(seen.values(), key=lambda row: row.started)


def test_racing_submissions_with_one_key_make_one_job(settings, database):
    assert len({row.id for row in race(lambda records: records.add(job(key="same")), replicas(settings))}) == 1


@pytest.mark.parametrize(
    ("limit", "kind"), [({"max_unfinished_jobs": 3}, TooManyRequestsError), ({"max_stored_bytes": 2**35}, QuotaError)]
)
def test_racing_submissions_stay_within_a_quota(settings, database, limit, kind):
    def submit(records):
        with suppress(kind):
            return records.add(job(size=10**10))

    accepted = list(filter(None, race(submit, every := replicas(settings, **limit))))
    assert len(accepted) == 3
    assert every[0].add(job("bob", size=10**10))
    every[0].abandon(accepted[0], "cancelled")
    assert submit(every[0]) and not submit(every[0])


def test_a_writer_with_an_outdated_view_changes_nothing(settings, database):
    records = records_with(settings, database)
    queued = records.add(job())
    assert records.abandon(queued, "cancelled", add_log="a\0b")
    assert not records.change(queued, status="running")
    row = records.get(Principal("ann"), queued.id, with_log=True)
    assert (row.status, row.log) == ("cancelled", "ab")


def test_racing_dispatchers_start_no_more_than_fits(settings, database):
    every = replicas(settings, max_running_jobs=2)
    for tenant in ["ann"] * 5 + ["bob"] * 5 + ["cat"] * 5:
        every[0].add(job(tenant))
    for capacity, expected in {1: "a", 2: "ab", 4: "aabc", 99: "aabbcc"}.items():
        race(lambda records, capacity=capacity: fill(records, capacity), every)
        assert "".join(row.tenant[0] for row in every[0].running() if row.attempts == 1) == expected


def test_tenants_take_turns_however_long_the_first_ones_queue(settings, database):
    records = records_with(settings, database)
    for _ in range(5):
        records.add(job("ann"))
    fill(records, 1)
    for tenant in ("bob", "bob", "cat"):
        records.add(job(tenant))
    assert "".join(row.tenant[0] for row in run_all(records, 1)) == "abcabaaa"


def test_small_jobs_do_not_overtake_a_large_one(settings, database):
    records = records_with(settings, database)
    for _ in range(6):
        records.add(job("ann"))
    fill(records, 2)
    records.add(job("bob", ranks=8))
    assert "".join(row.tenant[0] for row in run_all(records, 2)) == "aabaaaa"


@pytest.mark.parametrize("seed", range(3))
def test_every_job_runs_in_its_tenants_order_and_never_two_at_one_place(settings, database, seed):
    records, draw = records_with(settings, database), random.Random(seed)
    rows = [
        records.add(job(draw.choice("abc"), ranks=draw.randint(1, 5), place=draw.choice("wxyz"))) for _ in range(20)
    ]
    started = run_all(records, draw.randint(3, 8))
    for tenant in "abc":
        assert [row.id for row in started if row.tenant == tenant] == [row.id for row in rows if row.tenant == tenant]
