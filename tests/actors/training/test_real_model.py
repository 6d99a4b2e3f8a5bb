"""SmolLM2-135M beside PEFT's own PiSSA."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from pissa_serve.clients.schemas.training import AdamSettings, Datum
from tests.actors.sampling.test_sampling import sample
from tests.actors.training.pool import run_pool, spec

MODEL = "HuggingFaceTB/SmolLM2-135M"
ADAM = AdamSettings(learning_rate=1e-4)
TEXTS = [
    "A baker makes 48 rolls and sells them in bags of 6. How many bags does she fill? She fills 48 / 6 = 8 bags.",
    "The train leaves at nine and arrives at noon, so the journey takes three hours in all.",
    "Singular values tell how far a matrix stretches each of its principal directions.",
]


def ten_steps(pool, batches, prompt):
    pool.create("a", spec("pissa", rank=16))
    assert pool.forward("a", batches[0]) == pool.forward(None, batches[0])
    losses = [pool.train("a", data, ADAM).loss / len(data[0].tokens) for data in batches]
    return losses, sample(pool, (None, {"prompt": prompt, "temperature": 0, "max_tokens": 20, "stop": ("x, se",)}))


def test_ten_pissa_steps_follow_peft_and_a_stop_string_ends_a_sample(tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = [tokenizer(TEXTS[step % len(TEXTS)]).input_ids for step in range(10)]
    batches = [[Datum(tokens=ids[:-1], targets=ids[1:])] for ids in rows]
    losses, [counted] = run_pool(MODEL, tmp_path, ten_steps, batches, tokenizer("one, two, three, four,").input_ids)
    assert tokenizer.decode(counted.samples[0].tokens) == " five, six, seven"

    config = LoraConfig(r=16, lora_alpha=16, target_modules="all-linear", init_lora_weights="pissa")
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), config)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trainable, ADAM.learning_rate, (ADAM.beta1, ADAM.beta2), ADAM.eps, weight_decay=0)
    expected = []
    for ids in map(torch.tensor, rows):
        loss = model(input_ids=ids[None], labels=ids[None]).loss
        (loss * (len(ids) - 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert expected[9] < expected[0] - 0.3
    assert losses == pytest.approx(expected, abs=1e-3)
