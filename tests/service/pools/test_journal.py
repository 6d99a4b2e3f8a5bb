"""The coordinator's writes to the log, on both databases and with no ranks."""

import pytest
from sqlalchemy import event

from pissa_serve.clients.errors import JobCancelledError, RankError
from pissa_serve.clients.schemas.columns import StepScores
from pissa_serve.service.records import history, pauses, usage
from pissa_serve.service.records.entries import Ending, Gradient, Standing
from pissa_serve.service.records.tables import UsageRow
from tests.postgres import database_url
from tests.service.pools.log import RealLog

pytestmark = pytest.mark.records
SCORES = StepScores(loss=6.0, offsets=b"", logprobs=b"", grad_norm=0.5, step=1, passes=1)
POINT = {"loss": 6.0, "weight": 3.0, "step": 1, "grad_norm": 0.5}


@pytest.fixture
def log(tmp_path, database_kind):
    made = RealLog(tmp_path, database_url(tmp_path, database_kind))
    yield made
    made.database.engine.dispose()


def queued(log, tenant, **values):
    """A `train_step` of a new adapter, as the coordinator reads it."""
    [logged] = log.journal.requests([log.send(log.create(tenant).adapter, "train_step", **values).id])
    return logged


def stepped(logged):
    return Ending(logged, SCORES, True, Gradient(), Gradient(2, True), POINT, {"trained_tokens": 3})


def work_and_history(log, logged):
    with log.database.transaction() as session:
        work = usage.totals(session, UsageRow.tenant).get(logged.tenant)
        return work and work.trained_tokens, [dict(step) for step in history.read(session, logged.adapter).steps]


def test_a_commit_takes_as_many_statements_for_fifty_requests_as_for_one(log):
    groups, statements = [[queued(log, f"tenant-{n}") for n in range(count)] for count in (1, 50)], []
    event.listen(log.database.engine, "before_cursor_execute", lambda *_: statements.append(1))
    for group in groups:
        statements.clear()
        assert log.journal.finish([stepped(each) for each in group]) == set()
        assert len(statements) == 5
    assert work_and_history(log, groups[1][-1]) == (3, [{"step": 1, "loss": 2.0, "grad_norm": 0.5}])


def test_a_cancel_that_comes_first_stands_and_a_repeated_commit_counts_once(log):
    kept, cancelled = queued(log, "ann"), queued(log, "bob")
    log.cancel(cancelled)
    assert log.journal.open_requests()[cancelled.id] is True
    for _ in range(2):
        assert log.journal.finish([stepped(kept), stepped(cancelled)]) == {cancelled.id}
    row = log.row(cancelled)
    assert (row.status, row.error["code"], row.replay, row.result) == ("failed", "cancelled", False, None)
    assert log.journal.standings([kept.adapter, cancelled.adapter]) == {
        kept.adapter: Standing(1, Gradient()),
        cancelled.adapter: Standing(1, Gradient(2, True)),
    }
    assert (work_and_history(log, kept)[0], work_and_history(log, cancelled)) == (3, (None, []))
    assert [log.journal.adapter(each.adapter).step for each in (kept, cancelled)] == [1, 0]


def test_a_cancelled_load_leaves_the_snapshot_as_it_was(log):
    load = queued(log, "ann")
    log.cancel(load)
    with pytest.raises(JobCancelledError):
        log.journal.finish_start(load, {"snapshot": "elsewhere"}, Gradient())
    assert log.journal.adapter(load.adapter).snapshot is None


def test_a_shared_crash_makes_suspects_and_one_alone_clears_the_others(log):
    guilty, innocent = queued(log, "ann"), queued(log, "bob")
    log.journal.blame([guilty, innocent], "it died")
    assert [(log.row(each).crashes, log.row(each).shared_crashes) for each in (guilty, innocent)] == [(0, 1)] * 2
    log.journal.blame([guilty], "it died")
    assert (log.row(guilty).crashes, log.row(innocent).crashes, log.row(innocent).shared_crashes) == (1, 0, 0)


def test_a_tenant_is_paused_for_crashes_over_requests_that_did_not_succeed(log):
    for _ in range(10):
        log.journal.finish([stepped(queued(log, "ann", crashes=1))])
    for _ in range(3):
        assert log.journal.paused_tenants() == set()
        last = queued(log, "ann", crashes=1)
        log.journal.blame([last], "Rank 0 died.")
        log.journal.finish([Ending(last, RankError("given up"))])
    assert log.journal.paused_tenants() == {"ann"}
    with log.database.transaction() as session:
        [pause] = pauses.in_force(session, log.record.id)
    assert "6 times" in pause.reason and pause.reason.endswith(f"train_step {last.id}: Rank 0 died.")
