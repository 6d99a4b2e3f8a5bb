"""Models that transformers runs: what is refused, what falls back on a slower way, and what a GPU is asked for."""

from contextlib import contextmanager

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import _disable_current_modes

from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.adapters.spec import AdapterSpec, FromPeft
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ModelError
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.oracle import joined
from tests.actors.training.other_models import load, logits_alone, open_pool, other_model, outline, scores
from tests.actors.training.pool import batch, spec
from tests.ranks import run_ranks
from tests.second_device import card, run_on_second_device
from tests.tiny_models import tiny_model

DRAWN = {"prompt": [5, 17, 99], "num_samples": 3, "max_tokens": 5, "ignore_eos": True}
PROBE = batch(9, (12, 11))


def assert_sampled_from(model, prompt, result):
    for each in result.samples:
        logits = logits_alone(model, prompt + each.tokens[:-1])[len(prompt) - 1 :]
        expected = logits.log_softmax(-1)[range(len(logits)), each.tokens]
        assert each.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


def refusals(bidirectional, causal, scratch):
    from transformers import GPT2LMHeadModel
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    with pytest.raises(ModelError, match="depends on later tokens"):
        open_pool(bidirectional, scratch)

    def penalize_repeats(self, input_ids, **options):
        output = forward(self, input_ids=input_ids, **options)
        if output.logits.shape[1]:
            output.logits = output.logits.scatter(2, input_ids[:, :, None], -5.0)
        return output

    forward, GPT2LMHeadModel.forward = GPT2LMHeadModel.forward, penalize_repeats
    with pytest.raises(ModelError, match="logits cannot be computed a few rows at a time"):
        open_pool(causal, scratch)
    GPT2LMHeadModel.forward = forward
    GPT2MLP.forward = lambda self, hidden: self.c_proj(self.act(hidden @ self.c_fc.weight))
    with pytest.raises(ModelError, match=r"mlp\.c_fc is read and not called"):
        open_pool(causal, scratch)


def test_a_model_that_would_be_silently_wrong_is_refused(tmp_path):
    run_ranks(1, refusals, tiny_model("bert", is_decoder=False), other_model("gpt2"), tmp_path)


def with_time_first(folder, scratch):
    from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

    forward = GPT2MLP.forward
    GPT2MLP.forward = lambda self, hidden: forward(self, hidden.transpose(0, 1).contiguous()).transpose(0, 1)
    pool = open_pool(folder, scratch)
    assert not pool.stage.abilities.mixes
    pool.create("a", spec())
    pool.train("a", PROBE)
    mixed = pool.passes({None: PROBE, "a": PROBE}, backward=False)
    for name, result in mixed.items():
        torch.testing.assert_close(joined(result), joined(pool.forward(name, PROBE)), rtol=0, atol=2e-5)


def test_adapters_take_turns_where_a_model_rearranges_its_rows(tmp_path):
    run_ranks(1, with_time_first, other_model("gpt2"), tmp_path)


def sampled(folder, scratch, requests, **settings):
    pool, widest = open_pool(folder, scratch, **settings), [0]
    pool.stage.runner.layers[0].register_forward_pre_hook(lambda _, args: widest.append(len(args[0])))
    return sample(pool, *((None, request) for request in requests)), pool.stage.abilities.caches, max(widest)


def test_a_model_without_a_cache_samples_by_full_passes(tmp_path):
    folder = tiny_model("openai-gpt")
    [([result], caches, _)] = run_ranks(1, sampled, folder, tmp_path, [DRAWN])
    assert not caches
    assert_sampled_from(load(folder), DRAWN["prompt"], result)


@pytest.mark.parametrize(("mixing", "cache_tokens", "at_once"), [(True, 32, 2), (True, 999, 6), (False, 999, 3)])
def test_samples_step_together_as_far_as_the_cache_and_mixing_allow(mixing, cache_tokens, at_once, tmp_path):
    folder, requests = other_model("gpt2"), [DRAWN, DRAWN | {"prompt": [8] * 9}]
    [(results, _, widest)] = run_ranks(1, sampled, folder, tmp_path, requests, mixing=mixing, cache_tokens=cache_tokens)
    assert widest == at_once
    for request, result in zip(requests, results, strict=True):
        assert [len(each.tokens) for each in result.samples] == [5] * 3
        assert_sampled_from(load(folder), request["prompt"], result)


