"""`examples/fsdp.py` on two ranks, against transformers, PEFT and AdamW in one process."""

import contextlib
import io
import shutil
import sys

import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from examples import fsdp
from tests.actors.pissa.jobs import init, tensors_in
from tests.ranks import run_ranks
from tests.tiny_models import tiny_model

LEARNING_RATE = 1e-3


def run_example(*arguments):
    sys.argv = ["fsdp.py", *map(str, arguments)]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        fsdp.main()
    return [float(line.split()[-1]) for line in printed.getvalue().splitlines()]


def mean_loss(model, rows):
    """Text by text, so that no padding is involved."""
    logits = torch.cat([model(input_ids=torch.tensor([ids[:-1]])).logits[0] for ids in rows])
    return torch.nn.functional.cross_entropy(logits.float(), torch.tensor([i for ids in rows for i in ids[1:]]))


def in_one_process(artifact, rows, steps):
    residual = AutoModelForCausalLM.from_pretrained(artifact / "residual")
    model = PeftModel.from_pretrained(residual, artifact / "adapter", is_trainable=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0)
    losses = []
    for _ in range(steps):
        (loss := mean_loss(model, rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses, mean_loss(model, rows).item()


@pytest.mark.parametrize(
    ("family", "dtype", "tolerance"),
    [("llama", "float32", 1e-5), ("qwen3_moe", "float32", 1e-5), ("llama", "bfloat16", 2**-7)],
)
def test_two_ranks_train_as_one_process_does(tmp_path, family, dtype, tolerance):
    source = shutil.copytree(tiny_model(family, dtype), tmp_path / "source")
    letters = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))
    PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="\x02").save_pretrained(source)
    rows = AutoTokenizer.from_pretrained(source)(fsdp.TEXTS).input_ids
    artifact, saved = tmp_path / "artifact", tmp_path / "trained"
    init(source, artifact, verify=False)

    losses, _ = run_ranks(2, run_example, artifact, "--steps", 2, "--learning-rate", LEARNING_RATE, "--save", saved)

    expected, trained = in_one_process(artifact, rows, 2)
    assert losses == pytest.approx(expected, abs=tolerance)
    original = mean_loss(AutoModelForCausalLM.from_pretrained(source), rows).item()
    assert losses[0] == pytest.approx(original, abs=tolerance)
    assert losses[1] < losses[0] - 4 * tolerance
    reloaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(artifact / "residual"), saved)
    assert mean_loss(reloaded, rows).item() == pytest.approx(trained, abs=tolerance)
    assert {tensor.dtype for tensor in tensors_in(saved).values()} == {torch.float32}
