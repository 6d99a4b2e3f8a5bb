"""What the service says as its database fills."""

import asyncio

import pytest
from sqlalchemy import event, text

from pissa_serve.actors.models.transformers.outline import read_whole_model
from pissa_serve.clients.errors import QuotaError, UnavailableError
from pissa_serve.clients.schemas.columns import BatchRequest, Scores
from pissa_serve.service.operations import readiness
from pissa_serve.service.operations.janitor import sweep
from pissa_serve.service.operations.pools import Pools
from pissa_serve.service.records import usage
from pissa_serve.service.records.endings import write_endings
from pissa_serve.service.records.entries import Ending, Logged
from pissa_serve.service.records.tables import ProbeRow, RequestRow, now
from tests.service.operations.conftest import ANN, BOB, NEXT, Replica, batch, columns

pytestmark = pytest.mark.records


def pools_of(replica):
    return Pools(replica.settings, replica.database, replica.coordinators, read_whole_model)


def test_results_count_until_they_are_dropped(replica):
    settings = replica.settings.model_copy(update={"max_result_bytes": 1000})
    api = Replica(settings, replica.coordinators)
    adapter = api.adapter(ANN)

    def run(request):
        logged = asyncio.run(api.training.run(ANN, adapter, request, NEXT))
        ending = Ending(
            Logged(logged.id, "ann", adapter, logged.seq, logged.kind, 2),
            Scores(loss=0, offsets=b"", logprobs=bytes(600)),
        )
        for _ in range(2):  # as when the first commit's answer is lost
            with api.database.transaction() as session:
                write_endings(session, logged.pool, [ending])

    def counted():
        with api.database.transaction() as session:
            return usage.report(session, ANN, now().date(), now().date()).tenants[0].result_bytes

    run(batch())
    run(batch())
    assert counted() == sum(len(result or b"") for result in api.column(RequestRow.result)) > 1200
    with pytest.raises(QuotaError, match="of its 1,000 bytes"):
        run(batch())
    run(BatchRequest(columns=columns(), return_logprobs=False))
    asyncio.run(api.training.run(BOB, api.adapter(BOB), batch(), NEXT))
    sweep(settings.model_copy(update={"result_seconds": 0}), api.database)
    assert counted() == 0
    run(batch())


def test_a_database_that_takes_no_writes_is_not_ready(replica, monkeypatch):
    monkeypatch.setattr(readiness, "FRESH_SECONDS", 0)
    database, pools = replica.database, pools_of(replica)

    def refuse(connection, _):
        """SQLite may grow no further. PostgreSQL cannot be filled here, and is as after a failover."""
        connection.execute(
            "PRAGMA max_page_count = 1" if database.is_sqlite else "SET default_transaction_read_only = on"
        )
        connection.commit()

    event.listen(database.engine, "connect", refuse)
    database.engine.dispose()
    with database.connection() as connection:
        assert connection.scalar(text("SELECT count(*) FROM pools")) == 1
    with pytest.raises(UnavailableError, match="cannot write to its database"):
        pools.check_ready()
    event.remove(database.engine, "connect", refuse)
    database.engine.dispose()
    pools.check_ready()
    assert not replica.column(ProbeRow.id)


def test_a_pools_queue_is_counted_whatever_its_state(replica):
    pools, adapter = pools_of(replica), replica.adapter(ANN)
    requests = [asyncio.run(replica.training.run(ANN, adapter, batch(), NEXT)) for _ in range(3)]
    assert pools.stop(ANN, requests[0].pool).queued_requests == 4
    asyncio.run(replica.futures.cancel(ANN, requests[0].id))
    assert [(pool.status, pool.queued_requests) for pool in pools.all(ANN)] == [("stopped", 3)]
