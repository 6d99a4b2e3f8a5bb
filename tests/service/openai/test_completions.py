"""The stock client against the shared server, and transformers."""

import openai
import pytest
import torch
from peft import PeftModel
from typer.testing import CliRunner

from pissa_serve.clients.cli import build_app
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.training.pool import batch
from tests.ray_cluster import eventually
from tests.service.openai.user import (
    QUESTION,
    User,
    base_model,
    chat_tokens,
    greedy,
    greedy_text,
    stock_client,
    texts_of,
    tokenizer,
)
from tests.tiny_models import tiny_model

ENDLESS = {"extra_body": {"ignore_eos": True}}


def test_greedy_text_is_transformers_whole_and_streamed(user):
    model, prompts = base_model(), ["Once upon", "naïve €"]
    ids = tokenizer()(prompts)["input_ids"]
    expected = [(greedy_text(model, each, 30), "length") for each in ids]
    for given in (prompts, ids):
        whole = user.complete(prompt=given, max_tokens=30)
        assert texts_of([whole]) == texts_of(user.complete(prompt=given, max_tokens=30, stream=True)) == expected
        assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (19, 60, 79)
    assert user.complete(prompt=ids[0]).choices[0].text == greedy_text(model, ids[0], 16)

    answer = user.chat(max_completion_tokens=30)
    assert answer.choices[0].message.content == greedy_text(model, chat_tokens(), 30).strip()
    assert (answer.model, answer.object, answer.usage.prompt_tokens) == ("chat", "chat.completion", len(chat_tokens()))
    first, *_, last = chunks = list(user.chat(max_tokens=30, stream=True, stream_options={"include_usage": True}))
    assert texts_of(chunks) == [(answer.choices[0].message.content, "length")]
    assert (first.choices[0].delta.role, last.choices) == ("assistant", [])
    assert last.usage.total_tokens == answer.usage.total_tokens == len(chat_tokens()) + 30
    cached = [each.usage.prompt_tokens_details.cached_tokens for each in (answer, last)]
    assert cached == [0, len(chat_tokens()) - 1], "other tests' tenants have asked the same"


def test_choices_seeds_and_stop_strings(user):
    settings = {"prompt": ["a", "b"], "n": 3, "temperature": 1, "max_tokens": 60, **ENDLESS}
    drawn, again, other = (texts_of([user.complete(**settings, seed=seed)]) for seed in (-5, -5, 6))
    assert drawn == again != other and len(set(drawn)) == 6
    native = user.native.sampler("chat").sample(
        tokenizer().encode("b"), num_samples=3, max_tokens=60, seed=6, ignore_eos=True
    )
    decoded = [tokenizer().decode(each.tokens, skip_special_tokens=True) for each in native.result().samples]
    assert [text for text, _ in other[3:]] == decoded

    stops = [drawn[0][0][20:23], drawn[4][0][30:32], "never"]
    cuts = [min((text.find(stop) for stop in stops if stop in text), default=None) for text, _ in drawn]
    expected = [(text[:cut], "length" if cut is None else "stop") for (text, _), cut in zip(drawn, cuts, strict=True)]
    assert texts_of([user.complete(**settings, seed=-5, stop=stops)]) == expected
    assert texts_of(user.complete(**settings, seed=-5, stop=stops, stream=True)) == expected
    assert texts_of([user.complete(prompt="a", temperature=1, top_p=0)]) == texts_of([user.complete(prompt="a")])


