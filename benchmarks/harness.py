"""lm-evaluation-harness scores an adapter through /v1/completions, and its export in transformers with PEFT.

    pip install 'lm_eval[api]'
    python -m benchmarks.harness

The task is made here: sums of two numbers, as a choice among four and as text to write. No data set is fetched.
"""

import random
import tempfile
from pathlib import Path

from datasets import Dataset, DatasetDict
from lm_eval.api.task import ConfigurableTask
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from transformers import AutoTokenizer

from benchmarks.matrices import SMOLLM2
from benchmarks.timing import print_table
from pissa_serve.clients.schemas.training import Datum
from tests.pissa_server import Server

PROBLEMS, STEPS, BATCH = 40, 6, 16


def problems() -> list[dict]:
    pick, made = random.Random(0), []
    for first, second in pick.sample([(a, b) for a in range(10, 50) for b in range(10, 50)], PROBLEMS + STEPS * BATCH):
        total = first + second
        choices = pick.sample([str(total + step) for step in (0, -1, 1, 10)], 4)
        question = f"{first} and {second} make"
        made.append(
            {"question": question, "answer": str(total), "choices": choices, "label": choices.index(str(total))}
        )
    return made


def tasks(held_out: list[dict]) -> dict[str, ConfigurableTask]:
    data = DatasetDict(test=Dataset.from_list(held_out))
    shared = {"custom_dataset": lambda **_: data, "test_split": "test", "doc_to_text": "question", "num_fewshot": 0}
    choosing = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    writing = {
        "output_type": "generate_until",
        "doc_to_target": " {{answer}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False},
    }
    return {
        name: ConfigurableTask(config=shared | own | {"task": name})
        for name, own in (("choosing", choosing), ("writing", writing))
    }


def scored(model, held_out: list[dict]) -> dict:
    found = evaluate(model, tasks(held_out), bootstrap_iters=0, log_samples=True)
    answers = {name: [each["filtered_resps"] for each in samples] for name, samples in found["samples"].items()}
    return {
        "choosing": found["results"]["choosing"]["acc,none"],
        "writing": found["results"]["writing"]["exact_match,none"],
        "logprobs": [choice for choices in answers["choosing"] for choice in choices],
        "texts": answers["writing"],
    }


def main() -> None:
    tokenizer, made = AutoTokenizer.from_pretrained(SMOLLM2), problems()
    held_out, lessons = made[:PROBLEMS], [tokenizer.encode(f"{p['question']} {p['answer']}.") for p in made[PROBLEMS:]]
    with (
        tempfile.TemporaryDirectory() as folder,
        Server(Path(folder), "--model", SMOLLM2, "--dtype", "float32") as server,
    ):
        adapter = server.admin.create_adapter(SMOLLM2, rank=8, name="sums")
        for start in range(0, len(lessons), BATCH):
            data = [Datum(tokens=ids[:-1], targets=ids[1:]) for ids in lessons[start : start + BATCH]]
            adapter.train_step(data, learning_rate=1e-3).result()
        export = adapter.export(Path(folder, "export"))
        route = {"base_url": f"{server.url}/v1/completions", "header": {"Authorization": f"Bearer {server.key}"}}
        base, served = (
            scored(
                LocalCompletionsAPI(
                    **route, model=name, tokenizer=SMOLLM2, tokenizer_backend="huggingface", batch_size=32
                ),
                held_out,
            )
            for name in (SMOLLM2, "sums")
        )
        local = scored(HFLM(SMOLLM2, peft=str(export), dtype="float32", device="cpu", batch_size=32), held_out)

    def row(name: str, found: dict) -> list[object]:
        pairs = list(zip(found["logprobs"], local["logprobs"], strict=True))
        return [
            name,
            f"{found['choosing']:.3f}",
            f"{found['writing']:.3f}",
            f"{max(abs(own[0] - other[0]) for own, other in pairs):.1e}",
            f"{sum(own[1] == other[1] for own, other in pairs)} of {len(pairs)}",
            f"{sum(own == other for own, other in zip(found['texts'], local['texts'], strict=True))} of {PROBLEMS}",
        ]

    header = ["Model", "Choosing", "Writing", "Largest gap in log-likelihood", "Same `is_greedy`", "Same text"]
    rows = [
        row("The export, in PEFT", local)[:3] + [""] * 3,
        row("The adapter, served", served),
        row("The base, served", base),
    ]
    print_table("lm-evaluation-harness", header, rows)


if __name__ == "__main__":
    main()
