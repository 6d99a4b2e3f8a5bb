"""The JSONL reader, on files as people save them."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pissa_serve.clients.errors import InvalidRequestError, TooLargeError
from pissa_serve.service.commands.train import chats
from pissa_serve.service.commands.train.chats import Message, read_chats
from pissa_serve.service.commands.train.settings import TextColumns

GOOD = b'{"prompt": "a", "answer": "b"}\n'
USER, ASSISTANT = {"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}
PLAIN = (Message("user", "a"), Message("assistant", "b", True))
texts = st.text(st.characters(exclude_categories=["Cs"]), min_size=1).filter(str.strip)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("chats") / "data.jsonl"

    def read(content, **columns):
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return list(read_chats(path, TextColumns(**columns)))

    return read


@given(
    rows=st.lists(st.tuples(st.lists(st.tuples(texts, texts), min_size=1, max_size=3), st.integers(0, 2)), min_size=1),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    escaped=st.booleans(),
)
def test_however_a_file_is_saved_it_reads_the_same(read, rows, case, ending, encoding, escaped):
    lines, expected = [], []
    for exchanges, blanks in rows:
        turns = [turn for exchange in exchanges for turn in zip(("user", "assistant"), exchange, strict=True)]
        row = {case("messages"): [{case("role"): case(role), case("content"): text} for role, text in turns]}
        if len(exchanges) == 1:
            row = {case("prompt"): turns[0][1], case("answer"): turns[1][1]}
        lines += [" \t"] * blanks + [json.dumps(row | {"id": 7}, ensure_ascii=escaped)]
        expected.append((len(lines), tuple(Message(role, text, role == "assistant") for role, text in turns)))
    assert [(chat.line, chat.messages) for chat in read(ending.join(lines).encode(encoding))] == expected


KEYS = st.sampled_from(["messages", "role", "content", "prompt", "answer", "weight", "system", "text"])
LEAVES = st.sampled_from([None, True, 0, 1.5, "", "user", "assistant"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner), max_leaves=12)


@given(st.dictionaries(KEYS, VALUES) | st.builds(lambda turn: {"messages": [USER, turn]}, VALUES) | st.binary())
def test_anything_is_read_or_refused_by_its_line(read, row):
    line = row.replace(b"\r", b"").replace(b"\n", b"") if isinstance(row, bytes) else json.dumps(row).encode()
    try:
        found = read(GOOD + line)
    except InvalidRequestError as error:
        assert ", line 2: " in str(error)
    else:
        assert all(any(each.trained and each.content for each in chat.messages) for chat in found)


@pytest.mark.parametrize(
    ("row", "columns", "messages"),
    [
        ({"question": "a", "completion": "b"}, {}, PLAIN),
        ({"messages": None, "prompt": "a", "response": "b"}, {}, PLAIN),
        ({"prompt": "other", "messages": [USER | {"tool_calls": []}, ASSISTANT]}, {}, PLAIN),
        ({"conversations": [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]}, {}, PLAIN),
        ({"messages": [USER | {"content": [{"type": "text", "text": "a"}]}, ASSISTANT]}, {}, PLAIN),
        ({"Chosen": [USER, ASSISTANT], "messages": 3}, {"messages_column": "chosen"}, PLAIN),
        ({"Q": "a", "input": "", "A": "b"}, {"prompt_column": ["q", "input"], "answer_column": "a"}, PLAIN),
        ({"x": "1", "y": "2", "answer": "b"}, {"prompt_column": ["y", "x"]}, (Message("user", "2\n\n1"), PLAIN[1])),
        (b'{"prompt": "a", "answer": 1.50}', {}, (PLAIN[0], Message("assistant", "1.50", True))),
        ({"system": "s", "prompt": "a", "answer": "b"}, {}, (Message("system", "s"), *PLAIN)),
        (
            {"messages": [USER, ASSISTANT | {"weight": 0}, USER, ASSISTANT | {"weight": 1}]},
            {},
            (PLAIN[0], Message("assistant", "b"), *PLAIN),
        ),
    ],
)
def test_the_usual_forms(read, row, columns, messages):
    assert [chat.messages for chat in read(row, **columns)] == [messages]


def test_joined_files_keep_their_marks(read):
    assert [chat.messages for chat in read((b"\xef\xbb\xbf" + GOOD) * 2)] == [PLAIN, PLAIN]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b'{"prompt": "a",', "not JSON"),
        (b'{"prompt": "caf\xe9", "answer": "b"}', "not UTF-8"),
        (b'{"prompt": "\\ud83d", "answer": "b"}', "half of a surrogate pair"),
        (b'{"prompt": "a", "answer": "b", "Answer": "c"}', "'answer' twice"),
        (b'{"id": ' + b"[" * 100 + b"]" * 100 + b"}", "nested more than 100"),
        pytest.param(b"[" * 100_000, "nested more than 100", id="deep"),
        ([USER], "not an object"),
        ({"instruction": "a", "output": "b"}, "only 'instruction', 'output'. Choose one with --prompt-column"),
        ({"prompt": "a", "answer": "b", "response": "c"}, "both 'answer' and 'response'"),
        ({"prompt": "a", "answer": " "}, "answer is empty"),
        ({"prompt": "", "answer": "b"}, "nothing comes before"),
        ({"prompt": "a", "answer": {"text": "b"}}, "answer is not text"),
        ({"messages": [USER]}, "no assistant's message"),
        ({"messages": [ASSISTANT]}, "nothing comes before"),
        ({"messages": [USER, ASSISTANT] * 501}, "1 to 1,000"),
        ({"messages": [USER, {"role": "asistant", "content": "b"}]}, "message 2 has the role 'asistant'"),
        ({"messages": [USER, ASSISTANT | {"weight": 0.5}]}, "weight of message 2"),
        ({"messages": [USER, ASSISTANT | {"tool_calls": [{"id": "1"}]}]}, "'tool_calls', which is not supported"),
        ({"messages": [USER, ASSISTANT], "tools": [{"type": "function"}]}, "tools are not supported"),
        ({"messages": [USER | {"content": [{"type": "image"}]}, ASSISTANT]}, "content of message 1 is not text"),
    ],
)
def test_a_fault_is_named_with_its_line(read, row, cause):
    with pytest.raises(InvalidRequestError, match=f"data.jsonl, line 3: .*{cause}"):
        read(GOOD + b"\r\n" + (row if isinstance(row, bytes) else json.dumps(row).encode()))


def test_limits(read, monkeypatch):
    assert read(GOOD.rstrip().ljust(chats.MAX_LINE_CHARACTERS) + b"\n")[0].messages == PLAIN
    with pytest.raises(TooLargeError, match="line 2: it has over 8,388,608 characters"):
        read(GOOD + GOOD.rstrip().ljust(chats.MAX_LINE_CHARACTERS + 1))
    monkeypatch.setattr(chats, "MAX_LINES", 2)
    with pytest.raises(TooLargeError, match="over 2 lines"):
        read(GOOD * 3)


def test_no_examples(read, tmp_path):
    with pytest.raises(InvalidRequestError, match="holds no examples"):
        read(b"\xef\xbb\xbf\r\n")
    with pytest.raises(InvalidRequestError, match=r"Cannot read .*: Is a directory"):
        list(read_chats(tmp_path, TextColumns()))