def test_echo_and_logprobs_as_a_harness_asks_for_them(user):
    model, start = base_model(), tokenizer().encode("é is")
    prompts = [start + greedy(model, start, 4).tolist(), start[:1]]
    for max_tokens in (0, 1):
        answer = user.complete(prompt=prompts, max_tokens=max_tokens, logprobs=2, echo=True)
        assert answer.usage.completion_tokens == 2 * max_tokens
        for choice, prompt in zip(answer.choices, prompts, strict=True):
            ids, given = prompt + greedy(model, prompt, 1).tolist()[:max_tokens], choice.logprobs
            logprobs = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
            assert (given.token_logprobs[0], given.top_logprobs[0], given.tokens[0]) == (None, None, "bytes:\\xc3")
            assert given.token_logprobs[1:] == pytest.approx(logprobs[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
            for place, (own, top) in enumerate(zip(given.token_logprobs[1:], given.top_logprobs[1:], strict=True)):
                assert list(top.values())[:2] == pytest.approx(logprobs[place].topk(2).values.tolist(), abs=1e-4)
                assert top[given.tokens[place + 1]] == own
                assert (own == max(top.values())) == (ids[place + 1] == logprobs[place].argmax())

    [whole] = user.complete(prompt="é is", max_tokens=9, logprobs=0, echo=True).choices
    assert whole.text == "é is" + greedy_text(model, start, 9)
    assert (whole.logprobs.tokens[2:5], whole.logprobs.text_offset[2:6]) == ([" ", "i", "s"], [1, 2, 3, 4])
    chunks = list(user.complete(prompt="é is", max_tokens=9, logprobs=0, echo=True, stream=True))
    assert texts_of(chunks) == [(whole.text, whole.finish_reason)]
    assert [at for chunk in chunks for at in chunk.choices[0].logprobs.text_offset] == whole.logprobs.text_offset


def test_a_chats_logprobs_spell_its_bytes(user):
    model, settings = base_model(), {"max_tokens": 12, "logprobs": True, "top_logprobs": 3}
    ids, entries = greedy(model, chat_tokens(), 12).tolist(), user.chat(**settings).choices[0].logprobs.content
    best = model(torch.tensor([chat_tokens() + ids[:-1]])).logits[0, -12:].log_softmax(1).topk(3).values
    given = torch.tensor([[each.logprob for each in entry.top_logprobs] for entry in entries])
    torch.testing.assert_close(given, best, rtol=0, atol=1e-4)
    assert bytes(byte for entry in entries for byte in entry.bytes).decode(errors="replace") == tokenizer().decode(ids)
    assert all(
        (entry.token, entry.logprob) == (entry.top_logprobs[0].token, entry.top_logprobs[0].logprob)
        for entry in entries
    )
    streamed = [entry for chunk in user.chat(**settings, stream=True) for entry in chunk.choices[0].logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in entries]


def test_adapters_and_checkpoints_are_served_by_name(user, server, tmp_path):
    adapter = user.native.create_adapter("chat", rank=4, init="pissa", name="mine@home/1")

    def train_and_export(name):
        adapter.train_step(batch(0), learning_rate=0.02)
        model = PeftModel.from_pretrained(base_model(), adapter.export(tmp_path / name))
        return greedy_text(model, chat_tokens(), 12).strip()

    def answer(name):
        return user.chat(model=name, max_tokens=12).choices[0].message.content

    first, saved = train_and_export("first"), adapter.save(name="early").result()
    saves = len(user.requests("save"))
    assert answer("mine@home/1") == answer(adapter.id) == first != answer("chat")
    assert len(user.requests("save")) == saves + 1, "an adapter that has not changed is copied once"
    second = train_and_export("second")
    assert answer("mine@home/1") == second != first
    assert answer("mine@home/1@early") == answer(saved.id) == first

    shadowed = user.native.create_adapter("chat", rank=2, name="chat")
    listed = {model.id: model.parent for model in user.openai.models.list()}
    assert {name for name in listed if listed[name]} == {"mine@home/1", "mine@home/1@early", shadowed.id}
    assert listed["chat"] is None and user.openai.models.retrieve("mine@home/1").parent == "chat"
    stranger = User(server)
    assert not any(model.parent for model in stranger.openai.models.list())
    for name in ("mine@home/1", adapter.id, saved.id, f"{adapter.id}@early"):
        with pytest.raises(openai.NotFoundError, match="There is no model"):
            stranger.chat(model=name)

    def command(*arguments, lines):
        variables = {"PISSA_SERVER": server.url, "PISSA_API_KEY": user.key}
        arguments = ["chat", *arguments, "--temperature", "0", "--max-tokens", "12"]
        return CliRunner().invoke(build_app(), arguments, lines, variables, catch_exceptions=False).stdout

    def printable(text):
        return "".join(
            letter for letter in text if letter in "\n\t" or not (letter < " " or "\x7f" <= letter <= "\x9f")
        )

    turns = [*QUESTION, {"role": "assistant", "content": second}, {"role": "user", "content": "More."}]
    more = user.chat(model=adapter.id, messages=turns, max_tokens=12).choices[0].message.content
    lines = f"\ufeff{QUESTION[0]['content']}\r\n\nMore.\n"
    assert command("chat", "--adapter", "mine@home/1", lines=lines) == printable(f"{second}\n{more}\n")
    assert command("chat", "--checkpoint", saved.id, lines=QUESTION[0]["content"]) == printable(f"{first}\n")
    with pytest.raises(InvalidRequestError, match="was trained on chat"):
        command(str(tiny_model("llama")), "--adapter", adapter.id, lines="Hi")


def test_tokens_arrive_while_the_sample_runs_and_hanging_up_cancels_it(user):
    settings = {"prompt": "a", "max_tokens": 4000, "n": 64, **ENDLESS}
    with user.complete(**settings, stream=True) as stream:
        assert next(stream).choices[0].finish_reason is None
        assert user.requests("sample") == ["queued"]
    eventually(lambda: user.requests("sample") == ["cancelled"])
    assert eventually(lambda: user.native.usage().tenants[0].sampled_tokens) >= 64

    with pytest.raises(openai.APITimeoutError):
        user.complete(**settings | {"prompt": ["a", "b"]}, timeout=1)
    with pytest.raises(openai.BadRequestError, match="This pool takes 4,096"):
        user.complete(**settings | {"prompt": ["a", "b" * 100]})
    assert user.complete(prompt="a").choices[0].finish_reason == "length"
    eventually(lambda: set(user.requests("sample")) == {"cancelled", "succeeded"})
    assert user.requests("sample").count("succeeded") == 1


def test_refusals_name_the_setting_and_have_openais_shape(user, server):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    tool = {"type": "function", "function": {"name": "f"}}
    for call, settings, parameter in [
        (user.chat, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (user.chat, {"logit_bias": {"5": 1}}, "logit_bias"),
        (user.chat, {"response_format": {"type": "json_object"}}, "response_format"),
        (user.chat, {"tools": [tool], "tool_choice": "required"}, "tool_choice"),
        (user.chat, {"tools": [tool]}, "tools"),
        (user.chat, {"reasoning_effort": "high"}, "reasoning_effort"),
        (user.chat, {"extra_body": {"chat_template_kwargs": {"messages": []}}}, "chat_template_kwargs"),
        (user.chat, {"extra_body": {"min_p": 0.1}}, "min_p"),
        (user.chat, {"messages": picture}, "messages.0.content"),
        (user.chat, {"messages": []}, "messages"),
        (user.complete, {"prompt": "a", "suffix": "b"}, "suffix"),
        (user.complete, {"prompt": [[1], [1.5]]}, "prompt"),
        (user.complete, {"prompt": "a", "stop": ""}, "stop.0"),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            call(**settings)
        assert (refusal.value.param, refusal.value.type) == (parameter, "invalid_request_error")
    for settings, words in [
        ({"prompt": "a", "best_of": 2}, "best_of is not supported"),
        ({"prompt": ""}, "The prompt is empty"),
        ({"prompt": [259]}, "259"),
        ({"prompt": "a" * 70_000, "stream": True}, "70,000 characters"),
        ({"prompt": "a", "model": str(tiny_model("llama"))}, "no tokenizer.json"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            user.complete(**settings)
    with pytest.raises(openai.APIStatusError, match="could list 1,228,800 tokens"):
        user.complete(prompt="a" * 200, n=1024, echo=True, logprobs=5, max_tokens=0)
    assert user.chat(max_tokens=1, frequency_penalty=0, logit_bias={}, stop=None, user="me", store=False).choices

    with pytest.raises(openai.AuthenticationError) as refusal:
        stock_client(server, "tml-wrong").models.list()
    assert (refusal.value.type, refusal.value.code) == ("authentication_error", "unauthenticated")
    half = b'{"model": "chat", "prompt": "\\ud800"}'
    for content, status in ((b"{", 400), (half, 400), (bytes(2**24 + 1), 413)):
        answer = server.request(
            "POST", "/v1/completions", content=content, headers={"Content-Type": "application/json"}
        )
        assert (answer.status_code, answer.json()["error"].keys()) == (status, {"message", "type", "param", "code"})
