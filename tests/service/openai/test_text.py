"""From tokens to text and parts, however the tokens are cut into pieces. No server."""

import asyncio
import functools
import itertools
import json
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from pissa_serve.actors.sampling.drafts import draft
from pissa_serve.clients.schemas.sampling import Sample, SampleResult, SamplingRequest
from pissa_serve.service.operations.streams import Streams
from pissa_serve.service.operations.text.prompts import Chat, prepare
from pissa_serve.service.operations.text.reading import read
from pissa_serve.service.operations.text.tokenizer import ModelText
from pissa_serve.service.records.payloads import pack_result
from tests.tiny_models import tiny_chat_model, tiny_model

CUTS = st.lists(st.integers(1, 9), min_size=1, max_size=9)
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}}]


@functools.cache
def model_text(family):
    model = ModelText(str(tiny_chat_model(family)), None, 4096)
    model.tokenizer.chat_template += "{{ '' if tools }}"
    return model


@pytest.fixture(scope="module")
def kinds(tmp_path_factory):
    """A byte-level vocabulary, and one like Llama 2's: spaces are marks, and rare letters fall back to bytes."""
    folder = shutil.copytree(tiny_model("granite"), tmp_path_factory.mktemp("marks"), dirs_exist_ok=True)
    words = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    core = Tokenizer(models.BPE(dict(zip(words, itertools.count())), [("▁", "a")], byte_fallback=True))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    core.decoder = decoders.Sequence(steps)
    PreTrainedTokenizerFast(tokenizer_object=core).save_pretrained(folder)
    return model_text("qwen3"), ModelText(str(folder), None, 4096)


def in_pieces(model, prompt, tokens, cuts, finish="length"):
    reader, sizes, found = prompt.reader, itertools.cycle(cuts), []
    while not (found and found[-1].finish):
        size = next(sizes)
        piece, tokens = tokens[:size], tokens[size:]
        found.append(read(model, reader, piece, None if tokens else finish))
        reader = found[-1].reader
    content, reasoning = ("".join(getattr(each.parts, name) for each in found) for name in ("content", "reasoning"))
    calls = [(call.name, json.loads(call.arguments)) for each in found for call in each.parts.tool_calls]
    return content, reasoning, calls, found[-1].finish


@given(
    start=st.text("ab €😀", min_size=1, max_size=5),
    rest=st.text("ab é€😀", min_size=1, max_size=30),
    stops=st.lists(st.text("ab é€😀", min_size=1, max_size=3), max_size=3),
    cuts=CUTS,
)
def test_text_is_never_cut_inside_a_character_or_past_a_stop_string(kinds, start, rest, stops, cuts):
    start += "b"  # which merges with nothing
    ends = [(rest.find(stop) + len(stop), rest.find(stop)) for stop in stops if stop in rest]
    for model in kinds:
        prompt = prepare(model, start, stops, True)
        tokens = model.tokenizer.encode(start + rest)[len(prompt.tokens) :]
        text, _, _, finish = in_pieces(model, prompt, tokens, cuts)
        if ends:  # one token of two letters may complete two
            assert finish == "stop" and text in {rest[:begin] for end, begin in ends if end <= min(ends)[0] + 1}
            assert not any(stop in text for stop in stops)
        else:
            assert (text, finish) == (rest, "length")
        assert b"".join(map(model.spell(tokens).get, tokens)) == rest.encode()
        assert prepare(model, prompt.tokens, (), True).echo.text == prompt.echo.text == start


@given(tokens=st.lists(st.integers(0, 270), min_size=1, max_size=80), cuts=CUTS)
def test_any_tokens_read_as_the_tokenizer_decodes_them(tokens, cuts):
    """Also bytes that are no text, and ids that the tokenizer lacks."""
    model, plain = model_text("qwen3"), [token for token in tokens if token > 2]
    assert in_pieces(model, prepare(model, "a", (), False), [*plain, 2], cuts)[0] == model.tokenizer.decode(plain)


CALL = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call>'
XML_CALL = "<tool_call>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>"
ONE = ("f", {"x": 1})


@pytest.mark.parametrize(
    ("family", "answer", "options", "expected"),
    [
        ("qwen3", "<think>\nA < b\n</think>\n\nYes,\n é. ", {}, ("Yes,\n é.", "A < b", [], "stop")),
        ("qwen3", f"So:\n\n{CALL}\n{CALL}", {}, ("So:", "", [ONE, ONE], "tool_calls")),
        ("qwen3", f"{CALL}\n{CALL}", {"one_call": True}, ("", "", [ONE], "tool_calls")),
        ("qwen3", f"So {CALL}", {"tools": []}, (f"So {CALL}", "", [], "stop")),
        ("qwen3", "<think>a</think>S <tool_call>]</tool_call>!", {}, ("S <tool_call>]</tool_call>!", "a", [], "stop")),
        ("qwen3", f"{CALL}<tool_call>[1]</tool_call>", {}, ("<tool_call>[1]</tool_call>", "", [ONE], "tool_calls")),
        ("qwen3_5_text", f"<think>a</think>\n\n{XML_CALL}\n{XML_CALL}", {}, ("", "a", [ONE, ONE], "tool_calls")),
        ("llama", " <think>a</think> ", {"tools": []}, (" <think>a</think> ", "", [], "stop")),
    ],
)  # fmt: skip
def test_an_answer_is_split_alike_however_it_arrives(family, answer, options, expected):
    model = model_text(family)
    chat = Chat([{"role": "user", "content": "?"}], TOOLS, False, None, {})._replace(**options)
    prompt, tokens = prepare(model, chat, (), False), model.tokenizer.encode(f"{answer}<|im_end|>")
    for cuts in ([1], [4], [7, 2], [1000]):
        assert in_pieces(model, prompt, tokens, cuts, "stop") == expected


def result_of(*samples, reason="length"):
    return SampleResult(samples=[Sample(tokens=each, logprobs=each, stop_reason=reason) for each in samples])


def test_a_sample_that_takes_another_way_after_a_crash_goes_on_from_what_was_sent():
    """Rounding can do that, but not on demand: here the pool is simulated."""
    under_way = result_of([1, 2], [3, 4])
    under_way = under_way.model_copy(
        update={"samples": [s.model_copy(update={"stop_reason": None}) for s in under_way.samples]}
    )
    results, asked, heard_first = [result_of([1, 2, 5, 6], [3, 9, 9, 9]), result_of([7, 8])], [], asyncio.Event()

    async def submit(_, request, __):
        asked.append(request)
        return SimpleNamespace(id=len(asked) - 1, pool="pool")

    async def result(_, request):
        await heard_first.wait()
        return pack_result(results[request])

    async def drafts(_, heard, __):
        return {0: draft(under_way, heard[0])} if heard == {0: (0, 0)} else None

    async def follow():
        pool = SimpleNamespace(submit=submit, result=result, drafts=drafts)
        request, told = SamplingRequest(model="m", prompt=[0], num_samples=2, max_tokens=4), {0: [], 1: []}
        async for news in Streams(None, pool, pool, pool).follow(None, request, True):
            heard_first.set()
            for number, sample in news.samples.items():
                told[number] += [*sample.tokens, *filter(None, [sample.stop_reason])]
        return told

    assert asyncio.run(follow()) == {0: [1, 2, 5, 6, "length"], 1: [3, 4, 7, 8, "length"]}
    assert (asked[1].prompt, asked[1].num_samples, asked[1].max_tokens) == ([0, 3, 4], 1, 2)
