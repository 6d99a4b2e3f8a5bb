"""A team's work on one task: read slices, solve, join the thin factors and stream them into a checkpoint shard."""

import ctypes
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

import torch
import torch.distributed as dist
from torch import Tensor

from pissa_serve.actors.distributed.rank_reports import report_progress
from pissa_serve.actors.distributed.shares import join_shares
from pissa_serve.actors.formats.checkpoint import Factors, write_shard
from pissa_serve.actors.formats.checkpoint_index import Kind, factor_specs
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.tensor_reader import TORCH_DTYPES, TensorReader, cast_checked, is_finite, not_finite
from pissa_serve.actors.models.layouts import share
from pissa_serve.actors.pissa.plan import STEP_ZERO_KINDS
from pissa_serve.actors.pissa.qpissa import split_quantized
from pissa_serve.actors.pissa.steady_svd import Team
from pissa_serve.actors.pissa.tasks import MatrixBatch, Task, quantized_rows, stack_shape
from pissa_serve.actors.pissa.workspace import FileReceipt
from pissa_serve.actors.storage.store import ObjectStore
from pissa_serve.actors.svd import Triplets, pissa_factors, top_triplets
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.manifest import FileRecord, MatrixRecord

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


@dataclass(frozen=True)
class Decomposer:
    """One rank's part in a team. `group` is None for a team of one."""

    weights: TensorReader
    settings: InitRequest
    group: dist.ProcessGroup | None
    device: torch.device

    def run(self, task: Task, store: ObjectStore) -> FileReceipt | None:
        """Collective. The team's first rank writes the shard and gets its receipt."""
        if self._member:
            for batch in self._batches(task):
                (self._solve_quantized if batch.quantized else self._solve)(batch)
            return None
        records: list[MatrixRecord] = []
        solved = self.stream(task)

        def factors(projection: Projection, kind: Kind) -> Factors:
            if kind == "weight":
                pair, record = next(solved)
                records.append(record)
                return pair
            a, b = factor_specs(projection, self.settings, kind).values()
            return torch.zeros(a.shape), torch.zeros(b.shape)

        shard = write_shard(store, task.shard, task.projections, self.settings, STEP_ZERO_KINDS, factors)
        return FileReceipt(file=FileRecord(size=shard.size, sha256=shard.sha256), matrices=tuple(records))

    def stream(self, task: Task) -> Iterator[tuple[Factors, MatrixRecord]]:
        """Collective. Every member gets the whole factors of `task.projections`, solved a batch at a time."""
        dtype = getattr(torch, self.settings.adapter_dtype)
        for batch in self._batches(task):
            if batch.quantized:
                solved = self._solve_quantized(batch)
                report_progress(1)
                yield solved
                continue
            triplets, left, right = self._solve(batch)
            report_progress(len(batch.projections))
            for p, index, rows in _places(batch):
                own, other = left[index, rows], right[index]
                a, b = (own.T, other.T) if _is_turned(p, batch) else (other, own)
                if self.settings.init == "orthonormal":
                    b = torch.zeros_like(b)
                # Rounded now, so that the checkpoint, the adapter and the residual all use the same numbers.
                a, b = (cast_checked(factor, dtype, f"{p.name}'s adapter") for factor in (a, b))
                measures = {"energy": float(triplets.energy[index]), "error": float(triplets.error[index])}
                yield (a, b), _record(p, triplets.s[index], triplets.routes[index], measures)

    @property
    def _member(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def _members(self) -> int:
        return 1 if self.group is None else self.group.size()

    def _batches(self, task: Task) -> tuple[MatrixBatch, ...]:
        return task.batches if self.device.type == "cpu" else task.gpu_batches

    def _solve(self, batch: MatrixBatch) -> tuple[Triplets, Tensor, Tensor]:
        """Whole factors of the matrices with their long side first: left [batch, m, r] and right [batch, r, n]."""
        first = batch.projections[0]
        long_side = stack_shape(batch.projections)[0] if batch.stacked else max(first.out_features, first.in_features)
        span = share(long_side, self._members, self._member)
        triplets = top_triplets(
            self._read_stack(batch, span) if batch.stacked else self._read(batch, span),
            first.rank_under(self.settings),
            group=self.group,
            seed=self.settings.seed,
            device=self.device,
        )
        if self.settings.init == "orthonormal":
            left, right = triplets.u, triplets.v.mT
        else:
            left, right = pissa_factors(triplets, self.settings.scale)
        _release_memory()
        return triplets, self._join_rows(left, long_side), right

    def _solve_quantized(self, batch: MatrixBatch) -> tuple[Factors, MatrixRecord]:
        """The team shares out the outputs, even of a wide matrix, since NF4's blocks run along the rows."""
        [p] = batch.projections
        each = quantized_rows(p, self._members)
        rows = range(p.out_features)[self._member * each :][:each]
        stored = self.weights.read(p.stored.tensor, p.stored.region(rows, range(p.in_features)))
        self._check_finite(batch, [stored])
        weight = (stored.T if p.stored.transposed else stored).to(self.device)
        split = split_quantized(weight, p.name, self.settings, Team(self.group))
        _release_memory()
        a, own_b = split.factors
        b = self._join_rows(own_b[None], each * self._members)[0, : p.out_features]
        return (a.cpu(), b.cpu()), _record(p, split.singular_values, "steady64", split.measures)

    def _read(self, batch: MatrixBatch, span: range) -> Tensor:
        """This rank's part of each matrix's long side, as [batch, m_local, n]."""
        first = batch.projections[0]
        features = (range(first.out_features), span) if _is_wide(first) else (span, range(first.in_features))
        slices = (self.weights.read(p.stored.tensor, p.stored.region(*features)) for p in batch.projections)
        stack = _stacked(slices, len(batch.projections))
        self._check_finite(batch, stack)
        return stack.mT if _is_wide(first) != first.stored.transposed else stack

    def _read_stack(self, batch: MatrixBatch, span: range) -> Tensor:
        """This rank's rows of a stack of experts, as [1, m_local, hidden]."""
        hidden = stack_shape(batch.projections)[1]
        dtypes = {self.weights.entries[p.stored.tensor].dtype for p in batch.projections}
        dtype = TORCH_DTYPES[dtypes.pop()] if len(dtypes) == 1 else torch.float32
        stack, parts = torch.zeros(len(span), hidden, dtype=dtype), []
        for p, _, rows in _places(batch):
            first = max(rows.start, span.start)
            parts.append(stack[first - span.start : max(first, rows.stop) - span.start])
            if own := range(first - rows.start, first - rows.start + len(parts[-1])):
                features = (range(hidden), own) if p.writes_hidden else (own, range(hidden))
                stored = self.weights.read(p.stored.tensor, p.stored.region(*features))
                parts[-1].copy_(stored.T if p.writes_hidden != p.stored.transposed else stored)
        self._check_finite(batch, parts)
        return stack[None]

    def _check_finite(self, batch: MatrixBatch, parts: Iterable[Tensor]) -> None:
        """Collective, with this rank's part of each projection."""
        faulty = torch.tensor([not is_finite(part) for part in parts], dtype=torch.int32, device=self.device)
        if self.group is not None:
            dist.all_reduce(faulty, group=self.group)
        if faulty.any():
            raise not_finite(batch.projections[int(faulty.nonzero()[0])].stored.tensor)

    def _join_rows(self, left: Tensor, rows: int) -> Tensor:
        return left if self.group is None else join_shares(left.to(self.device), rows, self.group, 1).cpu()


def _release_memory() -> None:
    if _malloc_trim:  # glibc would keep the freed blocks, and their sizes differ from batch to batch
        _malloc_trim(0)


def _stacked(slices: Iterator[Tensor], count: int) -> Tensor:
    """Like `torch.stack`, without holding every slice twice."""
    first = next(slices)
    if count == 1:
        return first[None]
    stack = first.new_empty(count, *first.shape)
    for target, part in zip(stack, chain([first], slices), strict=True):
        target.copy_(part)
    return stack


def _places(batch: MatrixBatch) -> Iterator[tuple[Projection, int, slice]]:
    """Each projection, which of the solved matrices holds it, and in which rows."""
    for number, p in enumerate(batch.projections):
        rows = p.in_features if _is_turned(p, batch) else p.out_features
        index, first = (0, number * rows) if batch.stacked else (number, 0)
        yield p, index, slice(first, first + rows)


def _is_turned(projection: Projection, batch: MatrixBatch) -> bool:
    """Whether the solver gets its transpose."""
    return projection.writes_hidden if batch.stacked else _is_wide(projection)


def _is_wide(projection: Projection) -> bool:
    return projection.out_features < projection.in_features


def _record(projection: Projection, singular_values: Tensor, route: str, measures: dict[str, float]) -> MatrixRecord:
    def short(value: float) -> float:
        return float(f"{value:.7g}")

    return MatrixRecord(
        name=projection.name,
        layer=projection.layer,
        expert=projection.expert,
        out_features=projection.out_features,
        in_features=projection.in_features,
        singular_values=tuple(map(short, singular_values.tolist())),
        route=route,
        **{name: short(value) for name, value in measures.items()},
    )
