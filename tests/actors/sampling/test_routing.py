"""The sampler's routing, its replay in a pass, and the scores of chosen tokens: against transformers."""

from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from pissa_serve.actors.models.routing import RoutingShape, routing_shape
from pissa_serve.actors.sampling.orders import SampleWork, check_wanted_routing, sample_length
from pissa_serve.actors.training.orders import check_routing
from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import Datum
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.oracle import ModelOracle, joined
from tests.actors.training.pool import assert_near, batch, describe, run_pools, spec
from tests.tiny_models import tiny_model

PROMPT = list(range(30, 51))
TARGETS = [(20, 7), (1, 130), (9, 0), (9, 64), (20, 7), (8, 3)]
SHAPE = RoutingShape(layers=2, top_k=2, experts=8)


def rerouted(datum, shape, first):
    """With other experts from this token on."""
    routing = shape.read(bytes.fromhex(datum.routing)).copy()
    routing[first:] = (routing[first:] + 3) % shape.experts
    return datum.model_copy(update={"routing": routing.tobytes().hex()})


def sample_and_replay(pool):
    for name in ("replaying", "free"):
        pool.create(name, spec(rank=2))
        pool.train(name, batch(0, (6,)))
    pool.freeze("replaying", "frozen")
    asked = {"prompt": PROMPT, "num_samples": 2, "max_tokens": 4, "ignore_eos": True}
    wanted = asked | {"routing": True, "prompt_targets": TARGETS}
    plain, *results = sample(pool, (None, asked), ("frozen", wanted), ("frozen", wanted | {"seed": 1}))
    assert plain.prompt_routing is None and plain.samples[0].routing is None
    data = []
    for result in results:
        for each in result.samples:
            ids, routing = PROMPT + each.tokens, result.prompt_routing + each.routing
            data.append(Datum(tokens=ids[:-1], targets=ids[1:], weights=[1] * 24, routing=routing))
    shape = routing_shape(pool.stage.architecture)
    forced = [data[0], rerouted(data[0], shape, 11), rerouted(data[1], shape, 0), data[2]]
    passed = pool.passes({"free": batch(1), "replaying": forced})
    return results, data, forced, passed, {name: pool.state(name) for name in passed}


def with_routers(oracle, datum, choose):
    """The datum's scores, where `choose(layer, own choice)` stands in for each router's last `topk`."""
    layers = [n for n, layer in enumerate(oracle.model.model.layers) if hasattr(layer.mlp, "experts")]
    config, topk = oracle.model.config, torch.topk
    count = getattr(config, "n_routed_experts", None) or config.num_local_experts

    def replaced(scores, k, *arguments, **options):
        best, chosen = topk(scores, k, *arguments, **options)
        if scores.shape != (len(datum.tokens), count):
            return best, chosen
        chosen = choose(layers.pop(0), chosen)
        return scores.gather(1, chosen), chosen

    with mock.patch.object(torch, "topk", replaced):
        logprobs = oracle.logprobs([datum])
    assert not layers
    return logprobs


