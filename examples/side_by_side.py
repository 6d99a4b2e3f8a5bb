"""What the GSM8K recipes share: their arguments, the problems, and the way from an init job to two tenants."""

import argparse
import json
import tomllib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pissa_serve.clients import Adapter, Client

POOL_SETTINGS = ("model", "revision", "dtype", "tp", "pp", "ep", "etp", "ranks")
ADAPTER_SETTINGS = {"rank", "alpha", "rslora", "targets", "layers", "expert_rank", "expert_sharing"}


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def argument_parser(description: str | None, lora_rate: float, pissa_rate: float) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, help="a file in examples/init: the model, the rank and the layout")
    parser.add_argument("--output", type=Path, required=True, help="a new folder, for lora/ and pissa/")
    parser.add_argument("--data", default="openai/gsm8k", help="a Hub data set, or a folder with {train,test}.jsonl")
    parser.add_argument("--model", help="in place of the file's")
    parser.add_argument("--dtype", help="in place of the file's")
    parser.add_argument("--job", help="the id of an earlier init job with these settings, to use again")
    parser.add_argument("--device-gib", type=count, help="a new pool's room for adapters on each rank")
    parser.add_argument("--lora-rate", type=float, default=lora_rate)
    parser.add_argument("--pissa-rate", type=float, default=pissa_rate)
    return parser


def read_config(options: argparse.Namespace) -> dict[str, Any]:
    """The init job's settings. Its artifact goes to the server's store, and --output is for the trained adapters."""
    if options.output.exists() and any(options.output.iterdir()):
        raise SystemExit(f"{options.output} is not empty.")
    config = tomllib.loads(options.config.read_text("utf-8-sig"))
    config.pop("output", None)
    return config | {name: value for name in ("model", "dtype") if (value := getattr(options, name))}


def read_problems(data: str, split: str) -> list[dict[str, str]]:
    """Each has a `question` and a worked `answer`, which ends in `#### NUMBER`."""
    if Path(data).exists():
        with Path(data, f"{split}.jsonl").open(encoding="utf-8-sig") as lines:
            return [json.loads(line) for line in lines if line.strip()]
    try:
        from datasets import load_dataset
    except ImportError:
        raise SystemExit(f"{data} is not a folder. For a Hub data set: pip install datasets") from None
    return list(load_dataset(data, "main", split=split))


def prompt_tokens(tokenizer: Any, question: str) -> list[int]:
    if not tokenizer.chat_template:
        return tokenizer.encode(f"Question: {question}\nAnswer:\n")
    chat = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, enable_thinking=False, return_dict=False)


@contextmanager
def two_tenants(client: Client, config: dict[str, Any], options: argparse.Namespace) -> Iterator[dict[str, Adapter]]:
    """A PiSSA adapter from an init job's step-zero checkpoint, and a LoRA of the same shape on the same base."""
    model = config["model"]
    job = client.init_job(options.job) if options.job else client.submit_init(**config)
    print(f"Init job: {job.id}", flush=True)
    job.wait()

    with ExitStack() as stack:
        # The pool starts after the job, so that both can use the same GPUs. One that is already running is shared.
        settings = {name: config[name] for name in POOL_SETTINGS if name in config}
        if options.device_gib:
            settings["device_bytes"] = options.device_gib * 2**30
        running = {pool.id: pool for pool in client.list_pools() if pool.status != "stopped"}
        pool = next((pool for pool in running.values() if model in (pool.name, pool.settings.model)), None)
        pool = pool or client.start_pool(**settings)
        if pool.id not in running:
            stack.callback(client.stop_pool, pool.id)
        for name in settings.keys() & {"dtype", "device_bytes"}:
            if getattr(pool.settings, name) != settings[name]:
                raise SystemExit(f"The running pool's {name} is {getattr(pool.settings, name)}, not {settings[name]}.")
        pissa = client.create_adapter(model, job=job)
        lora = client.create_adapter(model, init="lora", **pissa.info().settings.model_dump(include=ADAPTER_SETTINGS))
        yield {"lora": lora, "pissa": pissa}
        lora.delete()  # after a failure both stay on the server, with what they have learnt
        pissa.delete()
