"""The chat templates of published models, as TRL ships them.

Beside each, TRL has a twin whose authors marked the assistant's part by `{% generation %}`, for transformers' masks.
"""

import functools
import re
from importlib.metadata import distribution

import pytest

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from tests.service.train.marking import TODAY, example_of, marked, tokenizer_for

SYSTEM, ASKED = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "And Turin?"}
EARLIER = [{"role": "user", "content": "Lyon?"}, {"role": "assistant", "content": "The Rhône."}]
ANSWER = {"role": "assistant", "content": "The Po."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name."}}}
TOOLS = [{"type": "function", "function": {"name": "river", "description": "Of a city.", "parameters": SCHEMA}}]
CALL = {"id": "call00001", "type": "function", "function": {"name": "river", "arguments": {"city": "Turin"}}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [CALL]}
REPLY = {"role": "tool", "name": "river", "tool_call_id": "call00001", "content": "Padus"}
REASONED = [
    ANSWER | {"reasoning_content": "In Italy."},
    ANSWER | {"content": "<think>\nIn Italy.\n</think>\n\nThe Po."},
]


def source(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


@functools.cache
def tokenizer_of(name):
    return tokenizer_for(source(name))


def answers(name, *turns, **columns):
    texts = marked(tokenizer_of(name), {"messages": list(turns), **columns})
    return [answer for text in texts for answer in re.findall("⟦(.*?)⟧", text, re.DOTALL)]


def check_against_transformers(name, turns, tools=None):
    """Each answer follows the prompt that it gets in use, and is what the twin's mask covers."""
    tokenizer, expected = tokenizer_of(name), []
    for index in (index for index, turn in enumerate(turns) if turn["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(turns[:index], tools, add_generation_prompt=True, tokenize=False)
        prompt = re.sub(r"\d{4}-\d\d-\d\d", f"{TODAY:%F}", prompt)
        options = {"chat_template": source(f"{name}_training"), "return_assistant_tokens_mask": True}
        twin = tokenizer.apply_chat_template(turns[: index + 1], tools, return_dict=True, **options)
        flags = "".join(map(str, twin["assistant_masks"])).rstrip("0")
        expected.append((prompt, tokenizer.decode(twin["input_ids"][flags.rindex("0") + 1 : len(flags)]).rstrip()))
    found = []
    for text in marked(tokenizer, {"messages": turns, "tools": tools}):
        for answer in re.finditer("⟦(.*?)⟧", text, re.DOTALL):
            found.append((re.sub("[⟦⟧]", "", text[: answer.start()]), answer[1]))
    assert found == expected


@pytest.mark.parametrize(
    "name", ["smollm2", "llama3", "gemma3", "qwen2_5", "qwen3", "qwen3_5_nothink", "phi4", "gemma4"]
)
def test_a_chat_is_masked_as_transformers_masks_it(name):
    check_against_transformers(name, [SYSTEM, *EARLIER, ASKED, ANSWER])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_think", "glm4_7", "gptoss"])
def test_reasoning_is_masked_as_transformers_masks_it(name):
    own = ANSWER | {"thinking" if name == "gptoss" else "reasoning_content": "In Italy."}
    if name != "glm4_7":  # its twin trains no end token
        check_against_transformers(name, [ASKED, own])
    assert all(answers(name, ASKED, answer) == answers(name, ASKED, own) for answer in REASONED)
    assert "In Italy." in answers(name, ASKED, own)[0]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "qwen3_coder"])
def test_tool_calls_are_masked_as_transformers_masks_them(name):
    check_against_transformers(name, [ASKED, CALLING, REPLY, ANSWER], TOOLS)


@pytest.mark.parametrize(
    ("name", "answer", "trained"),
    [
        # Its prompt opens the reasoning, and it drops reasoning from every answer.
        ("deepseek_r1_distill", REASONED[0], "In Italy.\n</think>\n\nThe Po.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", REASONED[1], "In Italy.\n</think>\n\nThe Po.<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", ANSWER, "\n</think>\n\nThe Po.<｜end▁of▁sentence｜>"),
        ("olmo3_think", ANSWER, "</think>The Po.</s>"),
        # These end no turn.
        ("glm4_7", ANSWER, "</think>The Po.<|user|>"),
        ("glm4moe", REASONED[1], "\n<think>In Italy.</think>\nThe Po.<|user|>"),
        # It reasons only when asked to.
        ("qwen3_5_nothink", REASONED[0], "In Italy.\n</think>\n\nThe Po.<|im_end|>"),
        # It knows nothing of reasoning.
        ("smollm2", REASONED[0], "<think>\nIn Italy.\n</think>\n\nThe Po.<|im_end|>"),
        # It opens another answer at the end, asked or not.
        ("llama3_1_v2", ANSWER, "The Po.<|eot_id|>"),
        ("llama3", ANSWER | {"content": ">"}, "><|eot_id|>"),
        ("mistral", ANSWER, " The Po.</s>"),
    ],
)
def test_an_answer_closes_its_reasoning_and_ends(name, answer, trained):
    assert answers(name, SYSTEM, ASKED, answer) == [trained]


@pytest.mark.parametrize(
    ("name", "ends"), [("gptoss", {"<|call|>", "<|return|>"}), ("glm4moe", {"<|observation|>", "<|user|>"})]
)
def test_a_call_and_an_answer_may_end_differently(name, ends):
    encoder, turns = Encoder(tokenizer_of(name), False, TODAY), [ASKED, CALLING, REPLY, ANSWER]
    encoder.encode(example_of({"messages": turns, "tools": TOOLS}))
    assert set(encoder.tokenizer.convert_ids_to_tokens(list(encoder.ends))) == ends
    assert not any("Padus" in answer for answer in answers(name, *turns, tools=TOOLS))


def test_a_rows_settings_reach_the_template():
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert answers("qwen3", ASKED, ANSWER, **off) == ["The Po.<|im_end|>"]
    with pytest.raises(InvalidRequestError, match="has turned that off"):
        answers("qwen3", ASKED, REASONED[0], **off)
    with pytest.raises(InvalidRequestError, match="has no setting 'enable_thinking'"):
        answers("llama3", ASKED, ANSWER, **off)


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    row = {"messages": [SYSTEM | {"role": "developer"}, ASKED, ANSWER]}
    assert marked(tokenizer_of("qwen3"), row) == marked(tokenizer_of("qwen3"), {"messages": [SYSTEM, ASKED, ANSWER]})
    knowing = tokenizer_for("{% for m in messages %}{{ m.role == 'developer' }}{{ m.content }}</s>{% endfor %}")
    assert marked(knowing, row)[0].startswith("TrueBe brief.")


@pytest.mark.parametrize(
    ("name", "turns", "tools", "cause"),
    [
        ("smollm2", [ASKED, CALLING], None, "no place for tool calls"),
        ("smollm2", [ASKED, ANSWER], TOOLS, "no place for the tools"),
        ("phi3", [ASKED, REPLY, ANSWER], None, "no place for this tool's message"),
        ("gptoss", [ASKED, SYSTEM, ANSWER], None, "no place for this system's message"),
        ("gptoss", [ASKED, CALLING | {"tool_calls": [CALL, CALL]}], TOOLS, "leaves out the answer, or a part of it"),
    ],
)
def test_what_a_template_would_drop_is_refused(name, turns, tools, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        answers(name, *turns, tools=tools)


def test_an_answer_keeps_its_channel_when_the_template_drops_the_reasoning_of_earlier_calls():
    start = [ASKED, CALLING | {"thinking": "Look it up."}, REPLY]
    for answer in (ANSWER, REASONED[0]):
        assert answers("gptoss", *start, answer, tools=TOOLS)[1:] == answers("gptoss", ASKED, answer)


def test_reasoning_is_trained_once():
    tagged, repeated = ANSWER | {"reasoning": "<think>\nIn Italy.\n</think>"}, REASONED[1] | {"reasoning": "In Italy."}
    for name in ("qwen3", "smollm2"):
        assert answers(name, ASKED, tagged) == answers(name, ASKED, repeated) == answers(name, ASKED, REASONED[0])
    with pytest.raises(InvalidRequestError, match="other reasoning"):
        answers("qwen3", ASKED, REASONED[1] | {"reasoning": "In Piedmont."})
