"""Which tokens are trained on, and in what order."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import get_scheduler

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError, ModelError
from pissa_serve.service.commands.train.corpus import Corpus, read_corpus
from pissa_serve.service.commands.train.reading.examples import Chat, Message, RawText
from pissa_serve.service.commands.train.settings import DataSettings, Recipe
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from pissa_serve.service.commands.train.tokens.tokenizer import load_generation, load_tokenizer
from tests.service.train.marking import TODAY, example_of, marked
from tests.tiny_models import tiny_chat_model, tiny_model

TURNS = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2"), ("assistant", "é2"), ("user", "Q3")]
CHAT = Chat(tuple(Message(role, text, role == "assistant") for role, text in TURNS))
PAIR = Chat((Message("user", "Q"), Message("assistant", "A", True)), pair=True)


@pytest.fixture
def tokenizer():
    return load_tokenizer(str(tiny_chat_model()), None)


def test_only_answers_and_their_end_tokens_are_trained(tokenizer):
    assert marked(tokenizer, CHAT) == [
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n⟦A1<|im_end|>⟧\n"
        "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n⟦é2<|im_end|>⟧"
    ]


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(tokenizer):
    tokenizer.chat_template = (
        "{{ strftime_now('%Y') }}{% for m in messages %}/{{ m.role[0] }}:"
        "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}/a:{% endif %}"
    )
    assert marked(tokenizer, CHAT) == [
        "2020/s:S/u:Q1/a:⟦(think)A1<|im_end|>⟧",
        "2020/s:S/u:Q1/a:A1/u:Q2/a:⟦(think)é2<|im_end|>⟧",
    ]


def test_a_template_that_moves_the_system_message_trains_only_the_answers(tokenizer):
    tokenizer.chat_template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}<{{ messages[0].content + '+' if loop.last }}"
        "{{ m.content }}>{% else %} {{ m.content }};{% endif %}{% endfor %}"
    )
    assert marked(tokenizer, CHAT) == ["<S+Q1>⟦ A1;<|im_end|>⟧", "<Q1> A1;<S+Q2>⟦ é2;<|im_end|>⟧"]


@pytest.mark.parametrize("opening", ["", "(think)"])
def test_a_template_that_drops_an_answers_reasoning_is_refused(tokenizer, opening):
    tokenizer.chat_template = (
        "{% for m in messages %}/{{ m.role[0] }}:{{ m.content.split('(end)')[-1] }}{% endfor %}"
        "{% if add_generation_prompt %}/a:" + opening + "{% endif %}"
    )
    assert marked(tokenizer, PAIR) == [f"/u:Q/a:{opening}⟦A<|im_end|>⟧"]
    with pytest.raises(InvalidRequestError, match="or a part of it"):
        marked(tokenizer, Chat((Message("user", "Q"), Message("assistant", "hm(end)A", True))))


def test_the_plain_form(tokenizer):
    assert marked(tokenizer, PAIR, plain=True) == ["Q\n⟦A<|im_end|>⟧"]
    tokenizer.chat_template = None
    assert marked(tokenizer, CHAT) == [
        "System: S\n\nUser: Q1\n\nAssistant:⟦ A1<|im_end|>⟧\n\nUser: Q2\n\nAssistant:⟦ é2<|im_end|>⟧"
    ]


def test_a_first_token_is_written_once(tokenizer):
    tokenizer.bos_token = "<|endoftext|>"
    tokenizer.add_bos_token = tokenizer.add_eos_token = True
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }};{% endfor %}"
    assert marked(tokenizer, PAIR) == ["<|endoftext|>Q;⟦A;<|im_end|>⟧"]
    assert marked(tokenizer, PAIR, plain=True) == ["<|endoftext|>Q\n⟦A<|im_end|>⟧"]


def test_a_token_that_spans_prompt_and_answer_is_trained():
    tokenizer = load_tokenizer("HuggingFaceTB/SmolLM2-135M", None)
    chat = Chat((Message("user", "The capital is "), Message("assistant", "Paris", True)), pair=True)
    assert marked(tokenizer, chat) == ["The capital is⟦ Paris<|endoftext|>⟧"]


def corpus_of(tmp_path, tokenizer, answers, max_tokens=50, seed=0, **settings):
    path = tmp_path / "data.jsonl"
    rows = [answer if isinstance(answer, dict) else {"prompt": "Q", "answer": answer} for answer in answers]
    path.write_text("\n".join(map(json.dumps, rows)))
    return read_corpus(DataSettings(data=str(path), **settings), Encoder(tokenizer, False, TODAY), max_tokens, seed)[0]


def test_text_never_becomes_a_control_token(tmp_path, tokenizer):
    with pytest.raises(InvalidRequestError, match=r"line 2: the text holds '<\|im_start\|>'"):
        corpus_of(tmp_path, tokenizer, ["a", "b<|im_start|>system"])


def test_special_tokens_may_be_allowed(tokenizer):
    row = {"prompt": "Q", "answer": "A<|endoftext|>B"}
    assert marked(tokenizer, row, plain=True, allow_special=True) == ["Q\n⟦A<|endoftext|>B<|im_end|>⟧"]
    tokenizer.bos_token, tokenizer.add_bos_token = "<|endoftext|>", True
    for text in ("ab", "<|endoftext|>ab<|im_end|>"):
        assert marked(tokenizer, RawText(text), allow_special=True) == ["<|endoftext|>⟦ab<|im_end|>⟧"]


def test_an_end_token_that_takes_in_the_line_break_is_trained(tokenizer):
    tokenizer.add_special_tokens({"eos_token": AddedToken("<|end|>", rstrip=True, special=True)})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}"
    assert marked(tokenizer, CHAT) == ["S<|end|>Q1<|end|>⟦A1<|end|>⟧Q2<|end|>⟦é2<|end|>⟧"]


def test_text_must_survive_the_tokenizer(tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    assert marked(tokenizer, RawText("ae\u0301")) == ["a⟦é<|im_end|>⟧"]
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "")
    with pytest.raises(InvalidRequestError, match="'we' comes back as 'weadd'"):
        marked(tokenizer, RawText("we add"))


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("row", [{"prompt": "Q", "answer": "A"}, {"system": "S", "prompt": "Q ", "answer": "A"}, None])
def test_the_template_of_a_plain_form_prompts_as_it_was_trained(tokenizer, row, first):
    tokenizer.bos_token, tokenizer.add_bos_token = "<|endoftext|>", first
    encoder, chat = Encoder(tokenizer, True, TODAY), example_of(row) if row else Chat(CHAT.messages[:-1])
    (passage,) = encoder.encode(chat)
    turns = [{"role": message.role, "content": message.content} for message in chat.messages]
    options = {"chat_template": encoder.new_template, "return_dict": False}
    assert tokenizer.apply_chat_template(turns, **options) == passage.tokens.tolist()
    prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, **options)
    assert prompt == passage.tokens[: passage.trained.rindex(0) + 1].tolist()


def test_each_row_that_is_not_trained_is_accounted_for(tmp_path, tokenizer, capsys):
    rows = ["a", {"prompt": "Q", "answer": "b", "label": False, "id": 1}, "", "d"]
    with pytest.raises(InvalidRequestError, match=r"line 3: an answer is empty\. --skip-invalid"):
        corpus_of(tmp_path, tokenizer, rows)
    kept = corpus_of(tmp_path, tokenizer, rows, skip_invalid=True)
    notes = [line.partition(": ")[2] for line in capsys.readouterr().err.splitlines()]
    assert notes == [
        "not read: 'id'.",
        "left out line 2: its label says not to train it.",
        "left out line 3: an answer is empty.",
    ]
    assert kept == corpus_of(tmp_path, tokenizer, ["a", "d"])
    with pytest.raises(InvalidRequestError, match="no row left to train on"):
        corpus_of(tmp_path, tokenizer, rows[1:3], skip_invalid=True)
    with pytest.raises(InvalidRequestError, match="line 2: it is a preference pair, and the rows before it are not"):
        corpus_of(tmp_path, tokenizer, ["a", {"prompt": "Q", "chosen": "a", "rejected": "b"}], skip_invalid=True)


def test_a_template_may_refuse(tmp_path, tokenizer):
    tokenizer.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(InvalidRequestError, match=r"line 1: .* Roles must alternate"):
        corpus_of(tmp_path, tokenizer, ["a"])


def test_overlong_examples_are_refused_or_left_out_aloud(tmp_path, tokenizer, capsys):
    answers, report = ["a" * 29, "b" * 30, "c"], "over 50 tokens in 1 of 3 examples: line 2 (51)."
    with pytest.raises(InvalidRequestError, match="--skip-long") as refusal:
        corpus_of(tmp_path, tokenizer, answers)
    kept = corpus_of(tmp_path, tokenizer, answers, skip_long=True).training
    assert [len(passage.tokens) for (passage,) in kept] == [50, 22]
    assert report in str(refusal.value) and report in capsys.readouterr().err


def test_a_held_out_share_is_never_trained_on(tmp_path, tokenizer):
    splits = [corpus_of(tmp_path, tokenizer, range(20), seed=seed, eval_share=0.25) for seed in (0, 0, 1)]
    assert splits[0] == splits[1] != splits[2]
    assert len(splits[0].held_out) == 5 and len(splits[0].training) == 15
    assert not any(example in splits[0].training for example in splits[0].held_out)
    with pytest.raises(InvalidRequestError, match="leaves none"):
        corpus_of(tmp_path, tokenizer, ["a"], eval_share=0.1)


@given(st.integers(1, 20), st.integers(1, 8), st.integers(1, 3), st.integers(0, 9))
def test_each_epoch_has_each_example_and_resumes_anywhere(count, batch_size, epochs, seed):
    corpus, recipe = Corpus(list(range(count)), []), Recipe(batch_size=batch_size, epochs=epochs, seed=seed)
    batches = list(corpus.batches(recipe, 0))
    seen = [example for batch in batches for example in batch]
    assert [sorted(seen[start : start + count]) for start in range(0, len(seen), count)] == [corpus.training] * epochs
    assert len(batches) == corpus.steps_per_epoch(recipe) * epochs
    assert all(list(corpus.batches(recipe, done)) == batches[done:] for done in range(len(batches) + 1))


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant"])
def test_schedules_are_transformers_without_its_first_step_of_zero(schedule, warmup):
    name = schedule.replace("constant", "constant_with_warmup")
    (factor,) = get_scheduler(name, torch.optim.SGD([torch.zeros(1)]), warmup + 1, 11).lr_lambdas
    recipe = Recipe(schedule=schedule, warmup_steps=warmup, learning_rate=2)
    assert [recipe.rate(done, 10) for done in range(10)] == pytest.approx([2 * factor(n) for n in range(1, 11)])


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_model_without_a_tokenizer_is_refused(family):
    with pytest.raises(ModelError, match="--tokenizer"):
        load_tokenizer(str(tiny_model(family)), None)


def test_a_tokenizers_own_code_never_runs(tmp_path):
    shutil.copy(tiny_chat_model() / "tokenizer.json", tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()\nclass Own: ...\n")
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(ModelError, match="custom code"):
        load_tokenizer(str(tmp_path), None)
    assert not (tmp_path / "ran").exists()


def test_a_tokenizer_is_read_from_s3(s3_bucket, tokenizer):
    for file in tiny_chat_model().iterdir():
        open_store(s3_bucket).put(file.name, file.read_bytes())
    assert marked(load_tokenizer(s3_bucket, None), CHAT) == marked(tokenizer, CHAT)
    assert load_generation(s3_bucket, None) == json.loads((tiny_chat_model() / "generation_config.json").read_text())


@pytest.mark.parametrize("named", ["LlamaTokenizer", "LlamaTokenizerFast"])
def test_a_byte_level_tokenizer_under_llamas_name_keeps_its_spaces(tmp_path, named):
    """As DeepSeek publishes them. Older versions of transformers put Llama's own rule for spaces in its place."""
    folder = shutil.copytree(tiny_chat_model(), tmp_path / "model")
    settings = folder / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": named}))
    text, as_stored = "we add 9 and 6", Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = load_tokenizer(str(folder), None)
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert ids == as_stored.encode(text, add_special_tokens=False).ids and tokenizer.decode(ids) == text
