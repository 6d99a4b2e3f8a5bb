"""What a row means, in each form in which people keep their data."""

import csv
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.examples import Chat, LeftOut, Message, Preference, RawText, ToolCall
from pissa_serve.service.commands.train.reading.forms import Forms
from pissa_serve.service.commands.train.reading.json_rows import parse_json
from pissa_serve.service.commands.train.reading.sources import Source
from pissa_serve.service.commands.train.settings import TextColumns
from tests.service.train.marking import example_of

PAIR = {"prompt": "a", "answer": "b"}
USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
WORSE = ASSISTANT | {"content": "c"}
PLAIN = (Message("user", "a"), Message("assistant", "b", True))
SECOND_ONLY = (PLAIN[0], Message("assistant", "b"), *PLAIN)
texts = st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(str.strip)


def chat(*turns, **columns):
    return {"messages": list(turns), **columns}


@given(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.sampled_from([str.lower, str.upper, str.title]))
def test_text_stays_as_it_is_in_any_form_and_letter_case(exchanges, case):
    turns = [turn for exchange in exchanges for turn in zip(("user", "assistant"), exchange, strict=True)]
    messages = [{case("role"): case(role), case("content"): text} for role, text in turns]
    alpaca = {case("instruction"): turns[-2][1], case("output"): turns[-1][1]}
    for row, first_trained in (
        ({case("messages"): messages}, 0),
        ({case("conversations"): json.dumps(messages)}, 0),
        ({case("prompt"): messages[:-1], case("completion"): messages[-1:]}, len(turns) - 1),
        (alpaca | {case("history"): [list(exchange) for exchange in exchanges[:-1]]}, len(turns) - 1),
    ):
        expected = [Message(*turn, turn[0] == "assistant" and at >= first_trained) for at, turn in enumerate(turns)]
        assert list(example_of(row).messages) == expected


KEYS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "prompt",
        "answer",
        "input",
        "weight",
        "system",
        "text",
        "chosen",
        "rejected",
        "history",
        "tools",
        "tool_calls",
        "name",
        "function",
        "arguments",
        "type",
        "label",
        "chat_template_kwargs",
    ]
)
LEAVES = st.sampled_from([None, True, 0, 1.5, "", "[]", "user", "assistant", "tool", "function_call", USER, ASSISTANT])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=8)
FIELDS = st.dictionaries(KEYS, VALUES, max_size=3)


@given(st.sampled_from([{}, PAIR, {"chosen": [USER, ASSISTANT], "rejected": "c"}, None]), FIELDS)
def test_anything_is_read_or_refused(usual, fields):
    try:
        example = example_of(chat(USER, ASSISTANT | fields) if usual is None else usual | fields)
    except InvalidRequestError as error:
        assert str(error).endswith(".")
    else:
        sides = (example.chosen, example.rejected) if isinstance(example, Preference) else (example,)
        chats = [side for side in sides if isinstance(side, Chat)]
        assert all(any(each.trained and (each.content or each.calls) for each in side.messages) for side in chats)


@pytest.mark.parametrize(
    ("row", "columns", "messages"),
    [
        ({"question": "a", "completion": "b"}, {}, PLAIN),
        ({"messages": None, "prompt": "a", "response": "b", "answer": "", "label": "TRUE"}, {}, PLAIN),
        (chat(USER | {"tool_calls": [], "name": None}, ASSISTANT, prompt="other", tools="[]", images=[]), {}, PLAIN),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {}, PLAIN),
        (chat(USER | {"content": [{"type": "text", "text": "a", "image": None}]}, ASSISTANT), {}, PLAIN),
        ({"instruction": "a", "input": None, "output": "b", "text": "all of it"}, {}, PLAIN),
        ({"input": "a", "output": "b"}, {}, PLAIN),
        (chat(USER, ASSISTANT, USER, response="b"), {}, SECOND_ONLY),
        (chat(USER, USER | {"role": "tool"}, response="b"), {}, (PLAIN[0], Message("tool", "a"), PLAIN[1])),
        ({"prompt": "a", "chosen": [USER, ASSISTANT], "rejected": [USER, WORSE]}, {"answer_column": "chosen"}, PLAIN),
        (PAIR | {"question": "a", "response": "b"}, {}, PLAIN),
        ({"instruction": "1", "input": "2", "output": "b"}, {}, (Message("user", "1\n\n2"), PLAIN[1])),
        ({"instruction": "1", "context": "2", "response": "b"}, {}, (Message("user", "1\n\n2"), PLAIN[1])),
        ({"Chosen": [USER, ASSISTANT], "rejected": 1, "messages": 3}, {"messages_column": "chosen"}, PLAIN),
        ({"Q": "a", "input": None, "A": "b"}, {"prompt_column": ["q", "input"], "answer_column": "a"}, PLAIN),
        ({"x": "1", "y": "2", "answer": "b"}, {"prompt_column": ["y", "x"]}, (Message("user", "2\n\n1"), PLAIN[1])),
        ({"text": "a", "label": "b"}, {"prompt_column": ["text"], "answer_column": "label"}, PLAIN),
        (PAIR | {"Label": 3, "history": [["c", "d"]]}, {"ignore_column": ["label", "History"]}, PLAIN),
        (parse_json('{"prompt": "a", "answer": 1.50}', ""), {}, (PLAIN[0], Message("assistant", "1.50", True))),
        ({"prompt": "a", "answer": 0}, {}, (PLAIN[0], Message("assistant", "0", True))),
        (PAIR | {"System Prompt": "s", "history": [USER, ASSISTANT]}, {}, (Message("system", "s"), *SECOND_ONLY)),
        (chat({"role": "system", "content": "s"}, USER, ASSISTANT, system="s"), {}, (Message("system", "s"), *PLAIN)),
        (PAIR | {"why": "r"}, {"reasoning_column": "why"}, (PLAIN[0], Message("assistant", "b", True, "r"))),
        (chat(USER, ASSISTANT | {"thinking": "r"}), {}, (PLAIN[0], Message("assistant", "b", True, "r"))),
        (
            chat(USER, ASSISTANT | {"content": [{"type": "thinking", "thinking": "r"}, {"text": "b"}]}),
            {},
            (PLAIN[0], Message("assistant", "b", True, "r")),
        ),
    ],
)
def test_the_usual_forms(row, columns, messages):
    assert example_of(row, **columns).messages == messages


