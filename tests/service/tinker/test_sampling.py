"""Sampling and scoring through the unmodified SDK, against transformers and PEFT."""

import asyncio
import pickle

import pytest
import tinker
import torch
from sqlalchemy import select

from pissa_serve.service.records.tables import RequestRow
from tests.ray_cluster import eventually
from tests.service.tinker.user import ADAM, assert_close, base_model, batch, logprobs_under, pissa_oracle, train_both
from tests.service.tinker.wire import datum

PROMPT = [5, 17, 99, 3]


def sample(sampler, count=1, prompt=PROMPT, **settings):
    params = tinker.SamplingParams(**{"max_tokens": 8, "stop": []} | settings)
    return sampler.sample(tinker.ModelInput.from_ints(prompt), count, params).result().sequences


def scores(model, tokens):
    return logprobs_under(model, [datum(tokens[:-1], target_tokens=tokens[1:])])


def test_every_kind_of_sampler_is_frozen_and_agrees_with_peft(user):
    trainer, oracle = user.pissa_trainer(), pissa_oracle()
    train_both(trainer, oracle, 0, 1)
    unnamed, path = trainer.save_weights_and_get_sampling_client().result(), trainer.save_weights_for_sampler("a")
    named = user.service.create_sampling_client(path.result().path).result()
    bare = user.service.create_sampling_client(base_model=user.model).result()
    trainer.forward_backward(batch(2), "cross_entropy")
    trainer.optim_step(ADAM).result()
    assert named.get_base_model() == f"{user.model}:peft:pissa"
    copy = pickle.loads(pickle.dumps(unnamed))
    for sampler, model in ((unnamed, oracle.model), (copy, oracle.model), (named, oracle.model), (bare, base_model())):
        (greedy,) = sample(sampler, temperature=0)
        expected = model.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False, eos_token_id=None)
        assert (PROMPT + greedy.tokens, greedy.stop_reason) == (expected[0].tolist(), "length")
        for drawn in sample(sampler, 3, seed=1):
            assert_close(drawn.logprobs, scores(model, PROMPT + drawn.tokens)[-8:])
        first, *rest = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()
        assert first is None
        assert_close(rest, scores(model, PROMPT))
    copy.holder.close()


def test_in_flight_samplers_move_on_at_each_such_save_and_not_before(user):
    trainer, oracle = user.pissa_trainer(), pissa_oracle()

    def assert_current(sampler, expected):
        assert_close(sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT)).result()[1:], expected)

    first, before = trainer.save_weights_and_get_sampling_client(kind="inflight").result(), scores(oracle.model, PROMPT)
    train_both(trainer, oracle, 0)
    assert_current(first, before)
    trainer.forward_backward(batch(1), "cross_entropy")
    trainer.optim_step(ADAM)
    second = trainer.save_weights_and_get_sampling_client(kind="inflight").result()
    oracle.step(oracle.cross_entropy(batch(1)))
    for sampler in (second, first):
        assert_current(sampler, scores(oracle.model, PROMPT))
    trainer.save_state("last").result()
    eventually(lambda: [each.step for each in user.native.list_checkpoints(format="sampler")] == [2])
    assert_current(first, scores(oracle.model, PROMPT))
    assert [each.checkpoint_id for each in user.rest.list_user_checkpoints().result().checkpoints] == ["weights/last"]


