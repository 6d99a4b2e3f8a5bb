"""How waits learn of outcomes, with and without the pool's feed."""

import asyncio
from datetime import timedelta

import msgpack
import pytest

from pissa_serve.clients.errors import ConflictError, NotFoundError, TooManyRequestsError, UnavailableError
from pissa_serve.service.operations import futures
from pissa_serve.service.pools import feed
from pissa_serve.service.records.notices import Ended
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import PauseRow, RequestRow, now
from tests.service.operations.conftest import ANN, BOB, NEXT, QUEUED_TOKENS, batch

pytestmark = pytest.mark.records
LONG = 300


@pytest.fixture(autouse=True)
def no_periodic_reads(monkeypatch):
    """A wait that needed one would then run into the test's timeout."""
    monkeypatch.setattr(futures, "READ_LOG_SECONDS", 10**6)


async def submitted(replica, count=1, principal=ANN, tokens=1):
    adapter = replica.adapter(principal)
    return [await replica.training.run(principal, adapter, batch(tokens), NEXT) for _ in range(count)]


async def waiting(replica, requests, principal=ANN):
    """Tasks that have begun to wait."""
    tasks = [asyncio.create_task(replica.futures.wait(principal, request.id, LONG)) for request in requests]
    await asyncio.sleep(0.2)
    return tasks


def test_many_waits_cost_one_call_to_the_pool_and_no_transaction(replicas, monkeypatch):
    monkeypatch.setattr(futures, "CHECK_POOL_SECONDS", LONG)
    replica, pool = replicas

    async def scenario():
        await replica.futures.wait(ANN, (await submitted(replica))[0].id, 0.2)  # its first call finds the feed's end
        requests = await submitted(replica, 50)
        replica.transactions.clear()
        pool.finish(requests[0], 0)
        tasks = await waiting(replica, requests)
        for index, request in enumerate(requests[1:], 1):
            pool.finish(request, index)
        return [msgpack.unpackb(request.result) for request in await asyncio.gather(*tasks)]

    assert asyncio.run(scenario()) == list(range(50))
    assert (replica.transactions, replica.coordinators.most_following) == ([], 1)


@pytest.mark.parametrize("fault", ["replaced", "away", "overflowed", "silent"])
def test_an_outcome_that_the_feed_lost_is_found_in_the_log(replica, monkeypatch, fault):
    async def away(*_):
        return None

    async def scenario():
        [task] = await waiting(replica, requests := await submitted(replica))
        replica.finish(requests[0], publish=False)
        if fault == "replaced":
            replica.coordinators.feed = feed.Feed()
        elif fault == "away":
            replica.coordinators.follow = away
        elif fault == "overflowed":
            replica.coordinators.feed.publish([Ended("other", "succeeded", None, bytes(feed.KEPT_BYTES))])
        else:
            monkeypatch.setattr(futures, "READ_LOG_SECONDS", 0)
        return await task

    assert asyncio.run(scenario()).status == "succeeded"


def test_a_cancel_reaches_waits_on_every_replica_and_frees_room(replicas):
    one, other = replicas

    async def scenario():
        [request] = await submitted(one, tokens=QUEUED_TOKENS)
        tasks = await waiting(one, [request]) + await waiting(other, [request])
        with pytest.raises(TooManyRequestsError):
            await one.training.run(ANN, request.adapter, batch(), NEXT)
        with pytest.raises(NotFoundError):
            await other.futures.cancel(BOB, request.id)
        seen = [await other.futures.cancel(ANN, request.id) for _ in range(2)] + await asyncio.gather(*tasks)
        assert {(each.status, each.error["code"]) for each in seen} == {("failed", "cancelled")}
        assert one.column(RequestRow.payload).count(None) == 1

        one.finish(ended := await one.training.run(ANN, request.adapter, batch(), NEXT))
        assert (await other.futures.cancel(ANN, ended.id)).status == "succeeded"
        with pytest.raises(ConflictError, match="deletion"):
            await one.futures.cancel(ANN, one.adapters.delete(ANN, request.adapter, NEXT).id)

    asyncio.run(scenario())


def test_an_answer_is_bounded_in_bytes_and_holds_at_least_one(replica, monkeypatch):
    monkeypatch.setattr(futures, "ANSWER_BYTES", 50_000)

    async def scenario():
        requests, sizes = await submitted(replica, 4), []
        for request, size in zip(requests, (60_000, 20_000, 20_000, 20_000), strict=True):
            replica.finish(request, bytes(size), publish=False)
        ids = [request.id for request in requests]
        while ids:
            ended = (await replica.futures.wait_for_any(ANN, ids, 0)).ended
            sizes.append([len(msgpack.unpackb(request.result)) for request in ended])
            ids = ids[len(ended) :]
        return sizes

    assert asyncio.run(scenario()) == [[60_000], [20_000, 20_000], [20_000]]


def test_a_wait_says_why_a_request_cannot_run(replica):
    async def scenario():
        [anns], [bobs] = await submitted(replica), await submitted(replica, principal=BOB)
        with replica.database.transaction() as session:
            session.add(PauseRow(pool=anns.pool, tenant="ann", reason="It broke things.", until=now() + timedelta(1)))
        waited = await replica.futures.wait_for_any(BOB, [anns.id, bobs.id, "\0"], LONG)
        assert (waited.queued, {type(error) for error in waited.errors.values()}) == ([bobs], {NotFoundError})
        with pytest.raises(UnavailableError, match=r"paused ann .* It broke things"):
            await replica.futures.wait(ANN, anns.id, LONG)
        assert await replica.futures.wait(ANN, anns.id, 0) == anns
        assert await replica.futures.wait(BOB, bobs.id, 0.1) == bobs
        PoolRecords(replica.database).stop(bobs.pool)
        with pytest.raises(UnavailableError, match="is stopped"):
            await replica.futures.wait(BOB, bobs.id, LONG)

    asyncio.run(scenario())


@pytest.mark.parametrize(("limit", "value"), [("LONG_WAITS", 2), ("LONG_WAITS_IN_ALL", 3)])
def test_only_waits_beyond_a_limit_are_cut_short(replica, monkeypatch, limit, value):
    monkeypatch.setattr(futures, limit, value)

    async def scenario():
        [anns], [bobs] = await submitted(replica), await submitted(replica, principal=BOB)
        tasks = await waiting(replica, [bobs], BOB) + await waiting(replica, [anns] * 3)
        await tasks[-1]
        replica.finish(anns), replica.finish(bobs)
        return [request.status for request in await asyncio.gather(*tasks)]

    assert asyncio.run(scenario()) == ["succeeded"] * 3 + ["queued"]
