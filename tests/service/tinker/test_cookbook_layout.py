"""Random adapters in the layout for tinker-cookbook, put through its own weight tools. No server."""

import pytest
from peft import PeftModel
from tinker_cookbook import weights

from pissa_serve.actors.formats.engines import cookbook
from pissa_serve.clients.errors import InvalidRequestError
from tests.actors.pissa.jobs import load_model, logprobs
from tests.engines.adapters import RandomAdapter, model_of
from tests.tiny_models import FAMILIES, tiny_model_with_tower

SHARED = {"expert_sharing": "outer"}


def error_of(model, adapter, scratch):
    return (logprobs(model) - logprobs(adapter.trained_model(scratch))).abs().max()


def built(tool, adapter, scratch, **options):
    folder = adapter.export(scratch / "adapter", "tinker-cookbook")
    tool(base_model=str(adapter.model), adapter_path=str(folder), output_path=str(scratch / "built"), **options)
    return scratch / "built"


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, {}) for family in FAMILIES if family in cookbook.FAMILIES),
        ("mistral", {"targets": ["q_proj", "lm_head"], "rslora": True}),
        ("qwen3_moe", SHARED | {"targets": ["down_proj"], "expert_rank": 2}),
        ("gpt_oss", SHARED),
    ],
)
def test_build_hf_model_gives_the_trained_model(tmp_path, family, settings):
    adapter = RandomAdapter(model_of(family), multiple=2, **settings)
    assert error_of(load_model(built(weights.build_hf_model, adapter, tmp_path)), adapter, tmp_path) < 1e-4


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2_moe", SHARED | {"expert_rank": 5}),
        ("qwen3_moe", {"targets": ["experts.3.up_proj"]}),
        ("qwen3_5_moe_text", {}),
        ("gpt_oss", {}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_peft_loads_what_build_lora_adapter_gives_unless_the_readme_warns(tmp_path, family, settings):
    adapter = RandomAdapter(model_of(family), multiple=2, **settings)
    model = PeftModel.from_pretrained(load_model(adapter.model), built(weights.build_lora_adapter, adapter, tmp_path))
    warned = "PEFT would drop the experts" in (tmp_path / "adapter/README.md").read_text()
    error = error_of(model, adapter, tmp_path)
    assert error > 0.1 if warned else error < 1e-4


def test_the_readme_warns_that_a_tied_head_merges_wrongly(tmp_path):
    adapter = RandomAdapter(model_of("llama"), targets=["lm_head"])
    merged = built(weights.build_hf_model, adapter, tmp_path, merge_strategy="full", dtype="float32")
    assert error_of(load_model(merged), adapter, tmp_path) > 0.1  # or the warning can go
    assert "cannot untie the output head" in (tmp_path / "adapter/README.md").read_text()


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: model_of("mixtral"), "No adapter layout is known to work in tinker-cookbook"),
        (lambda: tiny_model_with_tower("qwen3_5_moe", fused=True), "gate_up_proj transposed"),
        (lambda: model_of("qwen3_moe", fused=True, moe_intermediate_size=64), "down_proj transposed"),
    ],
)
def test_what_it_would_get_wrong_is_refused(tmp_path, model, reason):
    with pytest.raises(InvalidRequestError, match=reason):
        RandomAdapter(model()).export(tmp_path, "tinker-cookbook")
    assert not list(tmp_path.iterdir())
