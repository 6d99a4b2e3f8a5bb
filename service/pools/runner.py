"""Carries out the planner's calls, on the ranks, the log and the store. It decides nothing."""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from pissa_serve.actors.distributed.rank_call import RankCall
from pissa_serve.actors.training.calls import BeginCreate, BeginFetch, Delete, Poll, RunPass
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.clients.errors import PissaError, RankMemoryError
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.pool_plan import PoolPlan
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.pools.exports import Exports
from pissa_serve.service.pools.inbox import Inbox
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.state import Request, Write
from pissa_serve.service.pools.ranks import Ranks, RanksLost
from pissa_serve.service.pools.starts import Starts
from pissa_serve.service.pools.writes import Writes
from pissa_serve.service.records.journal import Journal
from pissa_serve.service.records.payloads import unpack_payload

TRANSFER_THREADS = 32
"""They mostly wait for the store."""


class SmallerBatches(Exception):
    """The ranks ran out of memory on a pass that can be cut finer. No request is to blame."""

    def __init__(self, tokens: int) -> None:
        super().__init__(f"A rank ran out of memory. Micro-batches now hold {tokens:,} tokens.")
        self.tokens = tokens


class Runner:
    def __init__(self, settings: Settings, plan: PoolPlan, ranks: Ranks, journal: Journal, inbox: Inbox) -> None:
        self._ranks, self._journal, self._inbox = ranks, journal, inbox
        self.writes, self._exports = Writes(settings, ranks, journal), Exports(plan)
        self._starts = Starts(settings, plan.architecture, ranks.base, journal)
        self._transfers = ThreadPoolExecutor(TRANSFER_THREADS)

    def run(self, call: calls.Call) -> Any:
        """The call's outcome."""
        match call:
            case calls.Wait():
                if not self._inbox.wait(call.seconds) and call.poll:
                    self._ranks.send(Poll())
            case calls.Tick():
                self._exports.cancel(time.monotonic())
                return self._journal.paused_tenants()
            case calls.Read():
                return self._read(call)
            case calls.Train():
                return self._train(call.message)
            case calls.Step() | calls.Generate():
                message: RankCall[Any] = call.message
                return self._ranks.send(message)
            case calls.Commit():
                return self._journal.finish(call.endings)
            case calls.CloseGap():
                return self._journal.close_gap(call.queue.position, call.queue.requests[0])
            case calls.Locate(requests=[request]):
                self._transfers.submit(self._locate, request)
            case calls.Export(requests=[request], write=write):
                self._export(write, request)
            case calls.Clear():
                self._transfers.submit(self._clear, call.write)
            case calls.EndAdapter():
                self._journal.end_adapter(call.queue.id, call.queue.tenant, call.queue.failure)
            case _:
                try:
                    return self._run_refusable(call)
                except PissaError as error:
                    return error
        return None

    def close(self) -> None:
        """Waits, since the next ranks may write where a transfer is clearing."""
        self._exports.cancel(math.inf)
        self._transfers.shutdown(cancel_futures=True)

    def _run_refusable(self, call: calls.Call) -> Any:
        match call:
            case calls.Create():
                self._ranks.send(BeginCreate(call.name, call.start.spec, call.start.origin, call.frozen))
            case calls.Fetch():
                self._ranks.send(BeginFetch(call.copy.name))
            case calls.Drop():
                self._ranks.send(Delete(call.name))
            case calls.Confirm(requests=[request]):
                self.writes.confirm(request, call.start, {})
            case calls.BeginWrite():
                return self.writes.begin(call)
            case calls.Publish():
                self.writes.publish(call.write, call.start)
        return None

    def _read(self, call: calls.Read) -> dict[str, Any]:
        logged = self._journal.payloads([request.id for request in call.requests if request.packed is None])
        packed = {request: request.packed or logged.get(request.id) for request in call.requests}
        return {request.id: unpack_payload(request.kind, data) for request, data in packed.items() if data}

    def _train(self, message: RunPass) -> Any:
        try:
            return self._ranks.send(message)
        except RanksLost as lost:
            held = min(message.micro_batch_tokens, sum(work.columns.size for work in message.works))
            longest = max(map(_indivisible_tokens, message.works))
            if isinstance(lost.cause, RankMemoryError) and held > longest:
                raise SmallerBatches(max(message.micro_batch_tokens // 4, longest)) from lost
            raise

    def _locate(self, request: Request) -> None:
        try:
            self._inbox.put(calls.Located(request, self._starts.find(request)))
        except PissaError as error:
            self._inbox.put(calls.Located(request, error))
        except Exception:
            logger.exception("The weights for %s could not be looked up.", request.id)
            self._inbox.put(calls.Located(request, PissaError("The server failed unexpectedly. Its log says why.")))

    def _export(self, write: Write, save: Request) -> None:
        self._exports.begin(
            write.weights, write.location, save.payload, lambda files: self._inbox.put(calls.Exported(write, files))
        )

    def _clear(self, write: Write) -> None:
        with suppress(Exception):  # a failure costs only space
            self.writes.clear(write)
        self._inbox.put(calls.Cleared(write))


def _indivisible_tokens(work: PassWork) -> int:
    """Of its longest sequence, or pair of sequences."""
    lengths, together = work.columns.lengths, work.loss.together
    return max(sum(lengths[first : first + together]) for first in range(0, len(lengths), together))
