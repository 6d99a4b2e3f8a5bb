"""Which ranks decompose which matrices, and in what batches."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from pissa_serve.actors.formats.checkpoint_index import shard_name
from pissa_serve.actors.formats.nf4_layout import PIECE_VALUES, aligned_rows
from pissa_serve.actors.formats.projection import Projection
from pissa_serve.actors.formats.source import ModelSource
from pissa_serve.actors.formats.tensor_files import ITEM_BYTES
from pissa_serve.actors.models.architecture import Architecture
from pissa_serve.actors.models.layouts import Place, stage_layers
from pissa_serve.actors.svd import working_bytes
from pissa_serve.actors.svd.sizing import batch_size
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.lora import LoraSettings

BATCH_BYTES = 64 * 2**20
"""The working memory of a batch on a CPU, unless a single matrix needs more."""

Key = TypeVar("Key")
Team = tuple[int, ...]
"""The ranks of one process group, in order."""


@dataclass(frozen=True)
class MatrixBatch:
    """Matrices of one shape, rank, dtype and orientation."""

    projections: tuple[Projection, ...]
    peak_bytes: int
    """If it is solved on a CPU."""
    stacked: bool = False
    """Whether they are experts that share a factor. They are then solved as one matrix: see `stack_shape`."""
    quantized: bool = False
    """Whether it is a single matrix whose residual will be in NF4."""


@dataclass(frozen=True)
class Task:
    """Matrices that one team solves, and that its first rank writes to one checkpoint shard."""

    shard: str
    team: Team
    batches: tuple[MatrixBatch, ...]
    gpu_batches: tuple[MatrixBatch, ...]
    """The same matrices in the same order, in batches that fill a GPU."""

    @property
    def projections(self) -> list[Projection]:
        return [projection for batch in self.batches for projection in batch.projections]

    @property
    def group(self) -> Literal["tp", "etp", "experts"]:
        """Which of Megatron's process groups its team is."""
        if self.batches[0].stacked:
            return "experts"
        return "tp" if self.projections[0].expert is None else "etp"


