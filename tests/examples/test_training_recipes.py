"""`examples/sft.py` and `examples/grpo.py`, unchanged, on shrunken random models of the recipes' families."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import grpo, sft
from pissa_serve.clients import Client, Datum
from pissa_serve.clients.errors import ArtifactError
from pissa_serve.clients.schemas.layout import Layout
from tests.pissa_server import pissa
from tests.tiny_models import tiny_chat_model

CONFIGS = Path(__file__).parents[2] / "examples/init"
WIDE_ENOUGH = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
SEVENS = tuple(f"{letter}7{other}" for letter in "abcdefghijklmnop" for other in "abcdefgh")
"""A third of the vocabulary, so that a random model is often right."""
PROBLEMS = [{"question": f"{n} + {7 - n}?", "answer": f"It is {n} + {7 - n}.\n#### 7"} for n in range(8)]


@pytest.fixture
def run(server, tmp_path, monkeypatch, capsys):
    """Runs a recipe, and gives its job's id and its reports."""
    monkeypatch.setenv("PISSA_SERVER", server.url)
    monkeypatch.setenv("PISSA_API_KEY", server.key)
    for split, problems in (("train", PROBLEMS[:6]), ("test", PROBLEMS[6:])):
        (tmp_path / f"{split}.jsonl").write_text("".join(json.dumps(problem) + "\n" for problem in problems))

    def run(recipe, config, model, *arguments):
        places = ("--model", model, "--data", tmp_path, "--output", tmp_path / recipe.__name__)
        recipe.main(list(map(str, (CONFIGS / config, *places, "--steps", 2, *arguments))))
        first, *reports = capsys.readouterr().out.splitlines()
        return first.split()[-1], list(map(json.loads, reports))

    return run


def load(model, adapter=None):
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return PeftModel.from_pretrained(base, adapter) if adapter else base


def answer_logprobs(model, prompt, answer):
    logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
    return logits.log_softmax(-1)[range(len(answer)), answer]


@torch.no_grad()
def held_out_loss(folder, adapter=None):
    model, encode, scores = load(folder, adapter), AutoTokenizer.from_pretrained(folder).encode, []
    for problem in PROBLEMS[6:]:
        prompt = encode(f"<|im_start|>user\n{problem['question']}<|im_end|>\n<|im_start|>assistant\n")
        scores.append(answer_logprobs(model, prompt, encode(f"{problem['answer']}<|im_end|>")))
    return -torch.cat(scores).mean().item()


def check_both_recipes(run, tmp_path, config, model, rank, tolerance, *arguments):
    job, reports = run(sft, config, model, "--batch-size", 2, *arguments)
    original = held_out_loss(model)
    for name, exported_rank in (("lora", rank), ("pissa", 2 * rank)):
        folder = tmp_path / "examples.sft" / name
        assert json.loads((folder / "adapter_config.json").read_text())["r"] == exported_rank
        assert reports[0]["held_out"][name] == pytest.approx(original, abs=tolerance)
        assert reports[-1]["held_out"][name] == pytest.approx(held_out_loss(model, folder), abs=tolerance)
        assert reports[-1]["held_out"][name] < original - 3 * tolerance

    sizes = ("--batch-size", 2, "--group-size", 8, "--max-tokens", 2, "--lora-rate", 1e-3, "--pissa-rate", 1e-3)
    _, (first, second) = run(grpo, config, model, *sizes, "--job", job, *arguments)
    for name in ("lora", "pissa"):
        assert 0 < first[name]["reward"] < 1
        assert first[name]["kl"] < tolerance / 10 < second[name]["kl"]
        networks = load(model), load(model, tmp_path / "examples.grpo" / name)
        before, after = (answer_logprobs(network, [1], list(range(2, 40))) for network in networks)
        assert (after - before).abs().mean() > 1e-3
    return job


def test_the_dense_recipes_start_and_stop_their_own_pool(server, run, tmp_path):
    model = tiny_chat_model("qwen3", SEVENS, tie_word_embeddings=True, **WIDE_ENOUGH)
    check_both_recipes(run, tmp_path, "qwen3-0.6b.toml", model, 32, 1e-4, "--dtype", "float32")
    assert [pool.status for pool in server.admin.list_pools() if pool.name == str(model)] == ["stopped"]


