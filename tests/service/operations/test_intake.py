"""What reaches the log, and in how many transactions."""

import asyncio
import hashlib
from datetime import timedelta

import pytest
from sqlalchemy import update

from pissa_serve.clients.errors import (
    ConflictError,
    InvalidRequestError,
    NotFoundError,
    TooLargeError,
    TooManyRequestsError,
)
from pissa_serve.clients.schemas.columns import BatchRequest, Columns, ForwardBatch, Parts
from pissa_serve.clients.schemas.training import Datum, StepRequest
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.operations.janitor import sweep
from pissa_serve.service.records import parts
from pissa_serve.service.records.intake import Entry, Identity, Submission
from pissa_serve.service.records.payloads import unpack_payload
from pissa_serve.service.records.tables import PartRow, RequestRow, now
from tests.service.operations.conftest import ANN, BOB, NEXT, QUEUED_TOKENS, Replica, batch, columns

pytestmark = pytest.mark.records


def together(*calls):
    async def gathered():
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(gathered())


def joining(name, count):
    return BatchRequest(parts=Parts(batch=name, count=count))


def test_requests_that_arrive_together_share_a_commit_and_not_a_refusal(replica):
    anns, bobs, run = replica.adapter(ANN), replica.adapter(BOB), replica.training.run
    replica.transactions.clear(), replica.coordinators.announced.clear()
    first, repeat, other, bad, foreign, second, over, bobs_own = together(
        run(ANN, anns, batch(60), Identity("a")),
        run(ANN, anns, batch(60), Identity("a")),
        run(ANN, anns, batch(2), Identity("a")),
        run(ANN, anns, batch(token=10**6), NEXT),
        run(ANN, bobs, batch(), NEXT),
        run(ANN, anns, batch(40), NEXT),
        run(ANN, anns, batch(1), NEXT),
        run(BOB, bobs, batch(60), Identity("a")),
    )
    assert (len(replica.transactions), [len(notices) for notices in replica.coordinators.announced]) == (1, [3])
    assert (first, first.seq, second.seq, bobs_own.seq) == (repeat, 1, 2, 1)
    refusals = [type(each) for each in (other, bad, foreign, over)]
    assert refusals == [ConflictError, InvalidRequestError, NotFoundError, TooManyRequestsError]


