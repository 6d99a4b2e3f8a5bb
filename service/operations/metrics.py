"""Prometheus metrics, gathered at each scrape from the records and the coordinators, so every replica gives the same.

They name no tenant.
"""

from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from sqlalchemy.orm import Session

from pissa_serve.clients.schemas.jobs import JobStatus
from pissa_serve.clients.schemas.usage import Work
from pissa_serve.service.pools.coordinators import Coordinators
from pissa_serve.service.records import usage
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords
from pissa_serve.service.records.tables import JobRow, PoolRow, RequestRow, UsageRow


class Metrics(Collector):
    def __init__(self, database: Database, coordinators: Coordinators) -> None:
        self._database, self._coordinators = database, coordinators

    def collect(self) -> list[Metric]:
        pools = PoolRecords(self._database).all()
        with self._database.transaction() as session:
            work = usage.totals(session, UsageRow.pool)
            recorded = [*_queues(session, pools), _tokens(work, pools), *_jobs(session, work.get("", Work()))]
        return [*recorded, *self._live([pool for pool in pools if pool.wanted])]

    def _live(self, pools: Sequence[PoolRow]) -> list[Metric]:
        ready = GaugeMetricFamily("pissa_pool_ready", "1 while a pool that should run has its ranks.", labels=["pool"])
        families: dict[str, Metric] = {}
        for pool in pools:
            ready.add_metric([pool.name], self._coordinators.state(pool).status == "ready")
            for own in self._coordinators.metrics(pool.id):
                family = families.setdefault(own.name, Metric(own.name, own.documentation, own.type))
                for sample in own.samples:
                    family.add_sample(sample.name, {"pool": pool.name, **sample.labels}, sample.value)
        return [ready, *families.values()]


def _queues(session: Session, pools: Sequence[PoolRow]) -> Iterator[Metric]:
    query = select(RequestRow.pool, func.count(), func.sum(RequestRow.tokens)).where(RequestRow.status == "queued")
    queued = {pool: sizes for pool, *sizes in session.execute(query.group_by(RequestRow.pool))}
    for column, name in enumerate(("requests", "tokens")):
        family = GaugeMetricFamily(f"pissa_queued_{name}", "Accepted and not yet answered.", labels=["pool"])
        for pool in pools:
            family.add_metric([pool.name], float(queued.get(pool.id, (0, 0))[column]))
        yield family


def _tokens(work: dict[str, Work], pools: Sequence[PoolRow]) -> Metric:
    family = CounterMetricFamily("pissa_tokens", "In requests that succeeded.", labels=["pool", "kind"])
    for pool in pools:
        for kind in ("trained", "forward", "prompt", "sampled"):
            family.add_metric([pool.name, kind], getattr(work.get(pool.id, Work()), f"{kind}_tokens"))
    return family


def _jobs(session: Session, work: Work) -> Iterator[Metric]:
    query = select(JobRow.status, func.count()).where(~JobRow.deleted).group_by(JobRow.status)
    counts = {row[0]: row[1] for row in session.execute(query)}
    family = GaugeMetricFamily("pissa_init_jobs", "Those that have not been deleted.", labels=["status"])
    for status in get_args(JobStatus):
        family.add_metric([status], counts.get(status, 0))
    yield family
    yield SummaryMetricFamily("pissa_init_job_duration_seconds", "Of all attempts.", work.jobs, work.job_seconds)
