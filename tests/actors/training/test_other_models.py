"""Models that transformers runs: training, mixing, sampling and exports against transformers with PEFT."""

import itertools
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel

from pissa_serve.actors.adapters.export import export_merged, export_peft
from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.adapters.spec import AdapterSpec, FromPeft
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.oracle import joined
from tests.actors.training.other_models import (
    OTHERS,
    PeftOracle,
    load,
    logits_alone,
    open_pool,
    other_model,
    outline,
    scores,
)
from tests.actors.training.pool import ADAM, assert_near, batch, read_state, spec, succeeded
from tests.ranks import run_ranks

pytestmark = pytest.mark.parametrize("family", OTHERS)
STEPS = [batch(step, (10, 15, 12, 13)) for step in range(3)]
"""On both sides of the rotary scalings' limit, and near enough in length to be padded together."""
PROBE = batch(9, (14, 11))
DRAWN = {"max_tokens": 6, "ignore_eos": True, "prompt_logprobs": True}
REQUESTS = [
    ("frozen", DRAWN | {"prompt": [5, 17, 99, 3, 42, 8, 77, 61, 90], "num_samples": 3, "stop": tuple(range(10, 35))}),
    (None, DRAWN | {"prompt": [9, 4], "max_tokens": 9}),
    ("frozen", DRAWN | {"prompt": [7], "temperature": 0}),  # this one joins midway
]
SAMPLED_ON_TWO = ("gpt2", "lfm2")


def train_beside_others(pool):
    """In each pass, a tenant with another adapter, and one whose rows are all NaN."""
    targets = tuple(dict.fromkeys(p.target for p in pool.stage.architecture.projections))
    pool.create("a", spec("pissa", rank=2, alpha=3, targets=targets))
    for name in ("neighbour", "broken"):
        pool.create(name, spec(rank=3))
    pool.store.resident("broken").tensors["weight"].fill_(torch.nan)
    seen = SimpleNamespace(start=pool.state("a"), logprobs=[])
    for data in STEPS:
        results = pool.passes({"neighbour": batch(7, (15, 11)), "a": data, "broken": batch(8, (15, 10))})
        assert isinstance(results["broken"], InvalidRequestError)
        seen.logprobs.append(joined(succeeded(results["a"])))
        if data is STEPS[-1]:
            seen.pending = pool.state("a")
        pool.optimize("a")
        pool.optimize("neighbour")
    seen.checkpoint = pool.save("a")
    seen.abilities = pool.stage.abilities
    return seen


def exchange(pool, seen, folder, output):
    seen.probe = joined(pool.forward("a", PROBE))
    seen.alone = torch.cat([joined(pool.forward("a", [datum])) for datum in PROBE])
    seen.mixed = joined(pool.passes({"neighbour": batch(1, (14, 12)), "a": PROBE, None: PROBE}, backward=False)["a"])
    seen.peft, seen.merged = str(output / "peft"), str(output / "merged")
    export_peft(seen.checkpoint, *outline(folder), seen.peft)
    export_merged(seen.checkpoint, *outline(folder), seen.merged)
    settings = read_peft_adapter(open_store(seen.peft), pool.stage.architecture, pool.base).settings
    pool.create("imported", AdapterSpec(settings, "lora"), FromPeft(seen.peft))
    seen.imported = joined(pool.forward("imported", PROBE))


def every_family(folders, scratch):
    """Two ranks also recompute."""
    alone, seen = torch.distributed.get_world_size() == 1, {}
    for family, folder in folders.items():
        pool = open_pool(folder, scratch, recompute=not alone)
        seen[family] = train_beside_others(pool)
        if alone or family in SAMPLED_ON_TWO:
            pool.freeze("a", "frozen")
            seen[family].samples = sample(pool, *REQUESTS)
        if alone:
            exchange(pool, seen[family], folder, scratch / family)
    return seen


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """By the number of ranks, and then by family."""
    folders = {family: other_model(family) for family in OTHERS}
    return {ranks: run_ranks(ranks, every_family, folders, tmp_path_factory.mktemp("others"))[0] for ranks in (1, 2)}


def test_it_is_no_megatron_family_and_takes_every_shortcut_that_is_right_for_it(family, runs):
    source, _ = outline(other_model(family))
    assert read_architecture(source.config, source.shapes) is None
    abilities = runs[1][family].abilities
    # Llama 4 scales its queries by the cache's length, which padding would change.
    assert (abilities.mixes, abilities.caches, abilities.joins) == (True, True, family != "llama4_text")


@pytest.mark.parametrize("ranks", [1, 2])
def test_logprobs_gradients_and_three_steps_equal_pefts(family, ranks, runs):
    seen = runs[ranks][family]
    oracle = PeftOracle(other_model(family), seen.start, 1.5)
    for data, logprobs in zip(STEPS, seen.logprobs, strict=True):
        torch.testing.assert_close(logprobs, oracle.backward(data), rtol=0, atol=1e-4)
        gradients = {f"{name}.grad": weight.grad.clone() for name, weight in oracle.weights.items()}
        oracle.step(ADAM)
    assert_near({name: seen.pending[name] for name in gradients}, gradients, 1e-4)
    assert_near(read_state(seen.checkpoint), oracle.state(), 1e-4)


def test_packed_and_mixed_equal_alone(family, runs):
    seen = runs[1][family]
    for together in (seen.probe, seen.mixed):
        torch.testing.assert_close(together, seen.alone, rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@torch.no_grad()
def test_stock_peft_a_merged_model_and_an_import_equal_the_trained_adapter(family, runs):
    seen, base = runs[1][family], load(other_model(family))
    assert (scores(base, PROBE) - seen.probe).abs().mean() > 0.01
    adapted = PeftModel.from_pretrained(base, seen.peft).eval()
    for other in (scores(adapted, PROBE), scores(load(seen.merged), PROBE), seen.imported):
        torch.testing.assert_close(other, seen.probe, rtol=0, atol=1e-4)


@torch.no_grad()
def test_each_sampled_token_has_the_logprob_of_a_full_pass_over_those_before_it(family, runs):
    seen = runs[1][family]
    models = {None: load(other_model(family)), "frozen": load(seen.merged)}
    results = seen.samples + (runs[2][family].samples if family in SAMPLED_ON_TWO else [])
    for (sampler, request), result in zip(itertools.cycle(REQUESTS), results):
        model, prompt = models[sampler], request["prompt"]
        expected = logits_alone(model, prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        assert result.prompt_logprobs[1:] == pytest.approx(expected.tolist(), abs=1e-4)
        for each in result.samples:
            ids = prompt + each.tokens
            if "rope_parameters" in OTHERS[family]:  # each length has its own frequencies
                logits = torch.stack([logits_alone(model, ids[:end])[-1] for end in range(len(prompt), len(ids))])
            else:
                logits = logits_alone(model, ids[:-1])[len(prompt) - 1 :]
            expected = logits.log_softmax(-1)[range(len(logits)), each.tokens]
            assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
            assert request.get("temperature", 1) or each.tokens == logits.argmax(1).tolist()