def test_a_fault_in_one_request_fails_only_that_one(replica):
    adapter = replica.adapter(ANN)
    faulty = Submission(ANN, "forward", adapter, NEXT, "digest", lambda *_: Entry(b"", 1 // 0))
    calls = replica.training.run(ANN, adapter, batch(), NEXT), replica.intake.accept(faulty)
    before, fault, after = together(*calls, replica.training.run(ANN, adapter, batch(), NEXT))
    assert (before.seq, type(fault), after.seq) == (1, ZeroDivisionError, 2)


def test_two_replicas_give_each_place_once(replicas):
    adapters = {Principal(f"t{index}"): replicas[0].adapter(Principal(f"t{index}")) for index in range(6)}
    orders = [list(adapters.items()), list(adapters.items())[::-1]]

    async def send(replica, order):
        rounds = [[replica.training.run(who, adapter, batch(), NEXT) for who, adapter in order] for _ in range(10)]
        return [request for calls in rounds for request in await asyncio.gather(*calls)]

    places = sorted((each.adapter, each.seq) for sent in together(*map(send, replicas, orders)) for each in sent)
    assert places == [(adapter, seq) for adapter in sorted(adapters.values()) for seq in range(1, 21)]


def test_what_the_administrator_sends_is_the_adapters_tenants(replica):
    calls = [replica.training.run(Principal(ADMIN), each, batch(), NEXT) for each in (replica.adapter(ANN), "a", "\0")]
    accepted, *unknown = together(*calls)
    assert (accepted.tenant, {type(each) for each in unknown}) == ("ann", {NotFoundError})


def test_a_resend_is_recognized_across_an_upgrade(replica):
    adapter, training = replica.adapter(ANN), replica.training
    step = asyncio.run(training.step(ANN, adapter, StepRequest(learning_rate=0.5), Identity(seq=1)))
    released = hashlib.sha256(f'optim_step {adapter} 1 {{"learning_rate":0.5}}'.encode()).hexdigest()
    assert released in replica.column(RequestRow.digest) and step.seq == 1
    passed = asyncio.run(training.run(ANN, adapter, batch(), Identity("key")))
    replica.change(passed, digest="")
    assert asyncio.run(training.run(ANN, adapter, batch(3), Identity("key"))) == passed
    with pytest.raises(ConflictError):
        asyncio.run(training.run(ANN, adapter, ForwardBatch(columns=columns()), Identity("key")))


def test_parts_become_one_request_whose_resend_needs_none(replica):
    adapter, run = replica.adapter(ANN), replica.training.run
    data = [Datum(tokens=[1, 2], targets=[2, 3]), Datum(tokens=[4], targets=[5], weights=[0.5])]
    replica.batches.put(ANN, "b", 1, columns(9))
    replica.batches.put(ANN, "b", 1, Columns.of(data[1:]))
    replica.batches.put(BOB, "b", 0, columns())
    with pytest.raises(InvalidRequestError, match="Part 0 of the batch b"):
        asyncio.run(run(ANN, adapter, joining("b", 2), Identity("key")))
    replica.batches.put(ANN, "b", 0, Columns.of(data[:1]))
    first, again = (asyncio.run(run(ANN, adapter, joining("b", 2), Identity("key"))) for _ in range(2))
    assert first == again and replica.column(PartRow.tenant) == ["bob"]
    [notice] = replica.coordinators.announced[-1]
    assert unpack_payload(notice.kind, notice.payload).columns.model_dump() == Columns.of(data).model_dump()


@pytest.mark.parametrize(("token", "count", "words"), [(10**6, 2, "Datum 1"), (1, 1, "2 parts, not 1")])
def test_parts_go_with_a_request_that_is_refused_for_good(replica, token, count, words):
    replica.batches.put(ANN, "b", 0, columns())
    replica.batches.put(ANN, "b", 1, columns(token=token))
    with pytest.raises(InvalidRequestError, match=words):
        asyncio.run(replica.training.run(ANN, replica.adapter(ANN), joining("b", count), NEXT))
    assert replica.column(PartRow.batch) == []


def test_parts_take_room_and_the_oldest_upload_can_always_finish(replica):
    adapter, put, run = replica.adapter(ANN), replica.batches.put, replica.training.run
    put(ANN, "older", 0, columns(50))
    put(ANN, "newer", 0, columns(50))
    with pytest.raises(TooManyRequestsError):
        asyncio.run(run(ANN, adapter, batch(), NEXT))
    with pytest.raises(TooManyRequestsError):
        put(ANN, "newer", 1, columns(50))
    put(ANN, "older", 1, columns(50))
    older = asyncio.run(run(ANN, adapter, joining("older", 2), NEXT))
    with pytest.raises(TooManyRequestsError):
        asyncio.run(run(ANN, adapter, joining("newer", 1), NEXT))
    replica.finish(older)
    put(ANN, "newer", 1, columns(50))
    with pytest.raises(TooLargeError, match=f"may queue {QUEUED_TOKENS}"):
        put(ANN, "newer", 2, columns(1))
    assert replica.column(PartRow.batch) == []


def test_a_tenants_parts_are_limited_in_number(replica, monkeypatch):
    monkeypatch.setattr(parts, "MAX_TENANT_PARTS", 2)
    for name in "ab":
        replica.batches.put(ANN, name, 0, columns())
    with pytest.raises(TooManyRequestsError, match="2 parts"):
        replica.batches.put(ANN, "c", 0, columns())


def test_the_janitor_takes_abandoned_parts_and_leaves_cancelled_requests(replica):
    adapter, long_ago = replica.adapter(ANN), now() - timedelta(days=2)
    for name, number in (("slow", 0), ("slow", 1), ("abandoned", 0)):
        replica.batches.put(ANN, name, number, columns())
    with replica.database.transaction() as session:
        session.execute(update(PartRow).where(PartRow.number == 0).values(created=long_ago))
    cancelled, failed = together(*(replica.training.run(ANN, adapter, batch(), NEXT) for _ in range(2)))
    replica.change(cancelled, status="cancelled", finished=long_ago)
    replica.change(failed, status="failed", finished=long_ago)
    sweep(replica.settings, replica.database)
    assert replica.column(PartRow.batch) == ["slow", "slow"]
    assert {cancelled.id, failed.id} & set(replica.column(RequestRow.id)) == {cancelled.id}


def test_an_upload_whose_client_has_died_makes_way(replica):
    for name in ("orphan", "alive"):
        replica.batches.put(ANN, name, 0, columns(40))
    with replica.database.transaction() as session:
        session.execute(update(PartRow).values(created=now() - parts.IN_THE_WAY_AFTER))
        session.execute(update(PartRow).filter_by(batch="orphan").values(created=now() - 2 * parts.IN_THE_WAY_AFTER))
    with pytest.raises(TooManyRequestsError):
        replica.batches.put(ANN, "alive", 1, columns(40))
    replica.batches.put(ANN, "alive", 1, columns(40))
    assert replica.column(PartRow.batch) == ["alive", "alive"]


def test_cancelled_requests_cannot_pile_up(replica):
    small = Replica(replica.settings.model_copy(update={"max_queued_requests": 2}), replica.coordinators)
    adapter = small.adapter(ANN)

    async def send_and_cancel():
        await small.futures.cancel(ANN, (await small.training.run(ANN, adapter, batch(), NEXT)).id)

    for _ in range(4):
        asyncio.run(send_and_cancel())
    with pytest.raises(TooManyRequestsError, match="4 cancelled requests"):
        asyncio.run(send_and_cancel())
