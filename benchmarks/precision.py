"""How far from the original model each way of starting is, before any training.

    python -m benchmarks.precision [smollm2 granite]

Each figure is the mean absolute error of next-token log-probabilities on two short texts, against the original model
in the dtype of the residual. Stock transformers and PEFT load and run the artifacts.
"""

import argparse
import tempfile
from collections.abc import Iterator

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.local_trainer import local_trainer
from benchmarks.matrices import GRANITE, SMOLLM2
from benchmarks.timing import cores, print_table
from pissa_serve.actors.adapters.spec import AdapterSpec
from pissa_serve.actors.launch.init_job import run_job
from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.actors.pissa.verify import TEXTS
from pissa_serve.actors.training.orders import PassWork
from pissa_serve.clients.schemas.columns import Columns
from pissa_serve.clients.schemas.init import InitRequest
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.training import Datum, Loss
from pissa_serve.service.hosting.embedded_ray import embedded_ray

MODELS = {"smollm2": (SMOLLM2, 32), "granite": (GRANITE, 16)}
DTYPES = ("float32", "bfloat16")


def errors(model: str, rank: int) -> Iterator[tuple[str, float]]:
    texts = [torch.tensor(ids) for ids in AutoTokenizer.from_pretrained(model)(list(TEXTS)).input_ids]

    @torch.no_grad()
    def score(network: torch.nn.Module) -> Tensor:
        logits = (network.eval()(input_ids=ids[None, :-1]).logits[0].float() for ids in texts)
        return torch.cat(
            [each.log_softmax(-1).gather(1, ids[1:, None]) for each, ids in zip(logits, texts, strict=True)]
        )

    original = {}
    for dtype in DTYPES:
        original[dtype] = score(AutoModelForCausalLM.from_pretrained(model, dtype=dtype))

        def error(network: torch.nn.Module, dtype: str = dtype) -> float:
            return (score(network) - original[dtype]).abs().mean().item()

        for adapter_dtype in DTYPES:
            with tempfile.TemporaryDirectory() as output:
                request = InitRequest(
                    model=model, rank=rank, output=output, dtype=dtype, adapter_dtype=adapter_dtype, verify=False
                )
                run_job(plan_job(request, cores()))
                residual = AutoModelForCausalLM.from_pretrained(f"{output}/residual")
                yield (
                    f"{dtype} residual, {adapter_dtype} adapter",
                    error(PeftModel.from_pretrained(residual, f"{output}/adapter")),
                )
        # PEFT's PiSSA raises on fused experts, so it is given the other projections alone.
        targets = "all-linear" if model == SMOLLM2 else ["q_proj", "k_proj", "v_proj", "o_proj"]
        for name, init in (("PiSSA", "pissa"), ("LoRA", True)):
            config = LoraConfig(r=rank, lora_alpha=rank, target_modules=targets, init_lora_weights=init)
            base = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
            yield f"{dtype}, PEFT's {name}", error(get_peft_model(base, config))
    yield "bfloat16, a pool's PiSSA adapter, against the pool's base", _in_a_pool(model, rank, texts)
    yield "bfloat16 original against float32 original", (original["bfloat16"] - original["float32"]).abs().mean().item()


def _in_a_pool(model: str, rank: int, texts: list[Tensor]) -> float:
    data = [Datum(tokens=ids[:-1], targets=ids[1:]) for ids in texts]
    with local_trainer(model, "bfloat16") as trainer:
        trainer.create("adapter", AdapterSpec(LoraSettings(rank=rank), "pissa"))
        results = [trainer.run([PassWork(name, Columns.of(data), Loss())], False)[0] for name in (None, "adapter")]
    base, adapted = (torch.frombuffer(bytearray(result.logprobs), dtype=torch.float32) for result in results)
    return (base - adapted).abs().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    chosen = [MODELS[name] for name in parser.parse_args().models]
    with embedded_ray():
        columns = [dict(errors(*model)) for model in chosen]
    rows = ([start, *(f"{column[start]:.2g}" for column in columns)] for start in columns[0])
    print_table("Step-zero error", ["Start", *(f"{model}, r={rank}" for model, rank in chosen)], rows)


if __name__ == "__main__":
    main()
