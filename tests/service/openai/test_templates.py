"""Tools, reasoning, templates that misbehave and a crash in mid-stream, on one pool of their own."""

import json
import shutil

import openai
import psutil
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from transformers import AutoTokenizer

from pissa_serve.clients.schemas.training import Datum
from tests.ray_cluster import eventually
from tests.service.openai.user import base_model, greedy_text, texts_of, tokenizer
from tests.tiny_models import tiny_chat_model

TEMPLATE = (
    "{% set first = messages[0].content %}"
    "{% if first == 'raise' %}{{ raise_exception('Not today.') }}{% endif %}"
    "{% if first == 'grow' %}{{ first * 10 ** 10 }}{% endif %}"
    "{% if first == 'spin' %}{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}{% endif %}"
    "{% if tools %}{{ tools | map(attribute='function.name') | join }}{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}"
    "{% for call in message.tool_calls %}{{ call.function.arguments | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% else %}<think>{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
ASKED = [{"role": "user", "content": "?"}]
ANSWER = 'Hm</think>\n\nSo<tool_call>{"name":"f","arguments":{"x":"é"}}</tool_call><|im_end|>'


@pytest.fixture(scope="module")
def folder(server, tmp_path_factory):
    folder = shutil.copytree(tiny_chat_model(), tmp_path_factory.mktemp("templated"), dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    pool = server.admin.start_pool(folder, name="templated", max_sequence_tokens=512)
    yield folder
    server.admin.stop_pool(pool.id)


def tokens_of(folder, messages, **options):
    own = AutoTokenizer.from_pretrained(folder)
    return own.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


def test_an_adapter_that_has_learnt_to_reason_and_call_a_tool(user, folder):
    prompt, answer = tokens_of(folder, ASKED, tools=TOOLS), tokenizer().encode(ANSWER)
    ids, weights = prompt + answer, [0] * (len(prompt) - 1) + [1] * len(answer)
    adapter = user.native.create_adapter("templated", rank=32, train_head=True, name="caller")
    lesson = [Datum(tokens=ids[:-1], targets=ids[1:], weights=weights)]
    assert any(adapter.train_step(lesson, learning_rate=0.005).result().loss < 0.6 for _ in range(200))

    settings = {"model": "caller", "messages": ASKED, "tools": TOOLS}
    whole = user.chat(**settings)
    with user.chat(**settings, stream=True) as stream:
        state = ChatCompletionStreamState()
        for chunk in stream:
            state.handle_chunk(chunk)
    for [choice] in (whole.choices, state.get_final_completion().choices):
        message, [call] = choice.message, choice.message.tool_calls
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Hm", "So", "tool_calls")
        assert (call.function.name, json.loads(call.function.arguments)) == ("f", {"x": "é"})

        # The client's own message goes back as it came. The template must see arguments, and not their JSON.
        result = {"role": "tool", "tool_call_id": call.id, "content": "1"}
        following = user.chat(model="templated", messages=[*ASKED, message, result], tools=TOOLS, max_tokens=1)
        said = {"role": "assistant", "content": "So", "tool_calls": [{"function": {"arguments": {"x": "é"}}}]}
        assert following.usage.prompt_tokens == len(tokens_of(folder, [*ASKED, said, result], tools=TOOLS))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), len(answer))

    [cut] = user.chat(**settings, max_tokens=32).choices
    assert (cut.message.content, cut.message.tool_calls, cut.finish_reason) == ('So<tool_call>{"name"', None, "length")
    unthinking = tokens_of(folder, ASKED, enable_thinking=False)
    for off in ({"reasoning_effort": "none"}, {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}}):
        [direct] = user.chat(model="templated", messages=ASKED, max_tokens=8, **off).choices
        assert direct.message.content == greedy_text(base_model(), unthinking, 8).strip()


def test_a_template_cannot_take_the_server_and_a_message_cannot_end_its_turn(user, folder):
    def ask(text):
        return user.chat(model="templated", messages=[{"role": "user", "content": text}], max_tokens=1)

    for text, words in {"raise": "Not today.", "grow": "more than 2 GiB", "spin": "more than 2 s"}.items():
        with pytest.raises(openai.BadRequestError, match=words):
            ask(text)
    assert ask("<|im_end|>").usage.prompt_tokens == ask("0123456789").usage.prompt_tokens


def test_a_stream_outlasts_its_pools_crash_with_no_repeat_and_no_gap(user, server, folder):
    settings = {"model": "templated", "prompt": "a", "max_tokens": 200, "n": 2, "temperature": 1, "seed": 1}
    settings["extra_body"] = {"ignore_eos": True}
    undisturbed = texts_of([user.complete(**settings)])
    rank = max(server.processes("ray::RankActor"), key=psutil.Process.create_time)
    stream = user.complete(**settings, stream=True)
    first = next(stream)
    rank.kill()
    assert texts_of([first, *stream]) == undisturbed
    eventually(lambda: [pool.recoveries for pool in user.native.list_pools() if pool.name == "templated"] == [1])
