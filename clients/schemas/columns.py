"""A batch as flat buffers: the form in which it is sent, logged and given to the ranks."""

from array import array
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Annotated, Any, Self

from pydantic import Field, StringConstraints, model_validator

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.arrays import read_column, read_lengths
from pissa_serve.clients.schemas.base import ADDED, Answer, GrownSchema, Schema
from pissa_serve.clients.schemas.problems import validated
from pissa_serve.clients.schemas.training import (
    MAX_SEQUENCE_TOKENS,
    MAX_SEQUENCES,
    Datum,
    Loss,
    LossOrName,
    PassResult,
    StepRequest,
    TrainStepResult,
)

ITEM_BYTES = 4
"""Every buffer but `routing` holds little-endian int32 or float32."""
ID_COLUMNS = ("tokens", "targets")
FLOAT_COLUMNS = ("weights", "logprobs", "advantages")
COLUMNS = (*ID_COLUMNS, *FLOAT_COLUMNS, "routing")
MAX_PARTS = 4096
BatchName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Columns(GrownSchema):
    """Sequences laid end to end. Each column has one value for each token, with the meaning that it has in a Datum."""

    offsets: bytes = Field(
        min_length=2 * ITEM_BYTES,
        max_length=(MAX_SEQUENCES + 1) * ITEM_BYTES,
        description="int32: where each sequence starts, and last the number of tokens.",
        repr=False,
    )
    tokens: bytes = Field(description="int32.", repr=False)
    targets: bytes = Field(description="int32.", repr=False)
    weights: bytes | None = Field(None, description="float32. Default: ones.", repr=False)
    logprobs: bytes | None = Field(None, description="float32.", repr=False)
    advantages: bytes | None = Field(None, description="float32.", repr=False)
    routing: Annotated[bytes | None, ADDED] = Field(None, description="As in a Datum, decoded.", repr=False)

    @classmethod
    def of(cls, data: Iterable[Datum]) -> Self:
        data = list(data)
        columns = {name: _column(data, name) for name in (*ID_COLUMNS, *FLOAT_COLUMNS)}
        return cls._checked([len(datum.tokens) for datum in data], columns | {"routing": _routing(data)})

    @classmethod
    def from_arrays(
        cls,
        tokens: Any,
        targets: Any,
        *,
        lengths: Any = None,
        weights: Any = None,
        logprobs: Any = None,
        advantages: Any = None,
        routing: Iterable[str] | None = None,
    ) -> Self:
        """From NumPy arrays or torch tensors: each a matrix, a list of rows, or flat with the sequences end to end.

        `lengths` cuts padding off the ends of rows, and divides what is flat. `routing` has a string for each sequence.
        """
        given = {"weights": weights, "logprobs": logprobs, "advantages": advantages}
        arrays = {"targets": targets} | {name: values for name, values in given.items() if values is not None}
        cuts = None if lengths is None else read_lengths(lengths)
        columns = {}
        columns["tokens"], sizes = read_column("tokens", tokens, cuts, ids=True)
        for name, values in arrays.items():
            columns[name], own_sizes = read_column(name, values, cuts, ids=name in ID_COLUMNS)
            if own_sizes != sizes:
                raise InvalidRequestError(f"{name} has another shape than tokens.")
        if routing is not None:
            columns["routing"] = _joined_routing(list(routing), sizes)
        return cls._checked(sizes, columns)

    @classmethod
    def _checked(cls, lengths: list[int], columns: Mapping[str, bytes | None]) -> Self:
        if not lengths:
            raise InvalidRequestError("The batch is empty.")
        if len(lengths) > MAX_SEQUENCES or sum(lengths) >= 2**31:
            raise InvalidRequestError(f"A batch has at most {MAX_SEQUENCES:,} sequences and {2**31 - 1:,} tokens.")
        return validated(cls, {"offsets": array("i", accumulate(lengths, initial=0)).tobytes(), **columns})

    @cached_property
    def starts(self) -> list[int]:
        """The offsets as numbers."""
        return array("i", self.offsets).tolist()

    @cached_property
    def lengths(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.starts)]

    @property
    def size(self) -> int:
        """In tokens."""
        return len(self.tokens) // ITEM_BYTES

    @property
    def widths(self) -> dict[str, int]:
        """The bytes that a token takes in each column that is there."""
        return {name: len(column) // self.size for name in COLUMNS if (column := getattr(self, name)) is not None}

    def sequences(self, start: int, stop: int) -> "Columns":
        """These consecutive ones, as a batch of their own."""
        if (start, stop) == (0, len(self.lengths)):
            return self
        first, last = self.starts[start], self.starts[stop]
        offsets = array("i", [offset - first for offset in self.starts[start : stop + 1]])
        columns = {name: getattr(self, name)[first * width : last * width] for name, width in self.widths.items()}
        return Columns.model_construct(offsets=offsets.tobytes(), **columns)

    def picked(self, sequences: Sequence[int]) -> "Columns":
        """These, in this order, as a batch of their own."""
        if list(sequences) == list(range(len(self.lengths))):
            return self
        offsets = array("i", accumulate((self.lengths[sequence] for sequence in sequences), initial=0))
        columns: dict[str, Any] = {}
        for name, width in self.widths.items():
            column = getattr(self, name)
            columns[name] = b"".join(column[self.starts[n] * width : self.starts[n + 1] * width] for n in sequences)
        return Columns.model_construct(offsets=offsets.tobytes(), **columns)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if len(self.offsets) % ITEM_BYTES:
            raise ValueError("offsets ends in the middle of a number")
        if self.starts[0] != 0 or min(self.lengths) < 1:
            raise ValueError("offsets must begin at 0 and rise")
        if max(self.lengths) > MAX_SEQUENCE_TOKENS:
            raise ValueError(f"a sequence has more than {MAX_SEQUENCE_TOKENS:,} tokens")
        for name in (*ID_COLUMNS, *FLOAT_COLUMNS):
            column = getattr(self, name)
            if column is not None and len(column) != self.starts[-1] * ITEM_BYTES:
                raise ValueError(f"there are {self.starts[-1]:,} tokens, but {name} has {len(column):,} bytes")
        if self.routing is not None and (not self.routing or len(self.routing) % self.size):
            raise ValueError(f"routing is not that of {self.size:,} tokens")
        return self


class Parts(Schema):
    """A batch that was uploaded in parts, which are numbered from 0."""

    batch: BatchName = Field(description="The name that the client chose for the whole.")
    count: int = Field(ge=1, le=MAX_PARTS)


class BatchRequest(Schema):
    """A `forward_backward` in binary."""

    columns: Columns | None = None
    parts: Parts | None = None
    loss: LossOrName = Loss()
    return_logprobs: bool = Field(True, description="False: the result's logprobs are left empty.")

    @model_validator(mode="after")
    def _check_batch(self) -> Self:
        if (self.columns is None) == (self.parts is None):
            raise ValueError("give either columns or parts")
        return self


class ForwardBatch(BatchRequest):
    reference: bool = Field(False, description="Turn the adapter off, which leaves the original model.")


class TrainStepBatch(BatchRequest, StepRequest):
    """A pass and its step, all or nothing."""


class Scores(Answer):
    """A pass's result, with its log-probabilities as a column."""

    loss: float
    offsets: bytes = Field(description="Those of the batch. Empty where the log-probabilities were left out.")
    logprobs: bytes = Field(description="float32.")

    def as_lists(self) -> PassResult:
        values, offsets = array("f", self.logprobs), array("i", self.offsets)
        rows = [values[start:stop].tolist() for start, stop in pairwise(offsets)]
        return PassResult.model_construct(loss=self.loss, logprobs=rows)


class StepScores(Scores):
    """The result of a `train_step`."""

    grad_norm: float
    step: int
    passes: int

    def as_lists(self) -> TrainStepResult:
        step: dict[str, Any] = {"grad_norm": self.grad_norm, "step": self.step, "passes": self.passes}
        return TrainStepResult.model_construct(loss=self.loss, logprobs=super().as_lists().logprobs, **step)


def _routing(data: list[Datum]) -> bytes | None:
    if all(datum.routing is None for datum in data):
        return None
    return _joined_routing([datum.routing for datum in data], [len(datum.tokens) for datum in data])


def _joined_routing(rows: Sequence[str | None], lengths: Sequence[int]) -> bytes:
    if len(rows) != len(lengths):
        raise InvalidRequestError(f"There are {len(lengths):,} sequences, but routing for {len(rows):,}.")
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        if not isinstance(row, str):
            raise InvalidRequestError(f"Datum {index} has no routing, though others have.")
        if len(row) * lengths[0] != len(rows[0] or "") * length:
            raise InvalidRequestError(f"The routing of datum {index} or of datum 0 is for another number of tokens.")
    try:
        return bytes.fromhex("".join(filter(None, rows)))
    except ValueError:
        raise InvalidRequestError("routing must be hexadecimal, as the sampler gives it.") from None


def _column(data: list[Datum], name: str) -> bytes | None:
    rows = [getattr(datum, name) for datum in data]
    if all(row is None for row in rows):
        return None
    column = array("i" if name in ID_COLUMNS else "f")
    for index, (datum, row) in enumerate(zip(data, rows, strict=True)):
        if row is None and name != "weights":
            raise InvalidRequestError(f"Datum {index} has no {name}, though others have.")
        column.fromlist(row or [1.0] * len(datum.tokens))
    return column.tobytes()
