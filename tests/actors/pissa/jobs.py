"""Run init jobs without Ray, and load their results with stock transformers and PEFT."""

import warnings
from pathlib import Path

import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from pissa_serve.actors.pissa.distributed import run_distributed
from pissa_serve.actors.pissa.plan import plan_job
from pissa_serve.clients.schemas.init import InitRequest
from tests.ranks import run_ranks

TOKENS = torch.randint(131, (2, 24), generator=torch.Generator().manual_seed(0))


def plan_for(model, output, rank=4, **settings):
    return plan_job(InitRequest(model=str(model), output=output and str(output), rank=rank, **settings), 1)


def run_plan(plan):
    return run_ranks(plan.layout.ranks, run_distributed, plan)[0]


def init(model, output, **settings):
    return run_plan(plan_for(model, output, **settings))


def tensors_in(folder):
    return {name: tensor for file in Path(folder).glob("*.safetensors") for name, tensor in load_file(file).items()}


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file()}


def load_model(folder, dtype=torch.float32):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    return model.eval()


def load_adapted(base, adapter):
    """Fails unless PEFT fills every factor that it makes, and uses every number in the file."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|were not matched|Unexpected keyword).*")
        model = PeftModel.from_pretrained(load_model(base), adapter).eval()
    loaded = sum(p.detach().double().square().sum() for name, p in model.named_parameters() if "lora_" in name)
    stored = sum(tensor.double().square().sum() for tensor in tensors_in(adapter).values())
    torch.testing.assert_close(loaded, stored, rtol=1e-9, atol=0)
    return model


@torch.no_grad()
def logprobs(model):
    return model(input_ids=TOKENS).logits.float().log_softmax(-1)


def assert_reproduces(source, artifact):
    expected = logprobs(load_model(source))
    assert (logprobs(load_adapted(artifact / "residual", artifact / "adapter")) - expected).abs().mean() < 1e-5
    assert (logprobs(load_model(artifact / "residual")) - expected).abs().mean() > 1e-4


def _run_each(plans):
    return [run_distributed(plan) for plan in plans]


def run_plans(plans, run=run_ranks):
    """One after another, in one group of ranks."""
    [ranks] = {plan.layout.ranks for plan in plans}
    return run(ranks, _run_each, plans)[0]
