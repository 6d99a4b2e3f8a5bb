"""Sampling when the key-value cache is short, and when many samples share a long prompt."""

import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from pissa_serve.actors.kernels.pages import padded_rows
from pissa_serve.actors.models.footprint import STATE_TOKENS
from pissa_serve.actors.sampling.choosing import Choices
from pissa_serve.clients.schemas.sampling import SampleRequest
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.pool import batch, run_pool, spec
from tests.tiny_models import tiny_model

JOBS = [
    ("frozen", {"num_samples": 5, "max_tokens": 60, "seed": 1, "ignore_eos": True}),
    (None, {"prompt": list(range(40)), "num_samples": 3, "max_tokens": 50, "seed": 2, "top_p": 0.9}),
    ("frozen", {"prompt": list(range(20, 90)), "max_tokens": 30, "temperature": 0, "prompt_logprobs": True}),
]


def several_requests(pool, alone=False):
    """Their results, and how many samples had to compute their keys again."""
    from pissa_serve.actors.sampling.steps import Stepper

    prefill, resumed = Stepper.prefill, []
    Stepper.prefill = lambda self, fills: resumed.extend(each for _, each in fills if each) or prefill(self, fills)
    pool.create("a", spec("pissa"))
    pool.train("a", batch(0))
    pool.freeze("a", "frozen")
    return [sample(pool, job)[0] for job in JOBS] if alone else sample(pool, *JOBS, steps=8), len(resumed)


@pytest.mark.parametrize(
    ("family", "layout", "tokens"),
    [("mistral", {}, 160), ("qwen3_moe", {"ep": 2}, 160), ("qwen3_5_text", {}, 3 * STATE_TOKENS + 200)],
    ids=str,
)
def test_samples_that_are_paused_for_room_end_as_if_they_had_not_been(family, layout, tokens, tmp_path):
    roomy, resumed = run_pool(tiny_model(family), tmp_path, several_requests, layout=layout)
    assert resumed == 0
    short, resumed = run_pool(tiny_model(family), tmp_path, several_requests, layout=layout, cache_tokens=tokens)
    assert resumed > 0
    for result, expected in zip(short, roomy, strict=True):
        assert [each.tokens for each in result.samples] == [each.tokens for each in expected.samples]
        assert [each.logprobs for each in result.samples] == [
            pytest.approx(each.logprobs, abs=1e-4) for each in expected.samples
        ]
    assert short[2].prompt_logprobs[1:] == pytest.approx(roomy[2].prompt_logprobs[1:], abs=1e-4)


def test_without_mixing_a_request_gives_the_same_bits_whoever_else_wants_the_cache(tmp_path):
    model, settings = tiny_model("llama"), {"mixing": False, "cache_tokens": 260}
    together, resumed = run_pool(model, tmp_path, several_requests, **settings)
    assert resumed > 0
    assert together == run_pool(model, tmp_path, several_requests, True, **settings)[0]


def many_samples(pool, prompt):
    return sample(pool, (None, {"prompt": prompt, "num_samples": 256, "stop": tuple(range(40)), "max_tokens": 2000}))[0]


def test_256_samples_of_a_2000_token_prompt_run_on_the_default_budgets(tmp_path):
    folder, prompt = tiny_model("llama", max_position_embeddings=4096), random.Random(0).choices(range(131), k=2000)
    result = run_pool(folder, tmp_path, many_samples, prompt, max_sequence_tokens=4096)
    assert [each.stop_reason for each in result.samples] == ["stop"] * 256
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for each in sorted(result.samples, key=lambda each: len(each.tokens))[::-100]:
        logprobs = model(torch.tensor([prompt + each.tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(1)
        assert each.logprobs == pytest.approx(logprobs[range(len(each.tokens)), each.tokens].tolist(), abs=1e-4)


def open_ended(pool):
    return sample(pool, (None, {"num_samples": 10, "ignore_eos": True}))[0]


def test_samples_without_a_limit_end_when_together_they_fill_the_cache(tmp_path):
    result = run_pool(tiny_model("llama"), tmp_path, open_ended, cache_tokens=7 + 10 * 20)
    assert [(len(each.tokens), each.stop_reason) for each in result.samples] == [(20, "length")] * 10


def test_a_rows_token_does_not_depend_on_its_neighbours_settings():
    kinds = [{}, {"temperature": 0}, {"top_k": 3}, {"top_p": 0.6, "temperature": 2}, {"top_k": 9, "top_p": 0.8}]
    pick, logits = random.Random(0), torch.randn(200, 30, generator=torch.Generator().manual_seed(0))
    rows = [(SampleRequest(prompt=[0], **pick.choice(kinds)), pick.random()) for _ in logits]
    alone = [Choices.of([row], 30, "cpu").choose(own[None], slice(None)) for row, own in zip(rows, logits, strict=True)]
    assert torch.equal(Choices.of(rows, 30, "cpu").choose(logits, slice(None)), torch.cat(alone))


def test_a_gpus_decoding_steps_have_few_sizes_and_little_padding():
    assert len({padded_rows(rows) for rows in range(1025)}) <= 24
    assert all(rows <= padded_rows(rows) <= max(rows + 8, 1.25 * rows) for rows in range(20_000))
