"""What a coordinator counts. It has a process to itself, and the API adds its pool's name at each scrape."""

from collections import Counter as Tally
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from pissa_serve.actors.training.orders import StoreStatus
from pissa_serve.clients.schemas.pools import Tier
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.passes import next_piece
from pissa_serve.service.pools.planning.state import Pool

disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()

queue_wait = Histogram(
    "pissa_queue_wait_seconds",
    "From a pass's or a sampling's arrival at the pool to its first turn.",
    buckets=(0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
    registry=REGISTRY,
)
batch_fill = Histogram(
    "pissa_batch_fill_ratio",
    "A pass's tokens, as a share of those it had room for.",
    buckets=(0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 1),
    registry=REGISTRY,
)
recoveries = Counter("pissa_pool_recoveries", "How often the ranks were rebuilt.", registry=REGISTRY)
_started = Gauge("pissa_coordinator_start_time_seconds", "It changes when one is replaced.", registry=REGISTRY)
_swaps = Counter("pissa_swaps", "Adapters moved between tiers.", ("source", "target"), registry=REGISTRY)
_swap_bytes = Counter("pissa_swap_bytes", "Their bytes on each rank.", ("source", "target"), registry=REGISTRY)
_adapters = Gauge("pissa_adapters", "Adapters and samplers that the ranks hold.", ("tier",), registry=REGISTRY)
_adapter_bytes = Gauge("pissa_adapter_bytes", "Their bytes on each rank.", ("tier",), registry=REGISTRY)

NO_STORE = StoreStatus({}, {}, {}, {})


def start() -> None:
    _started.set_to_current_time()


def observe_call(pool: Pool, call: calls.Call, now: float) -> None:
    """Before it runs."""
    if isinstance(call, calls.Train):
        requests = [queue.requests[0] for queue in call.queues]
        batch_fill.observe(min(1, sum(next_piece(each).load for each in requests) / pool.capacity.pass_tokens))
        beginning = [each for each in requests if not (each.results or each.replay)]
    elif isinstance(call, calls.Generate):
        beginning = [each for each in call.requests if each.id not in pool.samplings.running]
    else:
        return
    for request in beginning:
        queue_wait.observe(now - request.arrived)


def observe_store(before: StoreStatus, status: StoreStatus) -> None:
    """Both are of one group of ranks, whose counts begin at zero."""
    held = Tally(status.tiers.values())
    for tier in get_args(Tier):
        _adapters.labels(tier).set(held[tier])
        _adapter_bytes.labels(tier).set(status.used_bytes.get(tier, 0))
        for target in {*get_args(Tier)} - {tier}:
            move = tier, target
            _swaps.labels(*move).inc(status.moves.get(move, 0) - before.moves.get(move, 0))
            _swap_bytes.labels(*move).inc(status.moved_bytes.get(move, 0) - before.moved_bytes.get(move, 0))
