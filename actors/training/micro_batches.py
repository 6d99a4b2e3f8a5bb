"""Lay out some bundles as the rows of one micro-batch, with what the head has to score."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pissa_serve.actors.models.batch import Adapt, Batch, Tree, pack_column, positions_in
from pissa_serve.actors.models.head import Targets
from pissa_serve.actors.models.routing import routing_shape
from pissa_serve.actors.models.segments import Segments
from pissa_serve.actors.models.stage import Stage
from pissa_serve.actors.training.bundles import Bundle
from pissa_serve.actors.training.rows import TokenRows


@dataclass(frozen=True)
class Merged:
    """Which tokens have the same row and the same target, and so one score between them."""

    order: Tensor
    """[tokens], sorted by their scores."""
    by_score: Segments
    score_of: Tensor
    """[tokens]"""


@dataclass(frozen=True)
class MicroBatch:
    batch: Batch
    sizes: list[tuple[int, int]]
    """Each sequence's owner and length."""
    tokens: Tensor
    """On the host: where in the pass's `TokenRows` those sequences' tokens are."""
    targets: Targets | None
    """Only on the last stage."""
    merged: Merged | None = None
    """None where every token has a row of its own."""

    def by_token(self, scores: Tensor) -> Tensor:
        return scores if self.merged is None else scores[self.merged.score_of]


def lay_out(stage: Stage, rows: TokenRows, bundles: Sequence[Bundle], adapt: Adapt | None) -> MicroBatch:
    """The bundles are sorted by owner, and number their sequences as `rows` does."""
    place, device = stage.groups.place, stage.groups.device
    sequences = [sequence for each in bundles for sequence in each.sequences]
    sizes, own = [rows.sizes[sequence] for sequence in sequences], rows.of(sequences)

    def pack(chosen: Tensor, sizes: Sequence[tuple[int, int]], tree: Tree | None = None) -> Batch:
        """With a row for each of these of the pass's tokens."""
        tokens, owners, multiple = rows.tokens[chosen], len(rows.spans), place.layout.tp
        batch = pack_column(tokens, sizes, owners=owners, multiple=multiple, device=device, adapt=adapt, tree=tree)
        return _with_routing(stage, batch, rows, chosen)

    shared = [count for each in bundles for count in each.shared]
    if not any(shared):
        targets = Targets(rows.targets[own].to(device)) if place.last_stage else None
        return MicroBatch(pack(own, sizes), sizes, own, targets)

    lengths = np.array([length for _, length in sizes])
    row_of, ends = _grow_trees(lengths, shared)
    chosen, positions = np.empty((2, len(ends)), np.int64)
    chosen[row_of], positions[row_of] = own.numpy(), positions_in(lengths)
    # A tree's first row is its only one at position 0, and a pair that shares nothing makes two trees.
    roots = np.flatnonzero(positions == 0)
    owners = [owner for (owner, _), count in zip(sizes, shared, strict=True) if not count]
    tree_sizes = list(zip(owners, (ends[roots] - roots).tolist(), strict=True))
    branches = (np.diff(positions) != 1).sum() >= len(roots)
    batch = pack(torch.from_numpy(chosen), tree_sizes, Tree(positions, ends) if branches else None)
    if not place.last_stage:
        return MicroBatch(batch, sizes, own, None)
    return MicroBatch(batch, sizes, own, *_merge_targets(row_of, rows.targets[own].numpy(), device))


def _with_routing(stage: Stage, batch: Batch, rows: TokenRows, chosen: Tensor) -> Batch:
    shape, place = routing_shape(stage.architecture), stage.groups.place
    if shape is None or (replayed := rows.replayed(chosen, shape)) is None:
        return batch
    padding = replayed.new_full((len(batch.tokens) - len(replayed), *replayed.shape[1:]), -1)
    share = torch.cat((replayed, padding)).chunk(place.layout.tp)[place.tp]
    return replace(batch, replayed=share.to(stage.groups.device))


def _grow_trees(lengths: NDArray[np.int64], shared: Sequence[int]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Each token's row, and for each row one past the last that descends from it."""
    ends, paths, count = np.empty(lengths.sum() - sum(shared), np.int64), [np.zeros(0, np.int64)], 0
    for length, kept in zip(lengths.tolist(), shared, strict=True):
        paths.append(np.concatenate((paths[-1][:kept], np.arange(count, count + length - kept))))
        count += length - kept
        ends[paths[-1]] = count
    return np.concatenate(paths), ends


def _merge_targets(
    row_of: NDArray[np.int64], targets: NDArray[np.int64], device: torch.device
) -> tuple[Targets, Merged]:
    scores, score_of, counts = np.unique(row_of << 32 | targets, return_inverse=True, return_counts=True)
    order, score_of_on_device = torch.from_numpy(np.stack((score_of.argsort(kind="stable"), score_of))).to(device)
    by_row = Segments.of(np.bincount(scores >> 32), device)
    ids = torch.from_numpy(scores & 0xFFFFFFFF).to(device)
    return Targets(ids, by_row), Merged(order, Segments.of(counts, device), score_of_on_device)
