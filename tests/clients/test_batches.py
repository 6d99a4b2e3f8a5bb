"""Columns, and how the SDK cuts them into parts."""

import struct

import msgpack
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.clients import Client, Columns, Datum, Loss, errors
from pissa_serve.clients.schemas.columns import Scores, TrainStepBatch
from pissa_serve.clients.sdk import batches
from pissa_serve.clients.sdk.batches import ENVELOPE_BYTES, split

IDS, FLOATS = st.integers(0, 2**31 - 1), st.floats(allow_nan=False, allow_infinity=False, width=32)
CODES = {"tokens": "i", "targets": "i", "weights": "f", "logprobs": "f", "advantages": "f"}


@st.composite
def datums(draw):
    names = ["tokens", "targets", *draw(st.sampled_from([(), ("weights",), ("weights", "logprobs", "advantages")]))]

    def datum(length):
        rows = {
            name: st.lists(IDS if CODES[name] == "i" else FLOATS, min_size=length, max_size=length) for name in names
        }
        return st.builds(Datum, **rows)

    return draw(st.lists(st.integers(1, 5).flatmap(datum), min_size=1, max_size=6))


def of_lengths(lengths, *floats):
    ids = np.arange(sum(lengths))
    return Columns.from_arrays(ids, ids, lengths=lengths, **dict.fromkeys(floats, ids))


@given(datums(), st.data())
def test_columns_hold_the_datums_in_little_endian(data, more):
    columns = Columns.of(data)
    for name, code in CODES.items():
        values = [value for datum in data for value in getattr(datum, name) or ()]
        assert getattr(columns, name) == (struct.pack(f"<{len(values)}{code}", *values) or None)
    assert columns.lengths == [len(datum.tokens) for datum in data]
    start = more.draw(st.integers(0, len(data) - 1))
    stop = more.draw(st.integers(start + 1, len(data)))
    assert columns.sequences(start, stop).model_dump() == Columns.of(data[start:stop]).model_dump()
    if columns.weights:
        scores = Scores(loss=0, offsets=columns.offsets, logprobs=columns.weights)
        assert scores.as_lists().logprobs == [datum.weights for datum in data]


@given(datums(), st.sampled_from([np.array, torch.tensor]))
def test_every_form_of_array_gives_the_datums_columns(data, array):
    rows = {name: [getattr(datum, name) for datum in data] for name in CODES if getattr(data[0], name)}
    lengths = array([len(datum.tokens) for datum in data])
    forms = [
        {name: list(map(array, values)) for name, values in rows.items()},
        {name: array([v for row in values for v in row]) for name, values in rows.items()} | {"lengths": lengths},
        {name: array([row + [-100] * (5 - len(row)) for row in values]) for name, values in rows.items()}
        | {"lengths": lengths},
    ]
    assert [Columns.from_arrays(**form) for form in forms] == [Columns.of(data)] * 3


