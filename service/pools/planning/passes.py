"""The calls that train: optimizer steps and passes, each for many adapters at once."""

import itertools
from collections import Counter
from collections.abc import Sequence

from pissa_serve.actors.models.packing import fill
from pissa_serve.actors.training.bundles import bundle
from pissa_serve.actors.training.calls import RunPass, TakeSteps
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.clients.schemas.columns import ITEM_BYTES, Columns
from pissa_serve.clients.schemas.training import Loss
from pissa_serve.service.pools.planning import calls
from pissa_serve.service.pools.planning.blame import any_suspect
from pissa_serve.service.pools.planning.calls import Call, Share
from pissa_serve.service.pools.planning.scheduler import Candidate
from pissa_serve.service.pools.planning.state import AdapterQueue, Capacity, Piece, Pool, Request

STEPS_PER_TENANT = 64
HELD_TOKENS, HELD_BY_TENANT = 2**25, 2**20
"""While so many tokens are in memory, no further request of several passes is begun."""


def cut(columns: Columns, loss: Loss, capacity: Capacity) -> list[Piece]:
    """By the request's own tokens alone, so that its sums do not depend on who else is waiting."""
    bundles = bundle(columns, loss, capacity.micro_batch_tokens, capacity.branching)
    loads, pieces = [each.load(capacity.micro_batch_tokens) for each in bundles], []
    for group in fill(range(len(loads)), loads, capacity.pass_tokens):
        sequences = sorted(sequence for index in group for sequence in bundles[index].sequences)
        pieces.append(Piece(sequences, sum(bundles[index].rows for index in group), sum(loads[n] for n in group)))
    return pieces


def joined_logprobs(request: Request) -> bytes:
    """Those of all its pieces, in the order of its sequences."""
    if len(request.pieces) == 1 or not request.results[0].logprobs:
        return request.results[0].logprobs
    lengths, by_sequence = request.payload.columns.lengths, {}
    for piece, result in zip(request.pieces, request.results, strict=True):
        ends = itertools.accumulate((ITEM_BYTES * lengths[sequence] for sequence in piece.sequences), initial=0)
        for sequence, (start, stop) in zip(piece.sequences, itertools.pairwise(ends), strict=True):
            by_sequence[sequence] = result.logprobs[start:stop]
    return b"".join(by_sequence[sequence] for sequence in range(len(lengths)))


def drops_gradient(queue: AdapterQueue, request: Request) -> bool:
    """Whether it is a strict step that finds a pass missing. A replay does what it did the first time."""
    if request.replay:
        return request.failed
    if not queue.gradient.incomplete or request.payload is None:
        return False
    settings = request.payload if request.kind == "optim_step" else request.payload.step
    return settings is not None and settings.strict


def is_step(queue: AdapterQueue) -> bool:
    """Whether its first request needs no pass."""
    request = queue.requests[0]
    return request.kind == "optim_step" or (request.kind == "train_step" and drops_gradient(queue, request))


def step_call(ready: Sequence[AdapterQueue]) -> Call:
    queues, counts = [], Counter[str]()
    for queue in sorted(ready, key=lambda queue: queue.used):
        counts[queue.tenant] += 1
        if counts[queue.tenant] <= STEPS_PER_TENANT:
            queues.append(queue)
    queues = [queue for queue in queues if any_suspect(queue.unanswered)][:1] or queues
    if read := _read_call(queues):
        return read
    steps = [(q.id, None if drops_gradient(q, q.requests[0]) else q.requests[0].payload) for q in queues]
    return calls.Step(_unanswered(queues), queues, TakeSteps(steps))


def within_memory(pool: Pool, ready: Sequence[AdapterQueue]) -> list[AdapterQueue]:
    """Without those whose large request must wait for others to end."""
    held = Counter[str]()
    for queue in ready:
        held[queue.tenant] += queue.requests[0].tokens if queue.requests[0].pieces else 0
    full = held.total() >= HELD_TOKENS

    def may_run(request: Request) -> bool:
        small = request.tokens <= pool.capacity.pass_tokens
        return small or bool(request.pieces) or not (full or held[request.tenant] >= HELD_BY_TENANT)

    return [queue for queue in ready if may_run(queue.requests[0])]


def pass_candidate(pool: Pool, queue: AdapterQueue) -> Candidate[AdapterQueue | None]:
    """Until a request has been read, it is taken to need the least room that it could."""
    request = queue.requests[0]
    load = next_piece(request).load if request.pieces else min(request.tokens, pool.capacity.micro_batch_tokens)
    alone = not pool.settings.mixing or any_suspect(queue.unanswered)
    return Candidate(queue, queue.tenant, "forward" if request.kind == "forward" else "backward", load, alone)


def pass_call(queues: Sequence[AdapterQueue], micro_batch_tokens: int, prefetch: Sequence[str], share: Share) -> Call:
    if read := _read_call(queues):
        return read
    requests = [queue.requests[0] for queue in queues]
    message = RunPass(list(map(_work, requests)), requests[0].kind != "forward", micro_batch_tokens, prefetch)
    return calls.Train(_unanswered(queues), queues, message, share)


def next_piece(request: Request) -> Piece:
    return request.pieces[len(request.results)]


def _work(request: Request) -> PassWork:
    payload, piece = request.payload, next_piece(request)
    last = piece is request.pieces[-1]
    return PassWork(
        None if payload.reference else request.adapter,
        payload.columns.picked(piece.sequences),
        payload.loss,
        first=not request.results,
        last=last,
        return_logprobs=payload.return_logprobs and not request.replay,
        step=payload.step if last else None,
    )


def _read_call(queues: Sequence[AdapterQueue]) -> Call | None:
    unread = [queue.requests[0] for queue in queues if queue.requests[0].payload is None]
    return calls.Read(unread) if unread else None


def _unanswered(queues: Sequence[AdapterQueue]) -> list[Request]:
    return [request for queue in queues for request in queue.unanswered]
