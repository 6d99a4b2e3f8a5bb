"""What is written beside the weights, as transformers reads it."""

import shutil

from transformers import AutoTokenizer, GenerationConfig

from pissa_serve.service.commands.train.losses import curve
from pissa_serve.service.commands.train.run_folder import Record, RunFolder
from pissa_serve.service.commands.train.settings import Recipe
from pissa_serve.service.commands.train.stopping import with_head_if_needed
from pissa_serve.service.commands.train.tokens.encoding import Encoder
from pissa_serve.service.commands.train.tokens.tokenizer import load_generation, load_tokenizer
from pissa_serve.service.commands.train.writer import Writer
from tests.service.train.marking import TODAY, example_of
from tests.tiny_models import tiny_chat_model

BASE, INSTRUCT = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
ROW, TURNS = {"prompt": "Turin?", "answer": "Po"}, [{"role": "user", "content": "Turin?"}]


def completed(folder, encoder, generation, merged):
    (passage,) = encoder.encode(example_of(ROW))
    Writer(RunFolder(folder), encoder, generation, own_tokenizer=False).complete(folder, merged)
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(TURNS, add_generation_prompt=True)
    assert prompt["input_ids"] == passage.tokens[: passage.trained.index(1)].tolist()
    return GenerationConfig.from_pretrained(folder)


def test_a_base_model_stops_at_the_end_of_a_borrowed_templates_turn(tmp_path):
    tokenizer, generation = load_tokenizer(BASE, None), load_generation(BASE, None) | {"temperature": 0.6}
    tokenizer.chat_template = load_tokenizer(INSTRUCT, None).chat_template
    written = completed(tmp_path, Encoder(tokenizer, False, TODAY), generation, merged=False)
    assert tokenizer.convert_ids_to_tokens(written.eos_token_id) == ["<|endoftext|>", "<|im_end|>"]
    assert written.temperature == 0.6 and "`<|im_end|>`" in (tmp_path / "README.md").read_text()


def test_a_merged_model_that_was_trained_plainly_loses_its_template(tmp_path):
    folder = shutil.copytree(tiny_chat_model(), tmp_path / "merged")
    encoder = Encoder(load_tokenizer(str(folder), None), True, TODAY)
    assert completed(folder, encoder, {}, merged=True).eos_token_id == [encoder.tokenizer.eos_token_id]


def test_the_head_is_adapted_for_a_new_end_token_unless_something_has_decided():
    encoder = Encoder(load_tokenizer(str(tiny_chat_model()), None), False, TODAY)
    encoder.encode(example_of(ROW))

    def head(known, record=None, **settings):
        return with_head_if_needed(Recipe(**settings), encoder, known, record or Record()).train_head

    assert head({0}) and not head({0, 2}) and not head(set())
    assert not any(head({0}, **each) for each in ({"train_head": False}, {"targets": ["q_proj"]}, {"init": "peft:/a"}))
    assert not head({0}, Record(adapter="begun")) and head({2}, Record(adapter="begun", settings={"train_head": True}))


def test_without_generation_settings_the_configs_tokens_count(tmp_path):
    (tmp_path / "config.json").write_text('{"eos_token_id": null, "text_config": {"eos_token_id": [4, 5]}}')
    assert load_generation(str(tmp_path), None) == {"eos_token_id": [4, 5]}
    assert load_generation(str(tmp_path / "the servers"), None) == {}


def test_the_curve_follows_the_loss():
    rows = [line.partition("|") for line in curve({step: 120 - step for step in range(1, 121)}).splitlines()[:8]]
    assert (rows[0][0].strip(), rows[-1][0].strip()) == ("118.5000", "0.5000")
    assert [at for _, _, row in rows for at, mark in enumerate(row) if mark == "*"] == list(range(60))
    assert curve({1: 2.0}) == "" and curve({1: 2.0, 2: 2.0}).count("*") == 2