def stack_shape(projections: Sequence[Projection]) -> tuple[int, int]:
    """Of experts' matrices one below the other, each with the hidden side as its columns.

    The solver takes no wide matrix, so rows of zeros make up for what a stack of few small experts lacks.
    """
    first = projections[0]
    hidden = first.out_features if first.writes_hidden else first.in_features
    return max(hidden, sum(map(_cost, projections)) // hidden), hidden


def quantized_rows(projection: Projection, team_size: int) -> int:
    """The rows that each rank takes of a matrix to be quantized, so that no block is cut. The last may get fewer."""
    unit = aligned_rows(projection.in_features)
    return unit * -(-projection.out_features // (unit * team_size))


def block_width(columns: int, rank: int) -> int:
    """The vectors that QPiSSA's solver iterates on. The spare ones widen the gap that it converges by."""
    return min(columns, rank + max(16, rank // 2))


def deal(costs: Mapping[Key, int], takers: int) -> dict[Key, int]:
    """Give each item, the costliest first, to the taker that has least so far."""
    loads = [0] * takers
    dealt = {}
    for key in sorted(costs, key=lambda key: -costs[key]):
        dealt[key] = loads.index(min(loads))
        loads[dealt[key]] += costs[key]
    return dealt


def plan_tasks(
    projections: Sequence[Projection],
    settings: LoraSettings,
    source: ModelSource,
    architecture: Architecture | None,
    layout: Layout,
    quantize: bool = False,
) -> tuple[Task, ...]:
    """The teams that hold a matrix in Megatron's layout share it out. Without Megatron, every rank is a team.

    A stack of experts counts as one matrix, which is held by all the ranks that have a part of it.
    """
    tasks: list[Task] = []
    for teams, layers in _by_holders(projections, settings, architecture, layout).items():
        # Layers are cut only as far as it takes to give every team the same number of pieces.
        cuts = len(teams) // math.gcd(len(layers), len(teams))
        pieces = [piece for layer in layers.values() for piece in _cut(layer, settings, cuts)]
        owners = deal({number: sum(map(_cost, piece)) for number, piece in enumerate(pieces)}, len(teams))
        for number, piece in enumerate(pieces):
            team = teams[owners[number]]
            if quantize and piece[0].expert is None:
                on_cpus = on_gpus = tuple(_quantized(p, settings, source, len(team)) for p in piece)
            else:
                on_cpus = tuple(_batches(piece, settings, source, len(team), on_gpus=False))
                on_gpus = tuple(_batches(piece, settings, source, len(team), on_gpus=True))
            tasks.append(Task(shard_name(len(tasks)), team, on_cpus, on_gpus))
    return tuple(tasks)


def _by_holders(
    projections: Sequence[Projection], settings: LoraSettings, architecture: Architecture | None, layout: Layout
) -> dict[tuple[Team, ...], dict[tuple[int | None, bool], list[Projection]]]:
    """For each set of replica teams, its matrices by layer. Dense ones come first, on every rank alike."""
    shared = settings.expert_sharing != "none"
    replicas: dict[tuple[int, int | None], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for place in (Place.of(layout, rank) for rank in range(layout.ranks)):
        replicas[place.pp, None][place.dp].append(place.rank)
        replicas[place.pp, 0 if shared else place.ep][place.expert_dp].append(place.rank)
    teams = {holder: tuple(map(tuple, members.values())) for holder, members in replicas.items()}
    groups: dict[tuple[Team, ...], dict[tuple[int | None, bool], list[Projection]]] = {}
    depth = architecture.num_layers if architecture else 0
    stage_of = {layer: stage for stage in range(layout.pp) for layer in stage_layers(depth, layout.pp, stage)}
    for p in sorted(projections, key=lambda p: p.expert is not None):
        stage, block = 0, None
        if architecture is not None:
            stage = stage_of[p.layer or 0]
            if p.expert is not None:
                block = 0 if shared else p.expert * layout.ep // architecture.num_experts
        groups.setdefault(teams[stage, block], {}).setdefault((p.layer, p.expert is None), []).append(p)
    return groups


def _cut(projections: Sequence[Projection], settings: LoraSettings, count: int) -> list[list[Projection]]:
    """Up to `count` runs of neighbours of about equal cost, so that readers of the shards seldom change file."""
    total, before = sum(map(_cost, projections)), 0
    runs: dict[int, list[Projection]] = defaultdict(list)
    for matrix in _matrices(projections, settings):
        cost = sum(map(_cost, matrix))
        runs[(before + cost // 2) * count // total] += matrix
        before += cost
    return list(runs.values())


def _matrices(projections: Sequence[Projection], settings: LoraSettings) -> list[list[Projection]]:
    """What is decomposed as a whole: a projection, or a stack of them."""
    matrices = defaultdict(list)
    for projection in projections:
        matrices[projection.stack_under(settings) or projection.name].append(projection)
    return list(matrices.values())


def _cost(projection: Projection) -> int:
    return projection.out_features * projection.in_features


def _batches(
    projections: Sequence[Projection], settings: LoraSettings, source: ModelSource, team_size: int, on_gpus: bool
) -> Iterator[MatrixBatch]:
    if projections[0].stack_under(settings):
        yield from (_stack(members, settings, source, team_size) for members in _matrices(projections, settings))
        return
    alike = defaultdict(list)
    for p in projections:
        dtype = source.tensors[p.stored.tensor].dtype
        alike[p.out_features, p.in_features, p.rank_under(settings), dtype, p.stored.transposed].append(p)
    for (*shape, rank, dtype, _), group in alike.items():
        rows, columns = -(-max(shape) // team_size), min(shape)
        each = rows * columns * ITEM_BYTES[dtype] + working_bytes(rows, columns, rank)
        size = batch_size(rows, columns, on_gpus) if on_gpus else max(1, BATCH_BYTES // each)
        for start in range(0, len(group), size):
            members = tuple(group[start : start + size])
            yield MatrixBatch(members, each * len(members))


def _stack(members: Sequence[Projection], settings: LoraSettings, source: ModelSource, team_size: int) -> MatrixBatch:
    (height, columns), rank = stack_shape(members), members[0].rank_under(settings)
    rows, item = -(-height // team_size), ITEM_BYTES[source.tensors[members[0].stored.tensor].dtype]
    joined_factor = 2 * 4 * height * rank
    peak = rows * columns * item + working_bytes(rows, columns, rank) + joined_factor
    return MatrixBatch(tuple(members), peak, stacked=True)


def _quantized(projection: Projection, settings: LoraSettings, source: ModelSource, team_size: int) -> MatrixBatch:
    rows, columns = min(quantized_rows(projection, team_size), projection.out_features), projection.in_features
    as_stored_and_in_fp64 = rows * columns * (ITEM_BYTES[source.tensors[projection.stored.tensor].dtype] + 8)
    thin_blocks = 8 * (4 * rows + 10 * columns) * block_width(columns, settings.rank)
    piece = 24 * min(rows * columns, PIECE_VALUES)
    return MatrixBatch((projection,), as_stored_and_in_fp64 + thin_blocks + piece, quantized=True)
