"""`pissa train` against real servers, with PEFT and torch's AdamW for the oracle."""

import json
import sys

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from pissa_serve.clients import Adapter, Client, PissaError
from pissa_serve.clients.cli import build_app
from pissa_serve.service.commands.train.run_folder import claim_folder
from tests.pissa_server import Command
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_chat_model

PAIRS = [(f"Say {number} twice.", f"{number}, {number}" + "!" * number) for number in range(10)]
WEIGHTS = "adapter_model.safetensors"
SETTINGS = ("--rank", 4, "--batch-size", 4, "--epochs", 2, "--lr", 3e-3, "--warmup-steps", 1, "--eval-share", 0.2)


def write_pairs(path, pairs, ending="\n"):
    path.write_bytes("".join(json.dumps({"prompt": q, "answer": a}) + ending for q, a in pairs).encode())
    return path


def train(*arguments, server=None, key=None):
    """In this process, which has transformers loaded already."""
    variables = {"PISSA_SERVER": server and server.url, "PISSA_API_KEY": key}
    return CliRunner().invoke(build_app(), ["train", *map(str, arguments)], env=variables, catch_exceptions=False)


def answer_loss(model, pairs):
    tokenizer, total, count = AutoTokenizer.from_pretrained(tiny_chat_model()), 0, 0
    for question, answer in pairs:
        prompt = tokenizer.encode(f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n")
        reply = tokenizer.encode(f"{answer}<|im_end|>")
        loss = model(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        total, count = total + loss * len(reply), count + len(reply)
    return total / count


@pytest.fixture
def data(tmp_path):
    return write_pairs(tmp_path / "data.jsonl", PAIRS)


@pytest.fixture
def tenant(server):
    return {"server": server, "key": server.new_key().key}


def test_it_trains_as_peft_does(tmp_path, data, tenant):
    unseen = [("Say 12 twice.", "12, 12"), ("And 3?", "3, 3!!!")]
    files = ("chat", data, "-o", tmp_path / "out", "--eval-data", write_pairs(tmp_path / "eval.jsonl", unseen))
    shape = ("-r", 4, "--alpha", 8, "--targets", "q_proj,down_proj", "--init", "PiSSA")
    steps = ("--batch-size", 10, "--epochs", 4, "--lr", 0.01, "--weight-decay", 0.1, "--eval-every", 3)
    result = train(*files, *shape, *steps, "--json", **tenant)

    config = LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj", "down_proj"], init_lora_weights="pissa")
    oracle = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_chat_model()), config)
    optimizer = torch.optim.AdamW(oracle.parameters(), betas=(0.9, 0.95), weight_decay=0.1)
    expected = {"0": answer_loss(oracle, unseen).item()}
    for step, rate in enumerate((0.01, 0.0075, 0.005, 0.0025), 1):
        (loss := answer_loss(oracle, PAIRS)).backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        expected[str(step)] = answer_loss(oracle, unseen).item()
        assert float(result.stderr.split(f"Step {step}/4  loss ")[1].split()[0]) == pytest.approx(loss.item(), abs=1e-3)
    assert json.loads(result.stdout)["evaluations"] == pytest.approx({n: expected[n] for n in "034"}, abs=1e-3)
    exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_chat_model()), tmp_path / "out")
    assert answer_loss(exported, unseen).item() == pytest.approx(expected["4"], abs=1e-3)
    assert Client(tenant["server"].url, tenant["key"]).list_adapters() == []


