"""Sampling against transformers' `generate`, and against the trainer's own log-probabilities."""

import math

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from pissa_serve.actors.adapters.export import export_peft
from pissa_serve.actors.adapters.spec import FromCheckpoint
from pissa_serve.actors.sampling.choosing import Choices
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.clients.errors import InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.sampling import SampleRequest
from pissa_serve.clients.schemas.training import Datum
from tests.actors.training.oracle import joined
from tests.actors.training.pool import batch, describe, from_first_rank, run_pool, spec
from tests.tiny_models import tiny_model

PROMPT = [5, 17, 99, 3, 42, 8, 77]
SPECS = {"pissa": spec("pissa", alpha=8), "lora": spec("lora", rank=2, targets=("v_proj", "down_proj", "lm_head"))}


def sample(pool, *jobs, steps=3):
    """Start one (sampler, settings) job per call, so that they join each other midway."""
    waiting = [
        SampleWork(str(index), sampler, SampleRequest(**{"prompt": PROMPT} | settings), settings.get("seed", 0))
        for index, (sampler, settings) in enumerate(jobs)
    ]
    ended = {}
    while len(ended) < len(jobs):
        new, waiting = waiting[:2], waiting[2:]
        ended |= from_first_rank(pool.sample(new, steps))
    return [ended[str(index)] for index in range(len(jobs))]


def train_and_sample(pool):
    checkpoints = {}
    for name, adapter in SPECS.items():
        pool.create(name, adapter)
        for step in range(3):
            pool.train(name, batch(step))
        pool.freeze(name, f"frozen {name}")
        checkpoints[name] = pool.save(name, optimizer=False)
    pool.create("loaded", SPECS["pissa"], FromCheckpoint(checkpoints["pissa"], optimizer=False), frozen=True)
    greedy = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    ranked = [{}, {"top_logprobs": 3, "prompt_top_logprobs": 4}, {"top_logprobs": 131, "prompt_top_logprobs": 1}]
    drawn = {"num_samples": 5, "max_tokens": 20, "seed": 3, "prompt_logprobs": True, "stop": tuple(range(10, 22))}
    *greedy_results, random, again = sample(
        pool,
        *((name, greedy | top) for name, top in zip((None, "frozen pissa", "frozen lora"), ranked, strict=True)),
        ("frozen pissa", drawn),
        ("loaded", drawn),
    )
    assert [each.tokens for each in random.samples] == [each.tokens for each in again.samples]
    assert len({len(each.tokens) for each in random.samples}) > 2
    for each in random.samples:
        ids = PROMPT + each.tokens
        scored = joined(pool.forward("pissa", [Datum(tokens=ids[:-1], targets=ids[1:])])).tolist()
        assert [*random.prompt_logprobs[1:], *each.logprobs] == pytest.approx(scored, abs=1e-4)
        stops = [token in (2, *range(10, 22)) for token in each.tokens]
        assert not any(stops[:-1])
        assert each.stop_reason == ("stop" if stops[-1] else "length")
        assert stops[-1] or len(each.tokens) == 20
    pool.train("pissa", batch(9))
    assert sample(pool, ("frozen pissa", greedy))[0].samples[0].tokens == greedy_results[1].samples[0].tokens
    return checkpoints, greedy_results


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", {}),
        ("mistral", {"tp": 2, "pp": 2}),
        ("qwen3", {"ranks": 2}),
        ("qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}),
        ("qwen3_moe", {"tp": 4, "ep": 8, "etp": 1}),
        ("granitemoe", {"ep": 2}),
    ],
    ids=str,
)
def test_greedy_equals_generate_and_logprobs_equal_the_trainers(family, layout, tmp_path):
    folder = tiny_model(family)
    checkpoints, greedy = run_pool(folder, tmp_path, train_and_sample, layout=layout)
    for name, result, counts in zip((None, *SPECS), greedy, ((0, 0), (4, 3), (1, 131)), strict=True):
        model = AutoModelForCausalLM.from_pretrained(folder)
        if name:
            export_peft(checkpoints[name], *describe(folder), str(tmp_path / name))
            model = PeftModel.from_pretrained(model, tmp_path / name)
        expected = model.generate(
            input_ids=torch.tensor([PROMPT]), do_sample=False, max_new_tokens=12, eos_token_id=None
        )
        assert PROMPT + result.samples[0].tokens == expected[0].tolist()
        logprobs = model(input_ids=expected[:, :-1]).logits[0].detach().log_softmax(1)
        assert_likeliest(result.prompt_top_logprobs and result.prompt_top_logprobs[1:], logprobs[:6], counts[0])
        assert_likeliest(result.samples[0].top_logprobs, logprobs[6:], counts[1])


def assert_likeliest(positions, logprobs, count):
    """Tokens that are about as likely may change places."""
    if not count:
        assert positions is None
        return
    tokens, given = torch.tensor(positions).unbind(2)
    torch.testing.assert_close(given, logprobs.topk(count).values, rtol=0, atol=1e-4)
    torch.testing.assert_close(given, logprobs.gather(1, tokens.long()), rtol=0, atol=1e-4)


def refusals(pool):
    for name in ("good", "nan"):
        pool.create(name, spec())
    pool.store.resident("nan").tensors["weight"].fill_(math.nan)
    long = {"max_tokens": 200, "ignore_eos": True}
    good, unbounded, other_seed, *refused = sample(
        pool,
        ("good", long),
        (None, {"ignore_eos": True}),
        ("good", long | {"seed": 1}),
        ("nan", {}),
        ("nobody", {}),
        (None, {"max_tokens": 250}),
        (None, {"prompt": [1] * 256}),
        (None, {"stop": ("text",)}),
        (None, {"prompt": [131]}),
        steps=20,
    )
    assert good.samples[0].tokens == unbounded.samples[0].tokens[:200] != other_seed.samples[0].tokens
    assert len(PROMPT + unbounded.samples[0].tokens) == 256
    kinds = [InvalidRequestError, NotFoundError, *[InvalidRequestError] * 4]
    assert [error.code for error in refused] == [kind.code for kind in kinds]


def test_bad_requests_fail_alone(tmp_path):
    run_pool(tiny_model("llama"), tmp_path, refusals, cache_tokens=1000)


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.7}, {"top_k": 6, "top_p": 0.9, "temperature": 2.0}],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_would_draw_from(settings):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    logits = 2 * torch.randn(1, 12, generator=torch.Generator().manual_seed(0))
    request, warped = SampleRequest(prompt=[0], **settings), logits
    for warper in (
        TemperatureLogitsWarper(request.temperature),
        TopKLogitsWarper(request.top_k or 12),
        TopPLogitsWarper(request.top_p),
    ):
        warped = warper(None, warped)
    rows = [(request, (step + 0.5) / 10_000) for step in range(10_000)]
    tokens = Choices.of(rows, 12, logits.device).choose(logits.expand(len(rows), -1), slice(None))
    shares = tokens.bincount(minlength=12) / len(rows)
    torch.testing.assert_close(shares, warped.softmax(1)[0], rtol=0, atol=1.01e-4)
