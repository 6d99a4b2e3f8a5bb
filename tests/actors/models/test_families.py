"""Every Megatron family trains, samples and exports as transformers and PEFT say, on one rank and on several.

All models of one layout run in one group of ranks, one after the other.
"""

import functools
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from pissa_serve.actors.adapters.export import export_merged, export_peft
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import Datum
from tests.actors.training.oracle import AdamOracle, ModelOracle, joined
from tests.actors.training.pool import ADAM, assert_near, batch, describe, from_first_rank, read_state, run_pools, spec
from tests.tiny_models import FAMILIES, WITH_TOWERS, renamed, tiny_model, tiny_model_with_tower

THREE_LAYERS = {"num_hidden_layers": 3}
HYBRID = THREE_LAYERS | {"layer_types": ["linear_attention", "linear_attention", "full_attention"]}
ONLY_HEAD = "a tied model that stores only its head"
ONE_RANK = {family: (family, {}, {}) for family in (*FAMILIES, *WITH_TOWERS, ONLY_HEAD)}
FOUR_RANKS = {
    "llama, 2 key heads on 4 ranks": ("llama", {"num_key_value_heads": 2, "attention_bias": True}, {"tp": 4}),
    "granite, 3 layers in 2 stages": ("granite", THREE_LAYERS, {"tp": 2, "pp": 2}),
    "qwen3_5_text, a stage without attention": ("qwen3_5_text", HYBRID, {"tp": 2, "pp": 2}),
    "qwen3_5_moe_text, sharded": ("qwen3_5_moe_text", {}, {"tp": 2, "ep": 2, "etp": 2}),
    "qwen3_next, sharded": ("qwen3_next", {}, {"tp": 4, "ep": 4, "etp": 1}),
    "gpt_oss, sharded": ("gpt_oss", {}, {"tp": 2, "ep": 2, "etp": 2}),
    "deepseek_v3, sharded": ("deepseek_v3", {}, {"tp": 4, "ep": 4, "etp": 1}),
    "deepseek_v3, plain queries": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}, {"tp": 2, "pp": 2}),
    "glm4_moe, sharded": ("glm4_moe", {}, {"tp": 2, "ep": 2, "etp": 2}),
    "gemma3_text, sharded": ("gemma3_text", {"num_key_value_heads": 1}, {"tp": 2, "pp": 2}),
    "smollm3, sharded": ("smollm3", {}, {"tp": 2, "pp": 2}),
    "olmo2, sharded": ("olmo2", {"num_key_value_heads": 2}, {"tp": 4}),
    "phi3, sharded": ("phi3", {"num_key_value_heads": 2}, {"tp": 4}),
}
CASES = ONE_RANK | FOUR_RANKS
# The longest spans three of the delta rule's chunks, and one is shorter than its convolution.
STEPS = [{"pissa": batch(1, (9, 131)), "lora": batch(2, (2, 20))}]
STEPS += [{"pissa": batch(seed, (7,)), "lora": batch(seed + 1, (6,))} for seed in (3, 5)]
PROMPTS = [[5, 17], batch(7, (67,))[0].tokens]


def model_of(case):
    family, config, _ = CASES[case]
    if case == ONLY_HEAD:
        return renamed(tiny_model("llama"), "model.embed_tokens", "lm_head")
    return tiny_model_with_tower(family) if family in WITH_TOWERS else tiny_model(family, **config)


def train_and_sample(pool):
    """PiSSA is on everything but the head. LoRA is on all that PEFT adapts as a module, and they share each pass."""
    dense = [p.name for p in pool.stage.architecture.projections if p.expert is None]
    pool.create("pissa", spec("pissa", 4, alpha=8))
    pool.create("lora", spec("lora", 3, seed=5, targets=tuple(dense)))
    seen = SimpleNamespace(starts={name: pool.state(name) for name in ("pissa", "lora")}, passes=[], norms=[])
    for number, step in enumerate(STEPS):
        seen.passes.append(pool.passes(step))
        if number == 0:
            seen.first_gradients = {name: pool.state(name) for name in step}
        seen.norms.append({name: pool.optimize(name).grad_norm for name in step})
    seen.checkpoints = {name: pool.save(name) for name in seen.starts}
    pool.freeze("pissa", "frozen")
    requests = [SampleRequest(prompt=prompt, num_samples=2, max_tokens=6, ignore_eos=True) for prompt in PROMPTS]
    ended = from_first_rank(pool.sample([SampleWork(str(n), "frozen", each, n) for n, each in enumerate(requests)], 6))
    seen.samples = [(prompt, sample) for n, prompt in enumerate(PROMPTS) for sample in ended[str(n)].samples]
    return seen