@pytest.mark.parametrize(
    "off", [{"weight": 0}, {"loss": False}, {"train": "no"}, {"loss_scale": 0.0}, {"masked": True}, {"label": False}]
)
def test_what_says_not_to_train_is_honoured(off):
    assert example_of(chat(USER | off, ASSISTANT | off, USER, ASSISTANT | {"weight": 1})).messages == SECOND_ONLY
    assert isinstance(example_of(chat(USER, ASSISTANT | off)), LeftOut)
    if "masked" not in off:
        assert example_of(PAIR | off) == LeftOut(f"its {min(off)} says not to train it")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "a", "chosen": "b", "rejected": "c"},
        {"prompt": [USER], "chosen": [ASSISTANT], "rejected": [WORSE]},
        {"chosen": [USER, ASSISTANT], "rejected": [USER, WORSE]},
        {"prompt": "a", "chosen": [USER, ASSISTANT], "rejected": [USER, WORSE], "messages": [USER, ASSISTANT]},
        {"conversations": [USER], "chosen": {"from": "gpt", "value": "b"}, "rejected": {"from": "gpt", "value": "c"}},
        {"input": chat(USER), "preferred_output": [ASSISTANT], "non_preferred_output": [WORSE]},
        chat(USER, ASSISTANT, rejected_response="c"),
        {"query": "a", "response": "b", "rejected_response": "c"},
        chat(USER, ASSISTANT, chosen="b", rejected="c"),
        {"prompt": "a", "chosen": [ASSISTANT], "rejected": [USER, WORSE]},
    ],
)
def test_preference_pairs(row):
    pair = example_of(row)
    assert (pair.chosen.messages, pair.rejected.messages) == (PLAIN, (PLAIN[0], Message("assistant", "c", True)))


def test_a_pair_trains_only_where_it_differs():
    start = [USER, ASSISTANT, USER]
    assert example_of({"chosen": [*start, ASSISTANT], "rejected": [*start, WORSE]}).chosen.messages == SECOND_ONLY
    assert isinstance(example_of({"chosen": [*start, WORSE], "rejected": [*start, WORSE]}), LeftOut)
    named = example_of({"x": "a b", "y": "a c"}, chosen_column="x", rejected_column="y")
    assert named == Preference(RawText("a b"), RawText("a c"))


def test_raw_text():
    assert example_of({"text": " a\n", "id": 1}) == example_of(PAIR | {"body": " a\n"}, text_column="body")
    assert example_of({"text": " a\n"}) == RawText(" a\n")
    assert isinstance(example_of({"text": ""}), LeftOut) and isinstance(example_of({"text": None}), LeftOut)


FUNCTION, CALL = {"name": "f", "parameters": {"type": "object"}}, {"name": "f", "arguments": '{"x": 1.5}'}
TOOL = {"type": "function", "function": FUNCTION}


@pytest.mark.parametrize(
    ("tools", "call", "reply"),
    [
        ({"tools": [TOOL]}, {"content": None, "tool_calls": [{"function": CALL}]}, {"role": "tool", "content": "[1]"}),
        ({"functions": [FUNCTION]}, {"function_call": CALL}, {"role": "function", "content": [1]}),
        ({"tools": [TOOL]}, {"tool_calls": [{"name": "f", "args": {"x": 1.5}}]}, {"role": "tool", "content": [1]}),
        (
            {"tools": json.dumps([FUNCTION])},
            {"role": "function_call", "content": '{"name": "f", "arguments": {"x": 1.5}}'},
            {"from": "observation", "value": "[1]"},
        ),
    ],
)
def test_tools(tools, call, reply):
    calling = Message("assistant", "", True, calls=(ToolCall("f", {"x": 1.5}),))
    found = example_of(chat(USER, {"role": "assistant"} | call, reply, ASSISTANT, **tools))
    assert found == Chat((PLAIN[0], calling, Message("tool", "[1]"), PLAIN[1]), tools=(TOOL,))


