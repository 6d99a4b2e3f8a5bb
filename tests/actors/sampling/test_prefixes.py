"""Prompts that go on from what earlier requests left, and long ones in pieces, against transformers."""

import random
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from pissa_serve.actors.kernels.pages import blocks_for, slots_of
from pissa_serve.actors.sampling.generation import Generation
from pissa_serve.actors.sampling.orders import SampleWork
from pissa_serve.actors.sampling.prefixes import Owner
from pissa_serve.actors.sampling.schedule import Blocks, Schedule
from pissa_serve.clients.schemas.sampling import SampleRequest
from tests.actors.training.pool import batch, from_first_rank, run_pool, run_pools, spec
from tests.second_device import run_on_second_device
from tests.tiny_models import tiny_model

TOKENS = random.Random(0).choices(range(3, 131), k=200)
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}


def work(name, prompt, sampler=None, tenant="t", **asked):
    return SampleWork(name, sampler, SampleRequest(prompt=prompt, **GREEDY | asked), 0, tenant)


def counted(pool, *works):
    """Their results, and the passes in their order: for each, the tokens of prompts in it, or 0 if it decodes."""
    from pissa_serve.actors.sampling.batches import fill_tokens
    from pissa_serve.actors.sampling.steps import Stepper

    passes, ended, prefill, decode = [], {}, Stepper.prefill, Stepper.decode
    counting = {
        "prefill": lambda self, fills: passes.append(sum(map(len, map(fill_tokens, fills)))) or prefill(self, fills),
        "decode": lambda self, rows: passes.append(0) or decode(self, rows),
    }
    with mock.patch.multiple(Stepper, **counting):
        ended |= from_first_rank(pool.sample(works, 4))
        while len(ended) < len(works):
            ended |= from_first_rank(pool.sample([], 4))
    return [ended[each.id] for each in works], passes


def conversation(pool):
    """Each request's prompt, result and tokens computed; and the passes of a long prompt beside a short one."""
    turns, prompt = [], TOKENS[:21]

    def ask(*prompts, **asked):
        results, passes = counted(pool, *(work(str(n), each, **asked) for n, each in enumerate(prompts)))
        turns.extend(zip(prompts, results, strict=True))
        computed.append(sum(passes))
        return results[0].samples[0].tokens

    computed = []
    for more in (TOKENS[30:37], TOKENS[40:49]):
        prompt = prompt + ask(prompt, num_samples=2) + more
    ask(prompt, prompt[:25] + TOKENS[60:63])
    short, long = TOKENS[70:75], TOKENS[100:200]
    results, passes = counted(pool, work("short", short), work("long", long, prompt_logprobs=True))
    return [*turns, *zip((short, long), results, strict=True)], computed, passes


def assert_transformers_agree(folder, turns):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for prompt, result in turns:
        for sample in result.samples:
            ids = prompt + sample.tokens
            logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(1)
            assert logprobs[len(prompt) - 1 :].argmax(1).tolist() == sample.tokens
            given = (result.prompt_logprobs or [])[1:] + sample.logprobs
            assert given == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]][-len(given) :].tolist(), abs=1e-4)
            assert len(given) in (len(sample.tokens), len(ids) - 1)


@pytest.mark.parametrize(
    ("families", "layout"),
    [
        (["llama", "gemma3_text", "gpt_oss", "deepseek_v3"], {}),
        (["mistral"], {"tp": 2}),
        (["qwen3"], {"pp": 2}),
        (["qwen3_moe"], {"ep": 2}),
    ],
    ids=str,
)
def test_a_turn_computes_only_its_new_tokens_and_a_long_prompt_goes_in_pieces(families, layout, tmp_path):
    folders = list(map(tiny_model, families))
    found = run_pools(folders, tmp_path, conversation, layout=layout, micro_batch_tokens=32)
    for folder, (turns, computed, passes) in zip(folders, found, strict=True):
        assert_transformers_agree(folder, turns)
        # An answer's last token has had no pass yet. On two replicas, the request beside the third goes to the other.
        assert computed == [21, 1 + 7, 1 + 9 + (28 if "ep" in layout else 3)]
        assert [result.cached_tokens for _, result in turns[:3]] == [0, 26, 39]
        assert passes == [5, 32, 0, 32, 0, 32, 0, 4, 0, 0, 0, 0, 0]


def test_a_recurrent_family_computes_each_prompt_whole(tmp_path):
    turns, computed, passes = run_pool(
        folder := tiny_model("qwen3_5_text"), tmp_path, conversation, micro_batch_tokens=32
    )
    assert_transformers_agree(folder, turns)
    assert (computed, passes[:3]) == ([21, 34, 49 + 28], [5, 100, 0])


