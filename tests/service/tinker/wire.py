"""Request bodies, as the SDK encodes them and damaged."""

import tinker
from tinker.proto.request_conv import forward_backward_request_to_proto


def datum(tokens, **inputs):
    return tinker.Datum(tinker.ModelInput.from_ints(list(tokens)), inputs)


def pass_body(data, loss="cross_entropy", config=None, model_id="run", seq_id=1):
    inputs = tinker.types.ForwardBackwardInput(data=data, loss_fn=loss, loss_fn_config=config)
    request = tinker.types.ForwardBackwardRequest(forward_backward_input=inputs, model_id=model_id, seq_id=seq_id)
    return forward_backward_request_to_proto(request).SerializeToString()


def mutations(body, generator, count):
    """Copies with a few bytes replaced, removed or inserted."""
    for _ in range(count):
        damaged = bytearray(body)
        for _ in range(generator.randint(1, 3)):
            start = generator.randrange(len(damaged))
            removed, inserted = generator.choice([(1, 1), (1, 1), (1, 1), (8, 8), (3, 0), (0, 2)])
            damaged[start : start + removed] = generator.randbytes(inserted)
        yield bytes(damaged)
