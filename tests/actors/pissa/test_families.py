"""Init jobs on the families whose checkpoints are least like Llama's."""

import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

from pissa_serve.actors.adapters.peft_import import read_peft_adapter
from pissa_serve.actors.formats.model_layout import model_layout
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.sampling.stopping import StopRules
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.schemas.sampling import SampleRequest
from tests.actors.pissa.jobs import assert_reproduces, init, load_model, logprobs, tensors_in
from tests.actors.training.oracle import weight_of
from tests.actors.training.pool import describe
from tests.tiny_models import WITH_TOWERS, tiny_model, tiny_model_with_tower


@pytest.mark.parametrize(
    ("family", "config", "layout"),
    [
        ("qwen3_next", {}, {"tp": 2}),
        ("gpt_oss", {}, {"tp": 2}),
        ("deepseek_v3", {"num_hidden_layers": 3}, {"pp": 2}),
        ("glm4_moe", {}, {"ep": 2}),
        ("phi3", {"num_key_value_heads": 1}, {"tp": 2}),
    ],
    ids=str,
)
def test_stock_peft_reproduces_the_source_from_a_sharded_job(family, config, layout, tmp_path):
    source = tiny_model(family, **config)
    assert init(source, tmp_path, **layout).verification.verifier == "megatron"
    assert_reproduces(source, tmp_path)


@pytest.mark.parametrize(("family", "fused"), [*((family, False) for family in WITH_TOWERS), ("qwen3_5_moe", True)])
def test_a_tower_stays_untouched_and_stock_peft_loads_the_adapter(family, fused, tmp_path):
    source = tiny_model_with_tower(family, fused)
    manifest = init(source, tmp_path, layers=[0] if fused else None)
    before, after = tensors_in(source), tensors_in(tmp_path / "residual")
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)
    assert manifest.verification.verifier == "megatron"
    assert_reproduces(source, tmp_path)
    assert ("leaves its tower out" in (tmp_path / "adapter/README.md").read_text()) == (family != "gemma3")


def test_an_adapter_that_was_trained_with_the_tower_is_imported_with_its_numbers(tmp_path):
    folder, targets = tiny_model_with_tower("qwen3_5_moe", True), ["q_proj", "in_proj_qkv"]
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    settings = LoraConfig(r=2, target_modules=targets, target_parameters=experts, init_lora_weights=False)
    trained = get_peft_model(AutoModelForImageTextToText.from_pretrained(folder), settings)
    trained.save_pretrained(tmp_path)
    (source, architecture), store = describe(folder), open_store(str(tmp_path))
    adapter, merged = read_peft_adapter(store, architecture, source.record("0" * 64)), load_model(folder)
    for projection in (p for p in architecture.projections if p.name in adapter.found):
        a, b = adapter.read(TensorReader(store, adapter.entries), projection)
        weight_of(merged.state_dict(), projection.name).add_(adapter.settings.scale * b @ a)
    torch.testing.assert_close(logprobs(merged), logprobs(trained), rtol=0, atol=1e-4)


@pytest.mark.parametrize(("family", "kept"), [("deepseek_v3", "e_score_correction_bias"), ("qwen3_5_text", "A_log")])
def test_what_a_model_uses_in_fp32_is_not_rounded(family, kept):
    source, architecture = describe(tiny_model(family))
    layout = model_layout(source, architecture.projections[:-1], "bfloat16")
    dtypes = {name.rpartition(".")[2]: spec.dtype for specs in layout.files.values() for name, spec in specs.items()}
    assert (dtypes[kept], dtypes["weight"]) == ("F32", "BF16")


def test_the_end_of_text_may_be_named_only_by_the_decoders_configuration(tmp_path):
    folder = shutil.copytree(tiny_model_with_tower("qwen3_5"), tmp_path / "model")
    (folder / "generation_config.json").unlink()
    rules, request = StopRules(describe(folder)[0]), SampleRequest(prompt=[1])
    assert [rules.ends(request, [token]) for token in (2, 3)] == [True, False]
