"""Request bodies, as the SDK encodes them and damaged."""

import tinker
from hypothesis import strategies as st
from tinker.proto.request_conv import forward_backward_request_to_proto


def datum(tokens, **inputs):
    return tinker.Datum(tinker.ModelInput.from_ints(list(tokens)), inputs)


def pass_body(data, loss="cross_entropy", config=None, model_id="run", seq_id=1):
    inputs = tinker.types.ForwardBackwardInput(data=data, loss_fn=loss, loss_fn_config=config)
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=inputs, model_id=model_id, seq_id=seq_id)
    return forward_backward_request_to_proto(request).SerializeToString()


@st.composite
def damaged(draw, body):
    """A copy with a few bytes replaced, removed or inserted."""
    copy = bytearray(body)
    for start in draw(st.lists(st.sampled_from(range(len(body))), min_size=1, max_size=3)):
        removed, inserted = draw(st.sampled_from([(1, 1), (8, 8), (3, 0), (0, 2)]))
        copy[start : start + removed] = draw(st.binary(min_size=inserted, max_size=inserted))
    return bytes(copy)
