"""The factors B₀·A₀ that a PiSSA adapter from elsewhere started with, and whether it did start with them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from pissa_serve.actors.adapters.continuation import check_ranks, job_ranks, not_from
from pissa_serve.actors.adapters.peft_checks import (
    MOST_REPEATED,
    SAMPLED_OUTPUTS,
    check_copies,
    coefficient,
    read_weight,
    repeated_share,
    samples,
)
from pissa_serve.actors.adapters.peft_import import PeftAdapter
from pissa_serve.actors.formats.checkpoint import CheckpointReader, Factors
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_reader import TensorReader, is_finite, not_finite
from pissa_serve.actors.models.stage import Outline
from pissa_serve.actors.svd import pissa_factors, top_triplets
from pissa_serve.clients.errors import ArtifactError, InvalidRequestError

LEAST_KEPT = 0.25
"""Of its start, by an adapter that was trained from it. benchmarks/recognition.py measures the margins."""
MOST_INITIAL_ERROR = 0.02
"""A few roundings to bfloat16."""
LEAST_GAP = 50
"""Between the components that a residual lacks and its rounding errors. With bfloat16 it is some hundreds."""
_SPARE_COLUMNS = 8
_ROWS_COMPARED = 8


@dataclass(frozen=True)
class PissaStart:
    """The residual of each projection in `ranks` is `W − scale·B₀·A₀`."""

    name: str
    ranks: Mapping[str, int]
    read: Callable[[Projection], Factors]
    scale: float = 1.0


def check_pair(
    adapter: PeftAdapter, start: PissaStart, source: ModelSource, architecture: Outline, verify: bool = True
) -> None:
    """Refuse an adapter that was not trained from this start on this original. Without `verify`, only by its shape."""
    check_ranks(adapter, start.ranks, start.name)
    check_copies(adapter, source, architecture)
    if not verify:
        return
    factors, weights = TensorReader(adapter.store, adapter.entries), TensorReader(source.files, source.tensors)

    def measure(projection: Projection) -> tuple[float, float]:
        (a, b), (a0, b0) = adapter.stored(factors, projection), start.read(projection)
        b, b0 = b[:SAMPLED_OUTPUTS] * adapter.found[projection.name].scale, b0[:SAMPLED_OUTPUTS] * start.scale
        return held((a, b), (a0, b0), read_weight(weights, projection, SAMPLED_OUTPUTS))

    for sample in samples([p for p in adapter.projections if p.name in start.ranks]):
        of_start, of_residual = map(median, zip(*map(measure, sample), strict=True))
        if not of_start >= LEAST_KEPT:
            raise not_from(
                start.name,
                f"it holds {max(0, of_start):.0%} of that start. It belongs to another residual, or is an ordinary "
                "LoRA already. If strong weight decay is the cause, `pissa convert --no-verify` takes it",
            )
        if of_residual > of_start:
            raise not_from(start.name, "it holds more of the weights that were left in that residual than of the start")
    others = [p for p in adapter.projections if p.name not in start.ranks]
    if repeated_share(adapter, source, others) > MOST_REPEATED:
        raise not_from(start.name, f"it has PiSSA factors for more projections, such as {others[0].name}")


def held(trained: Factors, start: Factors, weight: Tensor) -> tuple[float, float]:
    """The inner products of BA with B₀A₀ and with W − B₀A₀, over ‖B₀A₀‖². Before training they are 1 and 0."""
    a, b, a0, b0 = (factor.double() for factor in (*trained, *start))
    with_start, energy = float(((b.T @ b0) * (a @ a0.T)).sum()), float(((b0.T @ b0) * (a0 @ a0.T)).sum())
    with_weight = float((b * (weight @ a.float().T)).sum())
    return coefficient(with_start, energy), coefficient(with_weight - with_start, energy)


def placed_start(adapter: PeftAdapter, start: PissaStart, projection: Projection, rank: int) -> Factors:
    """Padded to this rank, in the components that have grown from it: after the gate's, for an up that PEFT joined."""
    a, b = torch.zeros(rank, projection.in_features), torch.zeros(projection.out_features, rank)
    if own := start.ranks.get(projection.name):
        found = adapter.found[projection.name]
        first = found.rank - own if found.first_output else 0
        a[first : first + own], b[:, first : first + own] = start.read(projection)
    return a, b


def start_of_job(adapter: PeftAdapter, checkpoint: CheckpointReader, architecture: Outline) -> PissaStart:
    ranks = job_ranks(adapter, checkpoint.index, architecture)
    return PissaStart("the init job", ranks, lambda p: checkpoint.read(p, "start"), checkpoint.index.settings.scale)


