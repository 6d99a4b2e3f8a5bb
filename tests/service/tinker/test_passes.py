"""The protobuf translation, against the SDK's own encoder and decoder."""

import numpy as np
import pytest
import tinker
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from tinker.proto.request_conv import forward_backward_request_to_proto
from tinker.proto.response_conv import deserialize_forward_backward_output

from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.columns import Columns, Scores
from pissa_serve.clients.schemas.training import Datum, Loss
from pissa_serve.service.http.tinker.messages import decode, decompressed, encode
from pissa_serve.service.http.tinker.passes import MAX_CHUNKS, MAX_DATUMS, read_pass, write_pass
from tests.service.tinker.wire import damaged, datum, pass_body

SPARSE = torch.tensor([[0, 0, 0, 7], [0, 0, 0, 0], [5, 0, 0, 0]])


def translated(body):
    return read_pass(decode("PassRequest", body))


def test_chunks_are_joined_and_settings_renamed():
    prompt = tinker.ModelInput.from_ints([1, 2]).append(tinker.EncodedTextChunk(tokens=[3]))
    inputs = {"target_tokens": [2, 3, 4], "logprobs": [0.0, -1.5, -2.0], "advantages": [0, 1, -1]}
    result = translated(pass_body([tinker.Datum(prompt, inputs)], "ppo", {"clip_low_threshold": 0.0}))
    assert result.loss == Loss(name="ppo", clip_low=0.0)
    expected = Datum(tokens=[1, 2, 3], targets=[2, 3, 4], logprobs=[0, -1.5, -2], advantages=[0, 1, -1])
    assert result.columns.model_dump() == Columns.of([expected]).model_dump()


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), min_size=1, max_size=5), st.integers(0, 99))
def test_vectors_and_dense_and_sparse_matrices_come_back_in_their_shape(shapes, seed):
    generator, sent = torch.Generator().manual_seed(seed), []
    for length, width in shapes:
        shape = (length, width) if width else (length,)
        kept = torch.rand(shape, generator=generator) < (0.1 if seed % 2 else 0.9)
        sent.append(torch.randint(1, 99, shape, generator=generator) * kept)
    request = translated(pass_body([datum([1] * len(each), target_tokens=each, weights=each / 4) for each in sent]))
    values = np.frombuffer(request.columns.targets, "<i4").astype("<f4") + np.frombuffer(request.columns.weights, "<f4")
    scores = Scores(loss=1.5, offsets=request.columns.offsets, logprobs=values.tobytes())
    output = deserialize_forward_backward_output(write_pass(scores, request.widths))
    assert output.metrics == {"loss:sum": 1.5}
    for targets, result in zip(sent, output.loss_fn_outputs, strict=True):
        assert torch.equal(result["logprobs"].to_torch(), targets * 1.25)


def sparse(shape, starts, columns, values):
    return tinker.TensorData(values, "int64", shape, sparse_crow_indices=starts, sparse_col_indices=columns)


def edited(change):
    inputs = tinker.types.ForwardBackwardInput(data=[datum([1], target_tokens=[2])], loss_fn="cross_entropy")
    message = forward_backward_request_to_proto(tinker.types.ForwardBackwardRequest(inputs, "run", 1))
    change(message)
    return message.SerializeToString()


def targeting(targets, tokens=(1, 2), **inputs):
    return pass_body([datum(tokens, target_tokens=targets, **inputs)])


def under_gspo(**inputs):
    return pass_body([datum([1, 2], target_tokens=[2, 3], logprobs=[0, -1], advantages=[0, 1], **inputs)], "gspo")


REFUSALS = {
    "loss 'dpo' is not supported": pass_body([], "dpo"),
    "loss 'stable_reinforce' is not supported. Set loss_fn": pass_body([], "stable_reinforce"),
    "'entropy' in loss_fn_config": pass_body([], "ppo", {"entropy": 1.0}),
    "cross_entropy has no setting beta": pass_body([], "cross_entropy", {"beta": 1.0}),
    "beta must be a number": pass_body([], "dro", {"beta": "high"}),
    "Datum 0: 'entropy' in loss_fn_inputs": targeting([1, 2], entropy=torch.ones(2)),
    "cross_entropy does not use sequence_ratio_mask": targeting([1, 2], sequence_ratio_mask=[1, 1]),
    "gspo needs sequence_ratio_mask": under_gspo(),
    "zeros and ones": under_gspo(sequence_ratio_mask=[0.5, 1]),
    "every token with an advantage": under_gspo(sequence_ratio_mask=[1, 0]),
    "target_tokens is required": pass_body([datum([1])]),
    "2 tokens but 1 targets": targeting([1]),
    "weights has the shape": targeting([1, 2], weights=[1.0]),
    "finite": targeting([1, 2], weights=[1.0, float("nan")]),
    "whole number": targeting(torch.tensor([1.5, 2])),
    "a token's id": targeting([1, 2**32 + 1]),
    "Datum 0: the loss ppo needs logprobs": pass_body([datum([1], target_tokens=[1])], "ppo"),
    "batch is empty": pass_body([]),
    "vector or a matrix": targeting(torch.ones(2, 2, 2, dtype=torch.int64)),
    "exceeds the": targeting(sparse([2, 2**40], [0, 0, 0], [], [])),
    "Each column": targeting(sparse([2, MAX_DATUMS + 1], [0, 0, 0], [], [])),
    "Datum 1: A tensor of the shape": pass_body(
        [datum([1], target_tokens=[1]), datum([1] * 2**10, target_tokens=sparse([2**10, 2**11], [0] * 1025, [], []))]
    ),
    "indices do not fit": targeting(sparse([2, 2], [0, 1, 1], [-1], [5])),
    "same entry twice": targeting(sparse([2, 2], [0, 2, 2], [1, 1], [5, 6])),
    "type image": edited(lambda message: setattr(message.data[0].model_input.add().image, "format", "png")),
    "head_losses": edited(lambda message: setattr(message.head_losses["value"], "loss_fn", "mse")),
    "Field 15 of": pass_body([]) + b"\x78\x01",
    "16,384 datums": encode("PassRequest", loss_fn="ppo", data=[b""] * (MAX_DATUMS + 1)),
    "131,072 chunks": encode("PassRequest", loss_fn="ppo", data=[encode("Datum", chunks=[b""] * (MAX_CHUNKS + 1))]),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_refusal_names_its_cause(words):
    with pytest.raises(PissaError, match=words):
        translated(REFUSALS[words])


SOUND = pass_body(
    [datum([1, 2, 3], target_tokens=SPARSE, weights=SPARSE / 2), datum([4], target_tokens=[5])], "dro", {"beta": 0.1}
)


@settings(max_examples=1000)
@given(
    st.tuples(damaged(SOUND) | st.binary(), st.just(""))
    | st.tuples(damaged(zstandard.compress(SOUND)), st.just("zstd"))
)
def test_a_damaged_body_is_read_or_refused_as_the_senders_fault(sent):
    try:
        translated(decompressed(*sent, limit=2**16))
    except PissaError as error:
        assert error.status in (413, 422)
