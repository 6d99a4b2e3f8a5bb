"""QPiSSA beside QLoRA's and LoftQ's starts: the error of the weights, the loss at step zero, and the time.

    python -m benchmarks.qpissa

PEFT asks for scipy before it runs LoftQ.

All three use NF4 in blocks of 64 for every projection, and float32 for all else. Stock transformers, bitsandbytes and
PEFT load and run them. The text is the start of Python's language reference, which comes with the interpreter.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from bitsandbytes.nn import Linear4bit
from peft import LoftQConfig, LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora import LoraLayer
from peft.utils.integrations import dequantize_module_weight
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from benchmarks.matrices import SMOLLM2
from benchmarks.timing import print_table
from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.clients.schemas.init import InitRequest

RANK, ITERATIONS = 32, 5
SEQUENCES, TOKENS = 8, 256


def load(model: str, **options: object) -> nn.Module:
    loaded = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, device_map="cpu", **options)
    for module in loaded.modules():
        if isinstance(module, Linear4bit):
            module.support_avx512bf16_for_cpu = False  # that kernel would add bf16's rounding
    return loaded


def starts() -> Iterator[tuple[str, nn.Module, float | None]]:
    """Each model at step zero, and the CPU seconds that making it took."""
    nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    yield "QLoRA (plain NF4)", load(SMOLLM2, quantization_config=nf4), None

    with tempfile.TemporaryDirectory() as output:
        settings = {"quantize": "nf4", "quantize_iterations": ITERATIONS, "dtype": "float32", "verify": False}
        start = time.process_time()
        run_distributed(plan_job(InitRequest(model=SMOLLM2, rank=RANK, output=output, **settings), 1))
        seconds = time.process_time() - start
        model = PeftModel.from_pretrained(load(f"{output}/residual"), f"{output}/adapter")
        yield "QPiSSA, the whole job", model.get_base_model(), seconds

    loftq = {"init_lora_weights": "loftq", "loftq_config": LoftQConfig(loftq_bits=4, loftq_iter=ITERATIONS)}
    base = load(SMOLLM2)
    start = time.process_time()
    model = get_peft_model(base, LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", **loftq))
    yield "PEFT's LoftQ, in memory", model.get_base_model(), time.process_time() - start


def error_norms(model: nn.Module, original: nn.Module) -> Tensor:
    """[matrices, 2]: the nuclear and the Frobenius norm of each projection's error."""
    norms = []
    for name, module in original.named_modules():
        if name.endswith("_proj"):
            theirs = model.get_submodule(name)
            adapted = isinstance(theirs, LoraLayer)
            weight = dequantize_module_weight(theirs.get_base_layer() if adapted else theirs)
            error = (module.weight - weight - (theirs.get_delta_weight("default") if adapted else 0)).double()
            gram = error.T @ error if len(error) > error.shape[1] else error @ error.T
            norms.append([torch.linalg.eigvalsh(gram).clamp_min(0).sqrt().sum(), error.norm()])
    return torch.tensor(norms)


@torch.no_grad()
def rows() -> Iterator[list[str]]:
    text = "".join(topics[name] for name in sorted(topics))[: 16 * SEQUENCES * TOKENS]
    ids = torch.tensor(AutoTokenizer.from_pretrained(SMOLLM2)(text).input_ids[: SEQUENCES * TOKENS]).view(-1, TOKENS)

    def logprobs(model: nn.Module) -> Iterator[Tensor]:
        return (model.eval()(input_ids=row[None, :-1]).logits[0].log_softmax(-1) for row in ids)

    def loss(scores: Tensor, row: Tensor) -> float:
        return nn.functional.nll_loss(scores, row[1:]).item()

    original, plain = load(SMOLLM2), None
    expected = list(logprobs(original))
    yield ["Not quantized", "", "", f"{statistics.fmean(map(loss, expected, ids)):.3f}", "0", ""]
    for name, model, seconds in starts():
        norms = error_norms(model, original)
        plain = norms if plain is None else plain
        losses, divergences = [], []
        for scores, reference, row in zip(logprobs(model), expected, ids, strict=True):
            losses.append(loss(scores, row))
            divergences.append(nn.functional.kl_div(scores, reference, reduction="batchmean", log_target=True).item())
        yield [
            name,
            *(f"{reduction:.1%}" for reduction in (1 - norms / plain).mean(0).tolist()),
            f"{statistics.fmean(losses):.3f}",
            f"{statistics.fmean(divergences):.3f}",
            "" if seconds is None else f"{seconds:.0f} s",
        ]


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    header = ["Start", "Error removed, nuclear", "Frobenius", "Loss", "KL from the original", "CPU time"]
    print_table(f"SmolLM2-135M, rank {RANK}, {ITERATIONS} iterations, one thread", header, rows())