def imported(folder, scratch):
    pool, saved = open_pool(folder, scratch), str(scratch / "peft")
    settings = read_peft_adapter(open_store(saved), pool.stage.architecture, pool.base).settings
    pool.create("a", AdapterSpec(settings, "lora"), FromPeft(saved))
    return joined(pool.forward("a", PROBE))


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@torch.no_grad()
def test_a_lone_wrapper_of_square_experts_goes_to_the_parameter_that_peft_adapted(tmp_path):
    folder = tiny_model("olmoe", num_experts=4, num_experts_per_tok=2, intermediate_size=64)
    config = LoraConfig(r=2, target_modules=["v_proj"], target_parameters=["down_proj"], init_lora_weights=False)
    model = get_peft_model(load(folder), config)
    model.save_pretrained(tmp_path / "peft")
    torch.testing.assert_close(run_ranks(1, imported, folder, tmp_path)[0], scores(model, PROBE), rtol=0, atol=1e-4)


@contextmanager
def beside_the_card():
    modes = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
    with _disable_current_modes():
        yield
    for mode in reversed(modes):
        torch._C._push_on_torch_function_stack(mode)


def open_pool_on_any_device(folder, scratch, **settings):
    """The simulated card knows neither the meta device nor transformers' threads, so the model is built beside it."""
    from pissa_serve.actors.models.transformers import loading, stage

    def load_then_move(config, weights, dtype, device):
        with beside_the_card():
            model = loading.load_model(config, weights, dtype, torch.device("cpu"))
        return model.to(device)

    with beside_the_card():
        outline(folder)
    stage.load_model = load_then_move
    return open_pool(folder, scratch, **settings)


def short_life(folders, scratch):
    seen = []
    for folder in folders:
        pool = open_pool_on_any_device(folder, scratch)
        pool.create("a", spec(rank=2, targets=("v_proj", "lm_head"), layers=(1,)))
        pool.passes({"a": batch(0, (5, 4))})
        pool.optimize("a")
        pool.freeze("a", "frozen")
        results = sample(pool, ("frozen", DRAWN | {"max_tokens": 3}), (None, {"prompt": [9], "max_tokens": 2}))
        seen += [logprob for result in results for each in result.samples for logprob in each.logprobs]
    return seen


def test_training_and_sampling_on_a_card_equal_a_cpus(tmp_path):
    folders = [tiny_model("olmoe", num_experts=2, num_experts_per_tok=2, intermediate_size=16), other_model("lfm2")]
    [on_card], [on_cpu] = (run(1, short_life, folders, tmp_path) for run in (run_on_second_device, run_ranks))
    assert on_card == pytest.approx(on_cpu, abs=2e-5)


def activations(folder, scratch):
    card.runs_kernels, measured = False, []
    for recompute in (False, True):
        pool, peaks = open_pool_on_any_device(folder, scratch, dtype="bfloat16", recompute=recompute), []
        pool.create("a", spec(rank=1))
        for sequences in (1, 2):
            card.peak_bytes = before = card.allocated_bytes
            pool.passes({"a": batch(0, (128,) * sequences)})
            peaks.append(card.peak_bytes - before)
        measured.append(((peaks[1] - peaks[0]) / 128, pool.stage.activation_bytes_per_token(recompute)))
    return measured


def test_recomputing_saves_memory_and_the_estimate_of_activations_is_above_what_a_pass_takes(tmp_path):
    [measured] = run_on_second_device(1, activations, tiny_model("phi", num_hidden_layers=6), tmp_path)
    assert measured[1][0] < 0.5 * measured[0][0]
    assert all(taken <= estimate <= 3 * taken for taken, estimate in measured), measured
