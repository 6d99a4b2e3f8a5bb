"""`pissa train` against real servers, with PEFT and torch's AdamW for the oracle."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from typer.testing import CliRunner

from pissa_serve.clients import Adapter, Client, PissaError
from pissa_serve.clients.cli import build_app
from pissa_serve.service.commands.train.run_folder import RunFolder, claim_folder
from pissa_serve.service.commands.train.settings import Recipe
from tests.pissa_server import Command
from tests.ray_cluster import eventually
from tests.tiny_models import tiny_chat_model

PAIRS = [(f"Say {number} twice.", f"{number}, {number}" + "!" * number) for number in range(10)]
FIXTURES = Path(__file__).parent / "fixtures"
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


def logged(folder, column):
    with (folder / "loss.csv").open() as file:
        return {row["step"]: float(row[column]) for row in csv.DictReader(file) if row[column]}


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
    result = train(*files, *shape, *steps, "--save-every", 1, "--save-limit", 2, "--json", **tenant)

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
        assert logged(tmp_path / "out", "loss")[str(step)] == pytest.approx(loss.item(), abs=1e-3)
        assert logged(tmp_path / "out", "learning_rate")[str(step)] == rate
    assert json.loads(result.stdout)["evaluations"] == pytest.approx({n: expected[n] for n in "034"}, abs=1e-3)
    exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_chat_model()), tmp_path / "out")
    assert answer_loss(exported, unseen).item() == pytest.approx(expected["4"], abs=1e-3)
    assert Client(tenant["server"].url, tenant["key"]).list_adapters() == []
    assert logged(tmp_path / "out", "held_out_loss") == pytest.approx({n: expected[n] for n in "034"}, abs=1e-3)
    assert "loss at steps 1 to 4" in result.stderr
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-3", "checkpoint-4"]
    earlier = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/checkpoint-3")
    assert answer_loss(earlier, unseen).item() == pytest.approx(expected["3"], abs=1e-3)


def test_preferences_train_as_dpo_does_and_a_kept_adapter_starts_another_run(tmp_path, tenant):
    rows = [(question, answer, "No.") for question, answer in PAIRS[:3]]
    with (data := tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Prompt", "Chosen", "Rejected"), *rows])
    files = ("chat", data, "--eval-data", data, "--beta", 0.5, "--json")
    command = (*files, "-r", 4, "--targets", "q_proj", "--epochs", 3, "--lr", 0.01, "--schedule", "constant")
    record = json.loads(train(*command, "-o", tmp_path / "out", "--keep", **tenant).stdout)

    def margins(model):
        """A byte is a token, and one more ends the answer."""
        sums = [[-answer_loss(model, [(q, a)]) * (len(a) + 1) for a in sides] for q, *sides in rows]
        return torch.stack([chosen - rejected for chosen, rejected in sums])

    reference = margins(base := AutoModelForCausalLM.from_pretrained(tiny_chat_model())).detach()
    oracle = get_peft_model(base, LoraConfig(r=4, lora_alpha=4, target_modules=["q_proj"], init_lora_weights="pissa"))
    optimizer, expected = torch.optim.AdamW(oracle.parameters(), 0.01, betas=(0.9, 0.95), weight_decay=0), []
    for _ in range(4):
        (loss := -torch.nn.functional.logsigmoid(0.5 * (margins(oracle) - reference)).mean()).backward()
        torch.nn.utils.clip_grad_norm_(oracle.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    assert list(record["evaluations"].values()) == pytest.approx(expected, abs=1e-3) and expected[3] < expected[0] - 0.1
    assert list(logged(tmp_path / "out", "loss").values()) == pytest.approx(expected[:3], abs=1e-3)

    train(*command, "-o", tmp_path / "out", **tenant)
    kept = Client(tenant["server"].url, tenant["key"]).adapter(record["adapter"])
    assert [step.loss for step in kept.history()] == pytest.approx(expected[:3], abs=1e-3)
    further = json.loads(train(*files, "--init", kept.save().result().id, "-o", tmp_path / "next", **tenant).stdout)
    assert further["evaluations"].keys() == {"0", "1"}
    assert further["evaluations"]["0"] == pytest.approx(expected[3], abs=1e-3)


def test_an_init_job_starts_a_run_as_the_pools_own_decomposition_does(tmp_path, data, server):
    job = server.admin.submit_init(tiny_chat_model(), rank=4, ranks=1, verify=False)
    job.wait(120)
    command, admin = ("chat", data, "--epochs", 3, "--lr", 0.01), {"server": server, "key": server.key}
    train(*command, "--init", job.id, "-o", tmp_path / "job", **admin)
    train(*command, "--init", "pissa", "--rank", 4, "-o", tmp_path / "pool", **admin)
    losses = logged(tmp_path / "job", "loss")
    assert losses == pytest.approx(logged(tmp_path / "pool", "loss"), abs=1e-3) and losses["3"] < losses["1"] - 0.1


def test_a_merged_model_and_its_adapter_stop_where_the_template_ends_a_turn(tmp_path, tenant):
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat_model())
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<|endoftext|>{% endfor %}"
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    assert GenerationConfig.from_pretrained(tiny_chat_model()).eos_token_id not in (0, [0])
    files = ("chat", write_pairs(tmp_path / "data.jsonl", [("Turin?", "Po")]), "--tokenizer", tmp_path / "tokenizer")
    command = (*files, "-o", tmp_path / "out", "--init", "orthonormal", "--epochs", 12, "--lr", 0.02)
    assert "the output head is adapted too" in train(*command, "--merged", **tenant).stderr

    adapted = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/adapter")
    adapted.generation_config = GenerationConfig.from_pretrained(tmp_path / "out/adapter")
    for name, model in (("out", AutoModelForCausalLM.from_pretrained(tmp_path / "out")), ("out/adapter", adapted)):
        own = AutoTokenizer.from_pretrained(tmp_path / name)
        prompt = own.apply_chat_template([{"role": "user", "content": "Turin?"}], return_tensors="pt")
        assert own.decode(model.generate(**prompt, max_new_tokens=9)[0]) == "Turin?<|endoftext|>Po<|endoftext|>"
    with pytest.raises(PissaError, match="as a merged model"):
        train(*command, **tenant)
    with pytest.raises(PissaError, match="ended without --keep"):
        train(*command, "--merged", "--keep", **tenant)


def test_a_run_that_the_first_release_began_goes_on(tmp_path, tenant):
    """The fixture's model and adapter are replaced by this server's. Its settings and digests are the release's."""
    client, folder = Client(tenant["server"].url, tenant["key"]), shutil.copytree(FIXTURES / "v1", tmp_path / "out")
    record = json.loads((folder / "training.json").read_text())
    record["settings"]["model"] = next(pool.settings.model for pool in client.list_pools() if pool.name == "chat")
    (folder / "training.json").write_text(json.dumps(record))
    adapter = client.create_adapter("chat", rank=4, name=RunFolder(folder).adapter_name)
    adapter.train_step([{"tokens": [1], "targets": [2]}], learning_rate=1e-4).result()
    (folder / "training.json").write_text(json.dumps(record | {"adapter": adapter.id}))
    settings = ("-r", 4, "--init", "lora", "--batch-size", 2)
    assert (
        "Resuming after step 1 of 2"
        in train("chat", FIXTURES / "chats.jsonl", "-o", folder, *settings, **tenant).stderr
    )
    assert (folder / WEIGHTS).exists() and logged(folder, "loss").keys() == {"1", "2"}