@pytest.mark.parametrize("result", [[], [{"type": "river", "name": "Po"}], {"type": "text"}])
def test_a_tools_result_that_is_not_text_is_json(result):
    found = example_of(chat(USER, {"role": "tool", "content": result}, ASSISTANT))
    assert json.loads(found.messages[1].content) == result


def test_a_tables_cells_may_hold_messages(tmp_path):
    def through_a_table(row, written=json.dumps):
        with (tmp_path / "a.csv").open("w", newline="") as file:
            csv.writer(file).writerows([row, map(written, row.values())])
        (found,) = Source(file.name).rows(set(row))
        return example_of(found.values)

    lists, pair = {"prompt": [USER], "completion": [ASSISTANT]}, {"chosen": [USER, ASSISTANT], "rejected": WORSE}
    assert through_a_table(lists) == example_of(lists) and through_a_table(pair) == example_of(pair)
    with pytest.raises(InvalidRequestError, match="the prompt is not JSON"):
        through_a_table(lists, repr)
    assert through_a_table({"prompt": 1, "answer": {"role": "user"}}).messages[1].content == '{"role": "user"}'
    assert example_of(PAIR | {"answer": json.dumps([USER])}).messages[1].content == json.dumps([USER])


def test_a_null_setting_of_the_template_is_absent():
    assert example_of(PAIR | {"chat_template_kwargs": {"enable_thinking": None}}) == example_of(PAIR)


def test_what_is_not_read_is_listed():
    forms = Forms(TextColumns(ignore_column=["id"]))
    forms.read(chat(USER | {"Name": "n"}, ASSISTANT, prompt="other", id=1, blank="", score=0))
    assert forms.unread == {"prompt", "score", "a message's name"}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "\ud83d", "answer": "b"}, "half of a surrogate pair"),
        (PAIR | {"Answer": "c"}, "'answer' twice"),
        ({"q": "a", "r": "b"}, "only 'q', 'r'. Choose one with --prompt-column"),
        (PAIR | {"response": "c"}, "both 'answer' and 'response'"),
        (PAIR | {"answer": " "}, "answer is empty"),
        (PAIR | {"prompt": ""}, "nothing comes before"),
        (PAIR | {"answer": {"text": "b"}}, "answer is not text"),
        (PAIR | {"label": 0}, "label of the row is '0'.* --ignore-column label"),
        (PAIR | {"sample_weight": 2}, "sample_weight of the row is '2'"),
        (PAIR | {"loss_mask": [0, 1]}, "'loss_mask', which is not supported"),
        (PAIR | {"train_on_inputs": True}, "'train_on_inputs', which is not supported"),
        (PAIR | {"images": ["a.png"]}, "'images', which is not supported"),
        (PAIR | {"history": ["c", "d"]}, "history must be a list of up to 500 pairs"),
        ({"prompt": "a", "chosen": "b"}, "no 'rejected'"),
        (PAIR | {"rejected": False}, "looks like a flag"),
        ({"prompt": "x", "completion": [USER, ASSISTANT]}, "whole chat, name it with --messages-column"),
        (chat(USER, ASSISTANT | {"should_train": False}), "message 2 has 'should_train'"),
        (chat(USER, ASSISTANT | {"lossWeight": 0}), "message 2 has 'lossweight'"),
        (chat(USER, ASSISTANT | {"tool_calls": [CALL | {"weight": 0}]}), "tool call in message 2 has 'weight'"),
        ({"chosen": [USER, ASSISTANT], "rejected": [USER | {"content": "x"}, WORSE]}, "the same prompt"),
        ({"messages": "[{'role': 'user'}]"}, "the chat is not JSON"),
        (chat(USER), "no assistant's message"),
        (chat(ASSISTANT), "nothing comes before"),
        (chat(*[USER, ASSISTANT] * 501), "1 to 1,000"),
        (chat(USER, ASSISTANT | {"role": "asistant"}), "message 2 has the role 'asistant'"),
        (chat(USER, ASSISTANT | {"weight": 0.5}), "weight of message 2"),
        (chat(USER, ASSISTANT | {"weight": 1, "loss": False}), "'weight' and 'loss' disagree"),
        (chat(USER | {"loss": True}, ASSISTANT), "loss of message 1 asks to train it"),
        (chat(USER, ASSISTANT | {"train_detail": [{"train": False}]}), "message 2 has 'train_detail'"),
        (chat(USER, ASSISTANT | {"content": [{"text": "b", "weight": 0}]}), "a part of .* has 'weight'"),
        (chat(USER, ASSISTANT | {"tool_calls": [{"id": "1"}]}), "tool call in message 2 has no name"),
        (chat(USER, ASSISTANT | {"tool_calls": [CALL | {"arguments": "{x"}]}), "arguments of .* is not JSON"),
        (chat(USER, ASSISTANT, tools=[{"type": "function"}]), "tool 1 has no name"),
        (chat(USER | {"content": [{"type": "image"}]}, ASSISTANT), "content of message 1 is not text"),
    ],
)
def test_a_fault_is_named(row, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        example_of(row)
