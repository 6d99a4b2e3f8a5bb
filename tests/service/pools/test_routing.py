"""A sampler's routing on its way through the API and the log, back into a pass."""

import pytest

from pissa_serve.clients import Datum
from tests.tiny_models import tiny_model

PROMPT = [5, 17, 3, 99]


def test_a_pass_takes_the_experts_that_the_datum_names(server, client):
    pool = server.admin.start_pool(tiny_model("qwen3_moe"), name="experts")
    try:
        adapter = client.create_adapter("experts", rank=2)
        result = adapter.sampler(in_flight=True).sample(PROMPT, max_tokens=5, ignore_eos=True, routing=True).result()
        [sample] = result.samples
        ids, routing = PROMPT + sample.tokens, result.prompt_routing + sample.routing
        others = bytes((expert + 3) % 8 for expert in bytes.fromhex(routing)).hex()
        data = [Datum(tokens=ids[:-1], targets=ids[1:], routing=each) for each in (routing, others)]
        replayed, rerouted = (scores[-5:] for scores in adapter.forward_backward(data).result().logprobs)
        assert replayed == pytest.approx(sample.logprobs, abs=1e-4)
        assert rerouted != pytest.approx(sample.logprobs, abs=1e-2)
        adapter.delete()
    finally:
        server.admin.stop_pool(pool.id)