def test_records_of_every_version_open(tmp_path):
    begun, ended = (RunFolder(FIXTURES / version).record for version in ("v1", "v2"))
    assert (begun.export, begun.kept, begun.finished) == (None, False, False)
    assert (ended.export, ended.kept, ended.finished) == ("merged", False, True)
    stored = json.loads((FIXTURES / "v1/training.json").read_text())
    (tmp_path / "training.json").write_text(json.dumps(stored | {"finished": True}))
    assert RunFolder(tmp_path).record.export == "peft"
    (tmp_path / "training.json").write_text(json.dumps(stored | {"version": 3}))
    with pytest.raises(PissaError, match="newer release"):
        RunFolder(tmp_path)


def test_a_dry_run_shows_what_is_trained_and_writes_nothing(tmp_path):
    rows = [{"prompt": "[b]\x1b?", "answer": "é", "id": 1}] * 4 + [{"text": "été"}, {"text": "no", "weight": 0}]
    (data := tmp_path / "data.json").write_text(json.dumps(rows))
    command = (tiny_chat_model(), data, "--dry-run", "--batch-size", 2)
    shown = train(*command, "-o", tmp_path / "out").stdout
    assert shown.count("<|im_start|>user\n[b]\\x1b?<|im_end|>\n<|im_start|>assistant\n⟦é<|im_end|>⟧") == 3
    assert "--- row 5 (line 1)\n⟦été<|im_end|>⟧" in shown and not (tmp_path / "out").exists()
    counts = json.loads(train(*command, "--json").stdout)
    assert (counts["examples"], counts["trained_tokens"], counts["steps"], counts["unread"]) == (5, 17, 3, ["id"])
    assert counts["left_out"] == {"its weight says not to train it": 1}


