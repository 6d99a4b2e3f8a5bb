"""GRPO on GSM8K with a KL term against the original model, with LoRA and PiSSA as two tenants of one pool.

    python -m examples.grpo examples/init/qwen3-0.6b.toml --output out/grpo
    python -m examples.grpo examples/init/qwen3-30b-a3b.toml --output out/grpo --device-gib 28

It needs a running `pissa serve` and PISSA_API_KEY. Tested on shrunken random models, never on the real Qwen weights.
"""

import json
import math
import random
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from transformers import AutoTokenizer

from examples.side_by_side import argument_parser, count, prompt_tokens, read_config, read_problems, two_tenants
from pissa_serve.clients import Adapter, Client, Datum


@dataclass
class Rollout:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    reward: float
    advantage: float

    def datum(self, **per_token: list[float]) -> Datum:
        """The values are for the sampled tokens. The prompt gets zeros."""
        padded = {name: [0.0] * (len(self.prompt) - 1) + values for name, values in per_token.items()}
        return Datum(tokens=self.prompt + self.tokens[:-1], targets=self.prompt[1:] + self.tokens, **padded)


def last_number(text: str) -> float | None:
    numbers = re.findall(r"(?:(?<![0-9])-)?[0-9]+(?:,[0-9]{3})*(?:\.[0-9]+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def roll_out(
    adapter: Adapter, tokenizer: Any, tasks: list[tuple[list[int], str]], seed: int, **sampling: Any
) -> list[Rollout]:
    """A group of samples for each prompt. One earns 1 if its last number is the answer's."""
    sampler, rollouts = adapter.sampler(), []
    groups = [sampler.sample(prompt, seed=seed * len(tasks) + n, **sampling) for n, (prompt, _) in enumerate(tasks)]
    for (prompt, answer), group in zip(tasks, groups, strict=True):
        samples = group.result().samples
        rewards = [float(last_number(tokenizer.decode(each.tokens)) == last_number(answer)) for each in samples]
        mean, spread = fmean(rewards), pstdev(rewards) or 1.0
        for sample, reward in zip(samples, rewards, strict=True):
            rollouts.append(Rollout(prompt, sample.tokens, sample.logprobs, reward, (reward - mean) / spread))
    sampler.close()
    return rollouts


def learn(adapter: Adapter, rollouts: list[Rollout], rate: float, kl_weight: float) -> dict[str, float]:
    """One step. With d = log(original / policy), a token's KL term is exp(d) - d - 1.

    Its slope in the policy's log-probability is 1 - exp(d), so it can be folded into the token's advantage.
    """
    original = adapter.forward([rollout.datum() for rollout in rollouts], reference=True).result().logprobs
    weight, batch, kl = 1 / sum(len(rollout.tokens) for rollout in rollouts), [], 0.0
    for rollout, scores in zip(rollouts, original, strict=True):
        gaps = [theirs - own for theirs, own in zip(scores[len(rollout.prompt) - 1 :], rollout.logprobs, strict=True)]
        advantages = [rollout.advantage + kl_weight * math.expm1(gap) for gap in gaps]
        batch.append(rollout.datum(logprobs=rollout.logprobs, advantages=advantages, weights=[weight] * len(gaps)))
        kl += weight * sum(math.expm1(gap) - gap for gap in gaps)
    adapter.train_step(
        batch, "ppo", learning_rate=rate, grad_clip_norm=1.0, strict=True, return_logprobs=False
    ).result()
    return {"reward": fmean(rollout.reward for rollout in rollouts), "kl": kl}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, lora_rate=2e-5, pissa_rate=2e-6)
    parser.add_argument("--steps", type=count, default=100)
    parser.add_argument("--batch-size", type=count, default=32, help="problems in a step")
    parser.add_argument("--group-size", type=count, default=8, help="samples for each problem")
    parser.add_argument("--max-tokens", type=count, default=512)
    parser.add_argument("--kl-weight", type=float, default=0.04)
    options = parser.parse_args(arguments)
    config, rates = read_config(options), {"lora": options.lora_rate, "pissa": options.pissa_rate}
    tokenizer = AutoTokenizer.from_pretrained(config["model"], revision=config.get("revision"), trust_remote_code=False)
    tasks = [(prompt_tokens(tokenizer, p["question"]), p["answer"]) for p in read_problems(options.data, "train")]
    if options.batch_size > len(tasks):
        parser.error(f"--batch-size is above the {len(tasks)} training problems")
    sampling = {"num_samples": options.group_size, "max_tokens": options.max_tokens}

    with Client() as client, two_tenants(client, config, options) as tenants, ThreadPoolExecutor() as threads:

        def train(name: str, step: int) -> dict[str, float]:
            batch = random.Random(step).sample(tasks, options.batch_size)
            rollouts = roll_out(tenants[name], tokenizer, batch, step, **sampling)
            return learn(tenants[name], rollouts, rates[name], options.kl_weight)

        for step in range(1, options.steps + 1):
            reports = {name: threads.submit(train, name, step) for name in tenants}
            print(json.dumps({"step": step} | {name: each.result() for name, each in reports.items()}), flush=True)
        for name, adapter in tenants.items():
            adapter.export(options.output / name)


if __name__ == "__main__":
    main()
