"""What a pool's ranks are told to do, and the checks that need no rank. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pissa_serve.actors.models.routing import RoutingShape, required
from pissa_serve.actors.models.vocabulary import check_ids
from pissa_serve.actors.sampling.orders import SamplerSettings
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.base import DType
from pissa_serve.clients.schemas.columns import FLOAT_COLUMNS, Columns
from pissa_serve.clients.schemas.layout import Layout
from pissa_serve.clients.schemas.pools import Budgets, Kernels, Tier
from pissa_serve.clients.schemas.training import AdamSettings, Datum, Loss

_NEEDED = {"cross_entropy": (), "dpo": (), "gspo": FLOAT_COLUMNS}
"""Other losses need logprobs and advantages. gspo takes its ratio over the tokens that have a weight."""
_UNUSED = {"cross_entropy": ("logprobs", "advantages"), "dpo": ("advantages",)}


@dataclass(frozen=True)
class TrainerSettings:
    """Budgets are per rank. Those left open are chosen once the base is loaded."""

    layout: Layout
    dtype: DType
    max_sequence_tokens: int
    spill: str
    """A folder or `s3://` prefix for the adapter store's lowest tier. Each rank reads back only what it wrote."""
    micro_batch_tokens: int | None = None
    device_bytes: int | None = None
    host_bytes: int = 4 * 2**30
    cache_tokens: int | None = None
    """The key-value cache of all sampling together, and so the longest that one sample may get."""
    mixing: bool = True
    recompute: bool = False
    kernels: Kernels = "torch"

    def for_sampler(self, budgets: Budgets) -> SamplerSettings:
        return SamplerSettings(self.max_sequence_tokens, budgets.micro_batch_tokens, budgets.cache_tokens, self.mixing)


@dataclass(frozen=True)
class PassWork:
    """A `forward` or `forward_backward` request, or one consecutive piece of it.

    A request's gradient counts only once its last piece has succeeded. After a failed piece, send no more of them.
    """

    adapter: str | None
    """None: the bare base."""
    columns: Columns
    loss: Loss
    first: bool = True
    last: bool = True
    return_logprobs: bool = True
    step: AdamSettings | None = None
    """Taken after the last piece. If it is refused, the request has changed nothing, and an earlier gradient stays."""


@dataclass(frozen=True)
class StoreStatus:
    """Bytes are what is reserved on each rank."""

    tiers: Mapping[str, Tier]
    """By adapter."""
    used_bytes: Mapping[Tier, int]
    moves: Mapping[tuple[Tier, Tier], int]
    """By (source tier, target tier), since the ranks started."""
    moved_bytes: Mapping[tuple[Tier, Tier], int]


def check_columns(columns: Columns, loss: Loss, vocab_size: int, max_sequence_tokens: int) -> None:
    """The ranks rely on this, and do not check again. Infinite values pass: masked tokens may carry them."""
    offsets = np.frombuffer(columns.offsets, "<i4")
    lengths = np.diff(offsets)
    if lengths.max() > max_sequence_tokens:
        index = int((lengths > max_sequence_tokens).argmax())
        raise InvalidRequestError(
            f"Datum {index} has {lengths[index]:,} tokens. This pool takes at most {max_sequence_tokens:,}."
        )

    def first_datum(faulty: NDArray[np.bool_]) -> int:
        return int(offsets.searchsorted(faulty.argmax(), "right")) - 1

    # Unsigned, a negative id is beyond any vocabulary too.
    tokens, targets = np.frombuffer(columns.tokens, "<u4"), np.frombuffer(columns.targets, "<u4")
    if max(tokens.max(), targets.max()) >= vocab_size:
        index = first_datum((tokens >= vocab_size) | (targets >= vocab_size))
        span = slice(offsets[index], offsets[index + 1])
        ids = np.concatenate((tokens[span], targets[span])).view("<i4")
        check_ids(f"Datum {index}", [int(ids.max())], vocab_size)
        raise InvalidRequestError(f"Datum {index} has the token {ids.min()}, but the vocabulary begins at 0.")
    _check_inputs(columns, loss)
    for name in FLOAT_COLUMNS:
        undefined = np.isnan(np.frombuffer(getattr(columns, name) or b"", "<f4"))
        if undefined.any():
            raise InvalidRequestError(f"Datum {first_datum(undefined)} has NaN in its {name}.")


def check_routing(columns: Columns, shape: RoutingShape | None) -> None:
    if columns.routing is None:
        return
    shape = required(shape)
    if columns.widths["routing"] != shape.token_bytes:
        raise InvalidRequestError(
            f"routing has {columns.widths['routing']:,} bytes for each token, and this model's has "
            f"{shape.token_bytes:,}. A datum takes the result's prompt_routing and then its sample's routing."
        )
    if (expert := shape.read(columns.routing).max()) >= shape.experts:
        raise InvalidRequestError(f"routing names the expert {expert}, but the model has {shape.experts}.")


def _check_inputs(columns: Columns, loss: Loss) -> None:
    needed, unused = _NEEDED.get(loss.name, ("logprobs", "advantages")), _UNUSED.get(loss.name, ())
    for name in FLOAT_COLUMNS:
        if name in (needed if getattr(columns, name) is None else unused):
            verb = "needs" if name in needed else "does not use"
            raise InvalidRequestError(f"Datum 0: the loss {loss.name} {verb} {name}.")
    if len(columns.lengths) % loss.together:
        raise InvalidRequestError(
            f"The loss {loss.name} takes pairs, each a chosen datum and then a rejected one, "
            f"but there are {len(columns.lengths):,} datums."
        )


def check_data(data: list[Datum], loss: Loss, vocab_size: int, max_sequence_tokens: int) -> None:
    check_columns(Columns.of(data), loss, vocab_size, max_sequence_tokens)