def test_tensors_may_be_views_in_any_dtype_and_need_gradients():
    ids, mask = torch.tensor([[1, 2, 3], [4, 5, 6]], dtype=torch.int16), torch.tensor([[False, True]] * 2)
    halves = torch.full((2, 2), 0.5, dtype=torch.bfloat16, requires_grad=True)
    rest = {"weights": [0, 1], "logprobs": [0.5, 0.5], "advantages": [0.5, 0.5]}
    assert Columns.from_arrays(ids[:, :-1], ids[:, 1:], weights=mask, logprobs=halves, advantages=halves) == Columns.of(
        [Datum(tokens=[1, 2], targets=[2, 3], **rest), Datum(tokens=[4, 5], targets=[5, 6], **rest)]
    )


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tokens": np.ones((2, 3))}, "tokens must hold integers"),
        ({"targets": np.full((2, 3), -100)}, "-100, which is not a token id"),
        ({"targets": np.full((2, 3), 2**32 + 1)}, "4294967297, which is not a token id"),
        ({"targets": np.ones((3, 2), int)}, "another shape"),
        ({"weights": np.full((2, 3), np.nan)}, "not finite"),
        ({"weights": np.full((2, 3), 1e39)}, "not finite"),
        ({"tokens": [[1, 2, 3]]}, "For lists: Datum"),
        ({"tokens": np.ones((1, 2, 3), int)}, "one row for each sequence"),
        ({"tokens": np.ones((2, 0), int)}, "an empty sequence"),
        ({"tokens": [], "targets": []}, "The batch is empty"),
        ({"lengths": [3, 4]}, "at least that long"),
        ({"lengths": [3, 0]}, "above zero"),
        ({"tokens": np.ones(6, int), "lengths": [3, 2]}, "add up to 5"),
    ],
)
def test_bad_arrays_are_refused(change, cause):
    with pytest.raises(errors.InvalidRequestError, match=cause):
        Columns.from_arrays(**{"tokens": np.ones((2, 3), int), "targets": np.ones((2, 3), int)} | change)


@pytest.mark.parametrize("data", [[], None, "text", Datum(tokens=[1], targets=[2]), [{"tokens": [1]}]])
def test_what_is_no_batch_is_refused(data):
    with pytest.raises(errors.InvalidRequestError, match="data"):
        batches.as_columns(data)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=40), st.integers(ENVELOPE_BYTES + 1, 5000), st.booleans())
def test_parts_hold_every_sequence_once_and_fit_their_bodies(lengths, limit, weighted):
    columns = of_lengths(lengths, *["weights"] * weighted)
    runs, loss = split(columns, limit), Loss(name="ppo", clip_low=0.1, clip_high=2)
    assert [index for run in runs for index in run] == list(range(len(lengths)))
    for run in runs:
        request = TrainStepBatch(columns=columns.sequences(run.start, run.stop), loss=loss, learning_rate=1)
        assert len(run) == 1 or len(msgpack.packb(request.model_dump())) <= limit
        with_next = lengths[run.start : run.stop + 1]
        assert run is runs[-1] or ENVELOPE_BYTES + sum(4 + length * (8 + 4 * weighted) for length in with_next) > limit


def test_a_refused_size_is_split_smaller_and_remembered(stand_in):
    adapter, columns = Client(stand_in.url, "tml-x", body_bytes=4000).adapter("a"), of_lengths([100] * 8)
    stand_in.max_body = 2200
    adapter.forward(columns)
    parts = msgpack.unpackb(stand_in.bodies[0])["parts"]
    sent = [stand_in.parts[f"/v1/batches/{parts['batch']}/parts/{number}"] for number in range(parts["count"])]
    assert b"".join(part["tokens"] for part in sent) == columns.tokens
    adapter.forward(columns)
    assert [method for method, _ in stand_in.calls] == ["PUT", "DELETE", *(["PUT"] * 4 + ["POST"]) * 2]
    for lengths in ([300], [100, 300]):
        with pytest.raises(errors.TooLargeError, match=rf"Sequence {len(lengths) - 1} has 300 tokens.*takes 2,200"):
            adapter.forward(of_lengths(lengths))


def test_the_parts_of_a_refused_request_are_dropped(stand_in, monkeypatch):
    adapter = Client(stand_in.url, "tml-x", body_bytes=1024).adapter("a")
    stand_in.refuse = lambda path: path.endswith("/forward") and (422, "invalid_request")
    with pytest.raises(errors.InvalidRequestError):
        adapter.forward(of_lengths([100] * 2))
    assert stand_in.calls[-1] == ("DELETE", stand_in.calls[0][1].removesuffix("/parts/0"))
    monkeypatch.setattr(batches, "MAX_PARTS", 1)
    with pytest.raises(errors.TooLargeError, match="needs 2 parts"):
        adapter.forward(of_lengths([100] * 2))
