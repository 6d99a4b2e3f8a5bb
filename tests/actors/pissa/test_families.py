"""Init jobs on the families whose checkpoints are least like Llama's."""

import pytest
import torch

from tests.actors.pissa.jobs import assert_reproduces, init, tensors_in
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


@pytest.mark.parametrize("family", WITH_TOWERS)
def test_towers_and_extra_heads_stay_untouched(family, tmp_path):
    source = tiny_model_with_tower(family)
    manifest = init(source, tmp_path)
    before, after = tensors_in(source), tensors_in(tmp_path / "residual")
    assert after.keys() == before.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed and all("language_model" in name for name in changed)
    assert manifest.verification.verifier == "megatron"
    assert_reproduces(source, tmp_path)
