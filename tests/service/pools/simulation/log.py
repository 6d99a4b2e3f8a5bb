"""The simulated records: what survives a crash."""

import itertools
from array import array
from dataclasses import dataclass, field, replace

from pissa_serve.clients.errors import JobCancelledError, NotFoundError, PissaError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.service.records.entries import Gradient, Logged, Standing


def columns(number, lengths):
    """Each sequence begins with the request's number, by which the ranks know it. No two go on alike."""
    offsets, tokens = array("i", itertools.accumulate(lengths, initial=0)), array("i")
    for index, length in enumerate(lengths):
        tokens += array("i", [number]) + array("i", [index]) * (length - 1)
    return Columns(offsets=offsets.tobytes(), tokens=tokens.tobytes(), targets=tokens.tobytes())


@dataclass
class Row:
    logged: Logged
    number: int
    payload: object
    poison: bool = False
    """It brings the ranks down whenever it runs."""
    status: str = "queued"
    result: object = None
    ended_at: float | None = None

    @property
    def is_open(self):
        return self.status in ("queued", "cancelled")


@dataclass
class AdapterRecord:
    tenant: str
    standing: Standing = field(default_factory=lambda: Standing(-1, Gradient()))
    last_seq: int = -1
    snapshot: str | None = None
    snapshot_seq: int = 0
    deleting: bool = False
    rows: list = field(default_factory=list)


class Log:
    def __init__(self, clock):
        self.clock, self.rows, self.adapters, self.open = clock, {}, {}, {}

    def accept(self, tenant, adapter, kind, payload, tokens=0, poison=False):
        """`payload` is made from the request's number."""
        number, record = len(self.rows), self.adapters.get(adapter)
        if record:
            record.last_seq += 1
        logged = Logged(f"request-{number}", tenant, adapter, record.last_seq if record else 0, kind, tokens)
        row = self.rows[logged.id] = self.open[logged.id] = Row(logged, number, payload(number), poison)
        if record:
            record.rows.append(row)
        return row

    def cancel(self, row):
        if row.status == "queued" and row.logged.kind != "delete":
            row.status, row.result, row.logged.cancelled = "cancelled", JobCancelledError(), True

    def to_replay(self, adapter):
        return tuple(replace(row.logged) for row in self.adapters[adapter].rows if row.logged.replay)

    def finish(self, ending):
        """Whether a cancel came first."""
        row = self.open.pop(ending.request.id)
        overtaken, row.ended_at = row.status == "cancelled", self.clock()
        if not overtaken:
            row.result, row.logged.replay = ending.result, ending.changed
        row.logged.failed = isinstance(row.result, PissaError)
        row.status = "failed" if row.logged.failed else "succeeded"
        record, gradient = self.adapters.get(row.logged.adapter), ending.gradient
        if record and record.standing.position < row.logged.seq:
            gradient = ending.gradient_if_cancelled if overtaken else gradient
            record.standing = Standing(row.logged.seq, gradient or record.standing.gradient)
        return overtaken

    def record_snapshot(self, adapter, location, seq):
        record = self.adapters[adapter]
        record.snapshot, record.snapshot_seq = location, seq
        for row in record.rows:
            row.logged.replay &= row.logged.seq > seq

    def end_adapter(self, adapter, error):
        self.adapters[adapter].deleting = True
        for row in [row for row in self.adapters[adapter].rows if row.is_open]:
            if row.status == "queued" and row.logged.kind != "delete":
                row.result = error or NotFoundError()
            row.status, row.ended_at = "failed" if row.result else "succeeded", self.clock()
            del self.open[row.logged.id]

    def blame(self, requests):
        if len(requests) == 1:
            self.rows[requests[0].id].logged.crashes += 1
            for row in self.open.values():
                row.logged.shared_crashes = 0
        else:
            for request in requests:
                self.rows[request.id].logged.shared_crashes += 1