def check_shared_experts(server, model):
    """Made by the command, and then through its record and a checkpoint."""
    arguments = "adapters", "create", model, "--rank", 2, "--init", "pissa", "--expert-sharing", "Outer"
    made = pissa(*arguments, PISSA_SERVER=server.url, PISSA_API_KEY=server.key)
    adapter, data = server.admin.adapter(made.stdout.strip()), [Datum(tokens=[5, 9, 7], targets=[9, 7, 4])]
    start = adapter.train_step(data, learning_rate=1e-2).result().loss
    saved = adapter.save().result()
    again = server.admin.create_adapter(model, checkpoint=saved)
    assert again.info().settings.expert_sharing == saved.settings.expert_sharing == "outer"
    assert again.forward(data).result().loss == adapter.forward(data).result().loss < start
    with pytest.raises(ArtifactError, match="sharing"):
        server.admin.create_adapter(model, rank=2, init="pissa").load(checkpoint=saved).result()


def test_the_moe_recipes_share_a_pool_of_eight_ranks(server, run, tmp_path):
    model = tiny_chat_model("qwen3_moe", SEVENS, dtype="bfloat16", moe_intermediate_size=80, **WIDE_ENOUGH)
    pool = server.admin.start_pool(model, tp=4, ep=8, etp=1, wait=False)
    try:
        # The pool computes in bfloat16, whose logits near 4 are 2**-6 apart, and the oracle in float32.
        job = check_both_recipes(run, tmp_path, "qwen3-30b-a3b.toml", model, 64, 2**-6)
        check_shared_experts(server, model)
    finally:
        server.admin.stop_pool(pool.id)
    assert server.admin.init_job(job).manifest().layout == pool.layout == Layout(tp=4, ep=8, etp=1, ranks=8)


def test_grpo_steps_follow_the_papers_loss_in_peft(server, tmp_path):
    folder, rate, kl_weight = tiny_chat_model(), 3e-3, 0.5
    tokenizer, original = AutoTokenizer.from_pretrained(folder), load(folder).requires_grad_(False)
    policy = get_peft_model(
        load(folder), LoraConfig(r=4, lora_alpha=4, target_modules="all-linear", init_lora_weights="pissa")
    )
    optimizer = torch.optim.AdamW(policy.parameters(), rate, (0.9, 0.95), weight_decay=0)
    adapter = Client(server.url, server.new_key().key).create_adapter("chat", rank=4, init="pissa")
    tasks = [(tokenizer.encode("3 + 4?"), "#### 7")]
    for step in range(3):
        rollouts = grpo.roll_out(adapter, tokenizer, tasks, step, num_samples=48, max_tokens=12)
        report = grpo.learn(adapter, rollouts, rate, kl_weight)

        rewards = torch.tensor([rollout.reward for rollout in rollouts])
        gains = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-12)
        own, theirs = (
            torch.cat([answer_logprobs(m, r.prompt, r.tokens) for r in rollouts]) for m in (policy, original)
        )
        gains = gains.repeat_interleave(torch.tensor([len(rollout.tokens) for rollout in rollouts]))
        kl = (theirs - own).exp() - (theirs - own) - 1
        (kl_weight * kl - (own - own.detach()).exp() * gains).mean().backward()
        torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert report == pytest.approx({"reward": rewards.mean().item(), "kl": kl.mean().item()}, abs=1e-3)
    assert report["kl"] > 0.01
    exported, probe = load(folder, adapter.export(tmp_path)), (rollouts[0].prompt, rollouts[0].tokens)
    torch.testing.assert_close(answer_logprobs(exported, *probe), answer_logprobs(policy, *probe), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("text", "number"),
    [("2 + 2\n#### 1,250", 1250), ("is $18.00.", 18), ("\\boxed{-3}", -3), ("10-4", 4), ("1, 2", 2), ("none", None)],
)
def test_the_reward_reads_the_last_number(text, number):
    assert grpo.last_number(text) == number