@pytest.mark.parametrize(
    ("families", "layout"),
    [
        (("qwen3_moe", "gpt_oss", "deepseek_v3"), {}),
        (("qwen3_moe",), {"tp": 2, "pp": 2}),
        (("qwen3_moe",), {"ep": 2, "ranks": 2}),
    ],
    ids=str,
)
def test_routing_is_reported_and_replayed_and_chosen_tokens_are_scored(families, layout, tmp_path):
    models = list(map(tiny_model, families))
    seen = run_pools(models, tmp_path, sample_and_replay, layout=layout, micro_batch_tokens=8, recompute=True)
    for model, (results, data, forced, passed, states) in zip(models, seen, strict=True):
        shape, oracle = routing_shape(describe(model)[1]), ModelOracle(model, states["replaying"], 1.0)

        def given(datum, layer, shape=shape):
            return torch.from_numpy(shape.read(bytes.fromhex(datum.routing))[:, layer].astype(np.int64))

        for datum in data:

            def compare(layer, chosen, datum=datum):
                assert given(datum, layer).sort().values.tolist() == chosen.sort().values.tolist()
                return chosen

            with_routers(oracle, datum, compare)

        scores = torch.cat([with_routers(oracle, each, lambda n, _, each=each: given(each, n)) for each in forced])
        (-scores.sum()).backward()
        assert (scores[11:24] - scores[35:48]).abs().max() > 1e-3
        torch.testing.assert_close(joined(passed["replaying"]), scores, rtol=0, atol=1e-5)
        gradients = {f"{key}.grad": weight.grad for key, weight in oracle.weights.items()}
        assert_near({key: states["replaying"][key] for key in gradients}, gradients)
        free = ModelOracle(model, states["free"], 1.0).logprobs(batch(1))
        torch.testing.assert_close(joined(passed["free"]), free, rtol=0, atol=1e-5)

        chosen = [Datum(tokens=PROMPT[:at], targets=[token] * at) for at, token in TARGETS]
        expected = [oracle.logprobs([each])[-1].item() for each in chosen]
        assert all(result.prompt_target_logprobs == pytest.approx(expected, abs=1e-5) for result in results)


def targets_after_a_kept_prefix(pool):
    request = SampleRequest(prompt=PROMPT, max_tokens=1, prompt_targets=[(19, 5), (20, 6)])
    return [pool.sample([SampleWork(name, None, request, 0, "ann")], 4)[name] for name in "ab"]


def test_a_kept_prefix_serves_up_to_the_first_chosen_token(tmp_path):
    [(first, second)] = run_pools([tiny_model("llama")], tmp_path, targets_after_a_kept_prefix)
    logits = AutoModelForCausalLM.from_pretrained(tiny_model("llama"))(torch.tensor([PROMPT])).logits[0]
    expected = logits.log_softmax(1)[[18, 19], [5, 6]].tolist()
    assert (first.cached_tokens, second.cached_tokens) == (0, 18)
    assert second.prompt_target_logprobs == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("routing", "shape", "cause"),
    [
        ("00010203" * 2, None, "no routing to replay"),
        ("000102" * 2, SHAPE, "3 bytes for each token, and this model's has 4"),
        ("00010208" * 2, SHAPE, "the expert 8, but the model has 8"),
    ],
)
def test_routing_that_does_not_suit_the_model_is_refused(routing, shape, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        check_routing(Columns.of([Datum(tokens=[1, 2], targets=[2, 3], routing=routing)]), shape)


def test_routing_stays_with_its_sequence_and_none_may_lack_it():
    data = [Datum(tokens=[n] * n, targets=[n] * n, routing=f"0{n}0{n}" * n) for n in (1, 2, 3)]
    columns = Columns.of(data)
    assert columns.picked([2, 0]).routing == Columns.of([data[2], data[0]]).routing
    assert columns.sequences(1, 2).routing == bytes([2] * 4)
    rows = [np.array(each.tokens) for each in data]
    assert Columns.from_arrays(rows, rows, routing=[each.routing for each in data]).routing == columns.routing
    for other, cause in ((None, "Datum 1 has no routing"), ("01", "another number of tokens")):
        with pytest.raises(InvalidRequestError, match=cause):
            Columns.of([data[0], Datum(tokens=[1], targets=[1], routing=other)])


def test_requests_beyond_the_limits_are_refused():
    with pytest.raises(TooLargeError, match="holds the routing of 174,762"):
        check_wanted_routing(SampleRequest(prompt=[1], num_samples=64, routing=True), 4096, RoutingShape(48, 8, 128))
    for target, cause in (((2, 0), "beyond the prompt's end"), ((1, 131), "prompt_targets has the token 131")):
        with pytest.raises(InvalidRequestError, match=cause):
            sample_length(SampleRequest(prompt=[1, 2], prompt_targets=[target]), 131, 256, None)