@pytest.fixture(scope="module")
def outcome_of(tmp_path_factory):
    @functools.cache
    def on_layout(**layout):
        cases = [case for case in CASES if CASES[case][2] == layout]
        models, scratch = map(model_of, cases), tmp_path_factory.mktemp("families")
        outcomes = run_pools(models, scratch, train_and_sample, layout=layout, recompute="pp" in layout)
        return dict(zip(cases, outcomes, strict=True))

    return lambda case: on_layout(**CASES[case][2])[case]


def logprobs_of(model, data):
    scores = []
    for datum in data:
        logits = model(torch.tensor([datum.tokens])).logits[0]
        scores.append(logits.log_softmax(-1).gather(1, torch.tensor(datum.targets)[:, None])[:, 0])
    return torch.cat(scores)


class PeftOracle(ModelOracle):
    """Stock PEFT's LoRA, starting from the same factors."""

    def __init__(self, folder, state):
        AdamOracle.__init__(self, state)
        targets = sorted({name.rpartition(".")[0] for name in self.weights})
        base = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = get_peft_model(base, LoraConfig(r=3, lora_alpha=3, target_modules=targets))
        for name, weight in self.weights.items():
            module = base.get_submodule(f"{name}.default")
            del module.weight
            module.weight = weight

    def logprobs(self, data):
        return logprobs_of(self.model, data)


def assert_trained_alike(oracle, seen, name):
    for number, step in enumerate(STEPS):
        _, logprobs = oracle.backward(step[name])
        torch.testing.assert_close(joined(seen.passes[number][name]), logprobs, rtol=0, atol=1e-4)
        if number == 0:
            gradients = {f"{key}.grad": weight.grad for key, weight in oracle.weights.items()}
            assert_near({key: seen.first_gradients[name][key] for key in gradients}, gradients, 1e-4)
        assert seen.norms[number][name] == pytest.approx(oracle.step(ADAM), rel=1e-4)
    assert_near(read_state(seen.checkpoints[name]), oracle.state(), 1e-4)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("case", CASES)
def test_a_family_trains_samples_and_exports_like_its_oracles(case, outcome_of, tmp_path):
    """The oracles take each sequence alone, and never use a cache."""
    folder, seen = model_of(case), outcome_of(case)
    assert_trained_alike(PeftOracle(folder, seen.starts["lora"]), seen, "lora")
    assert_trained_alike(ModelOracle(folder, seen.starts["pissa"], 2.0), seen, "pissa")
    lora = ModelOracle(folder, read_state(seen.checkpoints["lora"]), 1.0)
    pissa = ModelOracle(folder, read_state(seen.checkpoints["pissa"]), 2.0)
    for prompt, sample in seen.samples:
        ids = [*prompt, *sample.tokens]
        expected = pissa.logprobs([Datum(tokens=ids[:-1], targets=ids[1:])])[len(prompt) - 1 :]
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
    if case in ONE_RANK:
        assert_exports_load(folder, seen, lora, pissa, tmp_path)


def assert_exports_load(folder, seen, lora, pissa, scratch):
    source, architecture = describe(folder)
    export_peft(seen.checkpoints["pissa"], source, architecture, str(scratch / "peft"))
    export_merged(seen.checkpoints["lora"], source, architecture, str(scratch / "merged"))
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), scratch / "peft")
    merged = AutoModelForCausalLM.from_pretrained(scratch / "merged")
    for model, oracle in ((adapted, pissa), (merged, lora)):
        data = batch(9, (12,))
        torch.testing.assert_close(logprobs_of(model, data), oracle.logprobs(data), rtol=0, atol=1e-4)