def start_of_initial(initial: PeftAdapter, source: ModelSource) -> PissaStart:
    """From the adapter as PEFT saved it before training."""
    factors, weights = TensorReader(initial.store, initial.entries), TensorReader(source.files, source.tensors)

    def read(projection: Projection) -> Factors:
        a, b = initial.stored(factors, projection)
        return a, b * initial.found[projection.name].scale

    for sample in samples(initial.projections):
        if not median(_projection_error(*read(p), read_weight(weights, p)) for p in sample) <= MOST_INITIAL_ERROR:
            raise ArtifactError(
                f"{initial.store.location} is not an untrained PiSSA adapter of {source.name}: its factors are not "
                "components of that model's weights."
            )
    ranks = {name: found.rank for name, found in initial.found.items()}
    return PissaStart(f"the initial adapter at {initial.store.location}", ranks, read)


def _projection_error(a: Tensor, b: Tensor, weight: Tensor) -> float:
    """Even an approximate SVD projects the weight exactly, from one side or the other."""
    left, right = b.T @ weight, weight @ a.T
    errors = (left - (b.T @ b) @ a).norm() / left.norm(), (right - b @ (a @ a.T)).norm() / right.norm()
    return float(min(errors).nan_to_num(torch.inf))


def start_by_svd(adapter: PeftAdapter, source: ModelSource) -> PissaStart:
    """What PEFT itself would do on loading the adapter."""
    if adapter.config.init != "pissa":
        raise InvalidRequestError(
            f"The adapter's init_lora_weights is {adapter.config.init}, and only a start by an exact SVD (pissa) can "
            "be found again from the original model. Give --artifact, --initial or --residual."
        )
    weights = TensorReader(source.files, source.tensors)

    def read(projection: Projection) -> Factors:
        weight, rank = _finite_weight(weights, projection), adapter.found[projection.name].rank
        is_wide = projection.out_features < projection.in_features
        tall = (weight.T if is_wide else weight).contiguous()
        [left], [right] = pissa_factors(top_triplets(tall[None], min(rank, tall.shape[1])), 1.0)
        return (left.T, right.T) if is_wide else (right, left)

    ranks = {name: found.rank for name, found in adapter.found.items()}
    return PissaStart(f"the top components of {source.name}", ranks, read)


def start_of_residual(
    adapter: PeftAdapter, source: ModelSource, architecture: Outline, residual: ModelSource, its_architecture: Outline
) -> PissaStart:
    """The original minus the residual, whichever SVD made that."""
    weights, rest = TensorReader(source.files, source.tensors), TensorReader(residual.files, residual.tensors)
    twins, name = {p.name: p for p in its_architecture.projections}, f"the residual at {residual.name}"
    for p in architecture.projections:
        twin = twins.get(p.name)
        if twin is None or (twin.out_features, twin.in_features) != (p.out_features, p.in_features):
            raise ArtifactError(f"{residual.name} is no residual of {source.name}: its {p.name} has another shape.")
        if p.name not in adapter.found and p.expert in (None, 0):
            before, after = read_weight(weights, p, _ROWS_COMPARED), read_weight(rest, twin, _ROWS_COMPARED)
            if (before - after).norm() > MOST_INITIAL_ERROR * before.norm():
                raise not_from(name, f"it has nothing for {p.name}, which differs there from {source.name}'s")

    def read(projection: Projection) -> Factors:
        found = adapter.found[projection.name]
        lacking = _finite_weight(weights, projection).sub_(_finite_weight(rest, twins[projection.name]))
        left, values, right = _leading_triplets(lacking, found.rank + _SPARE_COLUMNS)
        values = torch.cat((values, torch.zeros(found.rank + 1)))
        for rank in (found.rank, found.rank // 2) if found.paired else (found.rank,):
            if values[rank - 1] > LEAST_GAP * values[rank]:
                root = values[:rank].sqrt()
                return root[:, None] * right[:rank], left[:, :rank] * root
        raise not_from(name, f"its {projection.name} is not {source.name}'s less {found.rank} components")

    return PissaStart(name, {each: found.rank for each, found in adapter.found.items()}, read)


def _leading_triplets(matrix: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """By one step of subspace iteration, which is exact for the components above a wide gap."""
    probes = torch.randn(matrix.shape[1], count, generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(matrix @ probes).Q
    basis = torch.linalg.qr(matrix @ torch.linalg.qr(matrix.T @ basis).Q).Q
    left, values, right = torch.linalg.svd(basis.T @ matrix, full_matrices=False)
    return basis @ left, values, right


def _finite_weight(weights: TensorReader, projection: Projection) -> Tensor:
    if not is_finite(weight := read_weight(weights, projection)):
        raise not_finite(projection.stored.tensor)
    return weight