def strangers(pool):
    def ask(sampler, tenant="t"):
        return counted(pool, work("", TOKENS[:20], sampler, tenant))[0][0]

    def train_and_freeze():
        pool.train("a", batch(0))
        pool.freeze("a", "frozen")

    pool.create("a", spec("pissa"))
    train_and_freeze()
    first = [ask(None), ask("frozen"), ask("a")]
    again = [ask(None), ask("frozen"), ask("a"), ask(None, "other")]
    pool.delete("frozen")
    train_and_freeze()
    return first, again, ask("frozen"), ask("a")


@pytest.mark.parametrize("mixing", [True, False])
def test_a_prefix_serves_only_its_tenant_and_the_weights_that_made_it(mixing, tmp_path):
    first, again, refrozen, trained = run_pool(tiny_model("llama"), tmp_path, strangers, mixing=mixing)
    assert [each.cached_tokens for each in (*first, refrozen)] == [0] * 4
    assert [each.cached_tokens for each in again] == [19 * mixing, 19 * mixing, 0, 0]
    for result, uncached in zip((*again, refrozen), (*first, first[0], trained), strict=True):
        assert result.samples[0].tokens == uncached.samples[0].tokens
        assert result.samples[0].logprobs == pytest.approx(uncached.samples[0].logprobs, abs=1e-5 * mixing)


def crowded(pool):
    """The growing samples take the room of the long prompt midway, and of what the others leave."""
    works = [work("growing", TOKENS[:16], max_tokens=70), work("long", TOKENS[100:196], prompt_logprobs=True)]
    results, passes = counted(pool, *works)
    later = [work("", prompt) for prompt in (TOKENS[:30], TOKENS[:100], TOKENS[100:190], TOKENS[:20])]
    results += [counted(pool, each)[0][0] for each in later]
    return [(each.request.prompt, result) for each, result in zip(works + later, results, strict=True)], sum(passes)


def test_a_prompt_that_is_paused_midway_begins_again(tmp_path):
    turns, computed = run_pool(folder := tiny_model("llama"), tmp_path, crowded, cache_tokens=128, micro_batch_tokens=4)
    assert computed > 16 + 96
    assert_transformers_agree(folder, turns)


def next_turn(pool):
    [first], _ = counted(pool, work("", TOKENS[:20], max_tokens=2))
    prompt = TOKENS[:20] + first.samples[0].tokens + TOKENS[30:33]
    return prompt, counted(pool, work("", prompt, max_tokens=2))[0][0]


def test_on_a_simulated_card(tmp_path):
    folder = tiny_model("llama", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    turn = run_pool(folder, tmp_path, next_turn, run=run_on_second_device, cache_tokens=128, micro_batch_tokens=16)
    assert turn[1].cached_tokens == 21
    assert_transformers_agree(folder, [turn])


@settings(max_examples=100)
@given(
    requests=st.lists(st.tuples(st.integers(0, 2), st.integers(1, 70), st.integers(1, 40)), min_size=2, max_size=12),
    capacity=st.integers(9, 24),
    most_kept=st.integers(0, 24),
)
def test_a_kept_prefix_is_never_overwritten_and_the_longest_is_found(requests, capacity, most_kept):
    """Each slot is given the tokens up to its own, in place of their keys."""
    blocks, owner, written = Blocks(0, capacity, most_kept), Owner("t", None), {}
    schedule = Schedule(blocks, capacity, 1024)
    for branch, length, tokens in requests:
        prompt = [branch * (position > 20) for position in range(length)]
        asked = SampleWork("", None, SampleRequest(prompt=prompt), 0)
        schedule.generations.append(each := Generation(asked, length + tokens, 0, lambda *_: False))
        [sample], each.owner = each.samples, owner
        schedule.start()
        prefix, count = blocks.prefixes.closest(owner, prompt)
        kept = list(blocks.prefixes._by_use)
        assert count == max(
            (n for old in kept for n in range(length + 1) if list(old.tokens[:n]) == prompt[:n]), default=0
        )
        assert not prefix or [written[slot] for slot in prefix.slots(count)] == [prompt[: n + 1] for n in range(count)]
        for _ in range(tokens):
            schedule.grow(each)
            each.take(sample, branch, 0.0)
        each.prompt.cached, sample.held.cached = length, tokens - 1
        slots = slots_of(each.prompt.blocks, length) + slots_of(sample.held.blocks, tokens - 1)
        written |= {slot: (prompt + sample.tokens)[: n + 1] for n, slot in enumerate(slots)}
        assert len(slots) == length + tokens - 1 and blocks_for(max(slots) + 1) <= capacity + 1
        schedule.release(each)
        assert schedule.free == capacity and blocks.prefixes.blocks <= most_kept
        assert len(blocks._free) + blocks.prefixes.blocks == blocks.ever_used - 1