def interrupt_at(monkeypatch, method, call):
    """Ctrl-C comes just before that call of an adapter's method."""
    original, calls = getattr(Adapter, method), []

    def interrupted(self, *arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original.__get__(self, Adapter)(*arguments, **options)

    monkeypatch.setattr(Adapter, method, interrupted)


def stop_between_batch_and_step(adapter, data, **_):
    """As release 0.1.0 could, which sent the two apart."""
    adapter.forward_backward(data)
    raise KeyboardInterrupt


def stop_and_cancel(adapter, data, train_step=Adapter.train_step, **settings):
    train_step.__get__(adapter, Adapter)(data, **settings).cancel()
    raise KeyboardInterrupt


def test_a_run_stopped_at_any_call_ends_with_the_same_weights(tmp_path, data, tenant, monkeypatch):
    command = ("chat", data, *SETTINGS, "--init", "lora", "--json", "-o")
    whole = train(*command, tmp_path / "whole", **tenant)
    stops = [
        lambda patch: interrupt_at(patch, "forward", 1),  # before the id is noted
        lambda patch: patch.setattr(Adapter, "train_step", stop_between_batch_and_step),
        lambda patch: interrupt_at(patch, "forward", 2),  # before an evaluation
        lambda patch: patch.setattr(Adapter, "train_step", stop_and_cancel),
        lambda patch: interrupt_at(patch, "export", 1),
    ]
    for stop in stops:
        with monkeypatch.context() as patch:
            stop(patch)
            assert "The same command continues" in train(*command, tmp_path / "parts", **tenant).stderr
    write_pairs(data, PAIRS, ending="\r\n\r\n")
    parts = train(*command, tmp_path / "parts", **tenant)
    assert "Resuming after step 4 of 4" in parts.stderr
    assert (tmp_path / "parts" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()
    assert json.loads(parts.stdout)["evaluations"] == json.loads(whole.stdout)["evaluations"]
    assert Client(tenant["server"].url, tenant["key"]).list_adapters() == []


def test_a_run_refuses_changes_once_it_has_begun(tmp_path, data, tenant, monkeypatch):
    command = ("chat", data, *SETTINGS, "-o", tmp_path / "out")
    with pytest.raises(PissaError, match="Rank 500"):
        train(*command, "--rank", 500, **tenant)
    with monkeypatch.context() as patch:
        interrupt_at(patch, "train_step", 2)
        train(*command, **tenant)
    with pytest.raises(PissaError, match=r"another run: learning_rate was 0.003, not 0.001"):
        train(*command, "--lr", 1e-3, **tenant)
    with pytest.raises(PissaError, match="training data has other tokens"):
        train(*command, "--plain", **tenant)
    with pytest.raises(PissaError, match="this server does not have for this key"):
        train(*command, **tenant | {"key": tenant["server"].new_key().key})
    write_pairs(data, [*PAIRS[:-1], ("Say 9 twice.", "9")])
    with pytest.raises(PissaError, match="data has other tokens"):
        train(*command, **tenant)
    write_pairs(data, PAIRS)
    assert "Resuming after step 1 of 4" in train(*command, **tenant).stderr
    assert "already holds" in train(*command, **tenant).stdout


def test_without_a_server_it_outlives_a_kill_and_leaves_no_process(tmp_path, data, tenant):
    settings = (data, *SETTINGS, "--epochs", 15, "-o")
    command = ("train", tiny_chat_model(), *settings, tmp_path / "private")
    with Command(tmp_path / "killed.log", *command) as run:
        eventually(lambda: run.process.poll() is not None or "Step 3/30" in run.log.read_text(), 240)
        assert run.processes("raylet"), run.log.read_text()
        run.process.kill()
        eventually(lambda: not run.processes())
    with Command(tmp_path / "resumed.log", *command) as run:
        assert run.process.wait(240) == 0, run.log.read_text()
        assert not run.processes()
    assert 3 <= int(run.log.read_text().split("Resuming after step ")[1].split()[0]) < 30
    assert not (tmp_path / "private/.server").exists()

    train("chat", *settings, tmp_path / "whole", **tenant)
    assert (tmp_path / "private" / WEIGHTS).read_bytes() == (tmp_path / "whole" / WEIGHTS).read_bytes()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--schedule", "sine"), "schedule"),
        (("--eval-share", 0.1, "--eval-data", "x"), "not both"),
        (("--eval-every", 5), "needs --eval-data"),
        (("--messages-column", "m", "--answer-column", "a"), "not both"),
        (("--answer-column", "reply"), "line 1: it has no 'reply'"),
        (("--warmup-steps", 2), "below the run's 2 steps"),
        (("--max-tokens", 43), r"over 43 tokens in 2 of 10 examples: line 9 \(44\)"),
        (("--tp", 3), "(?i)tp"),
        (("--tokenizer", "HuggingFaceTB/SmolLM2-135M"), "the model's end at 258"),
        (("--output", "s3://bucket/x"), "folder on this machine"),
        (("--server", "http://127.0.0.1:1", "--tp", 2), "--tp is decided by the pool"),
    ],
)
def test_refusals_come_before_a_server_starts(tmp_path, data, arguments, cause):
    with pytest.raises(PissaError, match=cause):
        train(tiny_chat_model(), data, "-o", tmp_path / "out", *arguments)
    assert not (tmp_path / "out/.server").exists()


def test_a_server_refuses_what_its_pools_lack(tmp_path, data, tenant):
    with pytest.raises(PissaError, match=r"serves 'other'. Pools run for: .*chat"):
        train("other", data, "-o", tmp_path / "out", **tenant)
    with pytest.raises(PissaError, match="above the 4,096"):
        train("chat", data, "-o", tmp_path / "out", "--max-tokens", 5000, **tenant)


def test_a_folder_in_use_is_left_alone(tmp_path, data):
    with pytest.raises(PissaError, match="holds other files"):
        train(tiny_chat_model(), data, "-o", tmp_path)
    with claim_folder(tmp_path / "out"), pytest.raises(PissaError, match="Another pissa train"):
        train(tiny_chat_model(), data, "-o", tmp_path / "out")


def test_a_light_install_is_told_what_it_lacks(tmp_path, data, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(PissaError, match="pip install transformers jinja2"):
        train("chat", data, "-o", tmp_path / "out")