def test_a_start_has_one_spelling(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("Tuned/adapter_config.json", "saved/checkpoint.json"):
        Path(name).parent.mkdir()
        Path(name).touch()
    starts = {
        "Tuned/": {"peft": str(tmp_path / "Tuned")},
        "peft:Tuned": {"peft": str(tmp_path / "Tuned")},
        "saved": {"checkpoint": str(tmp_path / "saved")},
        "checkpoint:s3://Bucket/a": {"checkpoint": "s3://Bucket/a"},
        "job-0123456789abcdef": {"job": "job-0123456789abcdef"},
    }
    for typed, origin in starts.items():
        assert Recipe(init=typed).adapter_settings == origin | {"optimizer": False}


def interrupt_at(monkeypatch, method, call):
    """Ctrl-C comes just before that call of an adapter's method."""
    original, calls = getattr(Adapter, method), []

    def interrupted(self, *arguments, **options):
        calls.append(None)
        if len(calls) == call:
            raise KeyboardInterrupt
        return original.__get__(self, Adapter)(*arguments, **options)

    monkeypatch.setattr(Adapter, method, interrupted)


def stop_between_batch_and_step(adapter, data, loss, **_):
    """As release 0.1.0 could, which sent the two apart."""
    adapter.forward_backward(data, loss)
    raise KeyboardInterrupt


def stop_and_cancel(adapter, data, loss, train_step=Adapter.train_step, **settings):
    train_step.__get__(adapter, Adapter)(data, loss, **settings).cancel()
    raise KeyboardInterrupt


def test_a_run_stopped_at_any_call_ends_with_the_same_weights(tmp_path, data, tenant, monkeypatch):
    command = ("chat", data, *SETTINGS, "--init", "lora", "--save-every", 3, "--json", "-o")
    whole = train(*command, tmp_path / "whole", **tenant)
    stops = [
        lambda patch: interrupt_at(patch, "forward", 1),  # before the id is noted
        lambda patch: patch.setattr(Adapter, "train_step", stop_between_batch_and_step),
        lambda patch: interrupt_at(patch, "forward", 2),  # before an evaluation
        lambda patch: patch.setattr(Adapter, "train_step", stop_and_cancel),
        lambda patch: interrupt_at(patch, "export", 1),  # before a checkpoint
        lambda patch: interrupt_at(patch, "export", 2),
    ]
    for stop in stops:
        with monkeypatch.context() as patch:
            stop(patch)
            assert "The same command continues" in train(*command, tmp_path / "parts", **tenant).stderr
    write_pairs(data, PAIRS, ending="\r\n\r\n")
    parts = train(*command, tmp_path / "parts", **tenant)
    assert "Resuming after step 4 of 4" in parts.stderr
    for name in (WEIGHTS, f"checkpoint-3/{WEIGHTS}"):
        assert (tmp_path / "parts" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()
    assert logged(tmp_path / "parts", "loss") == pytest.approx(logged(tmp_path / "whole", "loss"), abs=1e-4)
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
        (("--answer-column", "reply"), "line 1: the row has no 'reply'"),
        (("--keep",), "--keep needs --server"),
        (("--save-limit", 2), "needs --save-every"),
        (("--beta", 0.2), "--beta is for preference pairs"),
        (("--init", "loftq"), "'loftq' is not lora, pissa, orthonormal"),
        (("--init", "peft:/models/a", "--rank", 16), "--rank is decided by the weights"),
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
