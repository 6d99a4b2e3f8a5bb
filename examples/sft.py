"""Supervised fine-tuning on GSM8K, with LoRA and PiSSA as two tenants of one pool.

    python -m examples.sft examples/init/qwen3-0.6b.toml --output out/sft
    python -m examples.sft examples/init/qwen3-30b-a3b.toml --output out/sft --device-gib 21

It needs a running `pissa serve` and PISSA_API_KEY. Tested on shrunken random models, never on the real Qwen weights.
"""

import json
import random
from typing import Any

from transformers import AutoTokenizer

from examples.side_by_side import argument_parser, count, prompt_tokens, read_config, read_problems, two_tenants
from pissa_serve.clients import Adapter, Client, Datum


def batch_of(tokenizer: Any, problems: list[dict[str, str]]) -> list[Datum]:
    """Losses are sums, so these weights make the batch's loss the mean over its answers' tokens."""
    prompts = [prompt_tokens(tokenizer, problem["question"]) for problem in problems]
    answers = [[*tokenizer.encode(p["answer"], add_special_tokens=False), tokenizer.eos_token_id] for p in problems]
    weight = 1 / sum(map(len, answers))
    return [
        Datum(
            tokens=prompt + answer[:-1],
            targets=prompt[1:] + answer,
            weights=[0] * (len(prompt) - 1) + [weight] * len(answer),
        )
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def train_step(tenants: dict[str, Adapter], batch: list[Datum], rates: dict[str, float]) -> dict[str, float]:
    """All requests are sent before any is awaited, so that the tenants can share passes over the base."""
    settings = {"grad_clip_norm": 1.0, "strict": True, "return_logprobs": False}
    steps = {
        name: adapter.train_step(batch, learning_rate=rates[name], **settings) for name, adapter in tenants.items()
    }
    return {name: future.result().loss for name, future in steps.items()}


def evaluate(tenants: dict[str, Adapter], batch: list[Datum]) -> dict[str, float]:
    passes = {name: adapter.forward(batch, return_logprobs=False) for name, adapter in tenants.items()}
    return {name: future.result().loss for name, future in passes.items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, lora_rate=2e-4, pissa_rate=4e-5)
    parser.add_argument("--steps", type=count, default=200)
    parser.add_argument("--batch-size", type=count, default=32)
    parser.add_argument("--held-out", type=count, default=200, help="test problems, scored every 20 steps")
    options = parser.parse_args(arguments)
    config, peaks = read_config(options), {"lora": options.lora_rate, "pissa": options.pissa_rate}
    tokenizer = AutoTokenizer.from_pretrained(config["model"], revision=config.get("revision"), trust_remote_code=False)
    problems, draw = read_problems(options.data, "train"), random.Random(0)
    if options.batch_size > len(problems):
        parser.error(f"--batch-size is above the {len(problems)} training problems")
    held_out = batch_of(tokenizer, read_problems(options.data, "test")[: options.held_out])

    with Client() as client, two_tenants(client, config, options) as tenants:
        print(json.dumps({"step": 0, "held_out": evaluate(tenants, held_out)}), flush=True)
        for step in range(1, options.steps + 1):
            batch = batch_of(tokenizer, draw.sample(problems, options.batch_size))
            rates = {name: peak * (1 - (step - 1) / options.steps) for name, peak in peaks.items()}
            report = {"step": step, "loss": train_step(tenants, batch, rates)}
            if step % 20 == 0 or step == options.steps:
                report["held_out"] = evaluate(tenants, held_out)
            print(json.dumps(report), flush=True)
        for name, adapter in tenants.items():
            adapter.export(options.output / name)


if __name__ == "__main__":
    main()