@torch.no_grad()
def test_chosen_tokens_are_scored_in_the_layout_of_the_request(user):
    sampler = user.service.create_sampling_client(base_model=user.model).result()
    prompt, params = tinker.ModelInput.from_ints(PROMPT), tinker.SamplingParams(max_tokens=1)
    ids = torch.tensor([[4, -1, 0], [-1, -1, -1], [130, 9, 9]])
    logprobs = base_model()(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(1)
    expected = logprobs.gather(1, ids.clamp(min=0)).where(ids >= 0, 0)
    listed = {"data": [4, 0, 130, 9, 9], "sparse_crow_indices": [0, 2, 2, 5], "sparse_col_indices": [0, 2, 0, 1, 2]}
    for targets in (tinker.TensorData.from_torch(ids), tinker.TensorData(dtype="int64", shape=[3, 3], **listed)):
        found = sampler.sample(prompt, 1, params, target_prompt_logprobs=targets).result().target_prompt_logprobs
        assert found.sparse_col_indices == targets.sparse_col_indices
        assert_close(found.to_torch(), expected)
    with pytest.raises(Exception, match="a row for each of 3 positions"):
        sampler.sample(prompt, 1, params, target_prompt_logprobs=tinker.TensorData.from_torch(ids[:2])).result()


def test_settings_reach_the_sampler(user):
    sampler = user.service.create_sampling_client(base_model=user.model).result()
    (greedy,) = sample(sampler, temperature=0)
    assert sample(sampler, top_k=1)[0].tokens == sample(sampler, top_p=1e-6)[0].tokens == greedy.tokens
    seeded = [[each.tokens for each in sample(sampler, 2, seed=seed)] for seed in (1, 1, 2)]
    assert seeded[0] == seeded[1] != seeded[2]
    (stopped,) = sample(sampler, temperature=0, stop=[greedy.tokens[2]])
    assert (stopped.tokens, stopped.stop_reason) == (greedy.tokens[: greedy.tokens.index(greedy.tokens[2]) + 1], "stop")
    tail = sampler.compute_logprobs(tinker.ModelInput.from_ints(PROMPT), prompt_logprobs_last_n=2).result()
    assert tail[:2] == [None, None]
    assert_close(tail[2:], scores(base_model(), PROMPT)[-2:])


@torch.no_grad()
def test_the_likeliest_tokens_are_transformers(user):
    sampler = user.service.create_sampling_client(base_model=user.model).result()
    prompt, params = tinker.ModelInput.from_ints(PROMPT), tinker.SamplingParams(max_tokens=3, stop=[])
    result = sampler.sample(prompt, 1, params, True, topk_prompt_logprobs=5, topk_sample_logprobs=5).result()
    [drawn], (first, *of_prompt) = result.sequences, result.topk_prompt_logprobs
    best = base_model()(torch.tensor([PROMPT + drawn.tokens[:-1]])).logits[0].log_softmax(1).topk(5)
    positions = of_prompt + drawn.topk_logprobs
    assert first is None and [[token for token, _ in each] for each in positions] == best.indices.tolist()
    assert_close([logprob for each in positions for _, logprob in each], best.values.flatten())
    tail = sampler.sample(prompt, 1, params, True, topk_prompt_logprobs=5, prompt_logprobs_last_n=1).result()
    assert tail.topk_prompt_logprobs == [None, None, None, of_prompt[-1]]
    assert tail.sequences[0].topk_logprobs is None


def test_a_string_stops_a_sample_and_the_tokenizer_loads(user):
    trainer = user.service.create_lora_training_client("chat", 2).result()
    tokenizer, sampler = trainer.get_tokenizer(), trainer.save_weights_and_get_sampling_client().result()
    tokens = sample(sampler, seed=0, max_tokens=40)[0].tokens
    letter = next(text for text in map(tokenizer.decode, tokens) if text.isascii() and text.isalnum())
    (stopped,) = sample(sampler, seed=0, max_tokens=40, stop=letter)
    assert stopped.tokens == tokens[: tokens.index(tokenizer.encode(letter)[0]) + 1]


def test_an_abandoned_sample_is_cancelled(user):
    sampler = user.service.create_sampling_client(base_model=user.model).result()
    own = select(RequestRow.error).where(RequestRow.tenant == user.native.usage().caller)

    def errors():
        with user.server.records() as session:
            return session.scalars(own).all()

    async def abandon():
        params = tinker.SamplingParams(max_tokens=250, stop=[])
        task = asyncio.create_task(sampler.sample_async(tinker.ModelInput.from_ints(PROMPT), 1024, params))
        await asyncio.to_thread(eventually, errors)
        await asyncio.sleep(1)  # the SDK cancels only what it has begun to poll
        task.cancel()

    asyncio.run(abandon())
    assert eventually(lambda: errors()[0])["code"] == "cancelled"
    assert sample(sampler)


def test_unsupported_options_are_refused_by_name(user):
    sampler = user.service.create_sampling_client(base_model=user.model).result()
    stable = user.service.create_sampling_client(base_model=user.model, record_stability_info=True).result()
    prompt, params = tinker.ModelInput.from_ints(PROMPT), tinker.SamplingParams(max_tokens=1)
    picture = tinker.ModelInput(
        chunks=[tinker.types.ImageAssetPointerChunk(format="png", location="x", width=1, height=1)]
    )
    for words, future in {
        "topk_prompt_logprobs": sampler.sample(prompt, 1, params, True, topk_prompt_logprobs=257),
        "the model's 131 tokens": sampler.sample(prompt, 1, params, topk_sample_logprobs=132),
        "stable_reinforce": stable.sample(prompt, 1, params),
        "image_asset_pointer": sampler.sample(picture, 1, params),
        "This pool takes 256": sampler.sample(prompt, 1, tinker.SamplingParams(max_tokens=300)),
    }.items():
        with pytest.raises(tinker.UnprocessableEntityError, match=words):
            future.result()
