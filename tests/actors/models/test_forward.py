"""Megatron's forward pass against transformers', for every family and layout."""

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from pissa_serve.actors.models.layouts import resolve_layout
from pissa_serve.clients.schemas.layout import LayoutOptions
from tests.actors.models.checkpoints import Checkpoint
from tests.ranks import run_ranks
from tests.tiny_models import FAMILIES, renamed, tiny_model

pytestmark = pytest.mark.layouts
TOKENS = torch.randint(131, (38,), generator=torch.Generator().manual_seed(0)).tolist()


def random_factors(architecture):
    generator = torch.Generator().manual_seed(1)
    return {
        p: tuple(0.2 * torch.randn(s, generator=generator) for s in ((3, p.in_features), (p.out_features, 3)))
        for p in architecture.projections[:-1]
        if p.target != "k_proj"  # a gap inside Megatron's fused QKV
    }


def score(folder, layout):
    from pissa_serve.actors.models.megatron.process_groups import join
    from pissa_serve.actors.pissa.megatron_probe import megatron_logprobs

    checkpoint, groups = Checkpoint(folder), join(layout)
    for axis in ("tp", "pp", "dp", "etp", "ep", "expert_dp"):
        assert getattr(groups.place, axis) == dist.get_rank(getattr(groups, axis))
    architecture = checkpoint.architecture
    return [
        megatron_logprobs(architecture, groups, checkpoint, torch.float32, TOKENS, adapter, 0.5)
        for adapter in (None, random_factors(architecture).get)
    ]


def score_with_transformers(folder, scratch):
    """The model as saved, then with the same factors merged into its checkpoint."""
    checkpoint = Checkpoint(folder)
    for p, (a, b) in random_factors(checkpoint.architecture).items():
        update = 0.5 * (a.T @ b.T if p.stored.transposed else b @ a)
        checkpoint.tensors[p.stored.tensor][p.stored.region(range(len(b)), range(a.shape[1]))] += update
    save_file(checkpoint.tensors, scratch / "model.safetensors")
    (scratch / "config.json").write_bytes((folder / "config.json").read_bytes())
    ids = torch.tensor(TOKENS)
    with torch.no_grad():
        logits = [AutoModelForCausalLM.from_pretrained(path)(ids[None, :-1]).logits[0] for path in (folder, scratch)]
    return [each.log_softmax(-1).gather(1, ids[1:, None])[:, 0] for each in logits]


def check(folder, scratch, **options):
    layout = resolve_layout(LayoutOptions(**options), Checkpoint(folder).architecture, 1)
    expected = score_with_transformers(folder, scratch)
    assert (expected[0] - expected[1]).abs().mean() > 0.05
    for scores in run_ranks(layout.ranks, score, folder, layout):
        torch.testing.assert_close(scores, expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_on_two_tensor_ranks(family, tmp_path):
    check(tiny_model(family), tmp_path, tp=2)


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "granitemoe"])
def test_experts_saved_fused(family, tmp_path):
    check(tiny_model(family, fused=True), tmp_path, ep=2, etp=2)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"tp": 2, "pp": 2}),
        ("qwen3", {"ranks": 2}),
        ("qwen3_moe", {"tp": 2, "ep": 2, "etp": 2}),
        ("qwen3_moe", {"tp": 2, "etp": 1}),
        ("qwen3_moe", {"tp": 2, "pp": 2}),
        ("qwen3_moe", {"tp": 4, "ep": 8, "etp": 1}),
        ("qwen2_moe", {"ep": 2}),
        ("mixtral", {"tp": 2, "ep": 2, "etp": 2}),
    ],
    ids=str,
)
def test_layouts(family, options, tmp_path):
    check(tiny_model(family), tmp_path, **options)


def test_keys_without_the_models_prefix(tmp_path):
    check(renamed(tiny_model("qwen3_moe"), "model.", ""), tmp_path)


def rope(kind, **settings):
    scaled = {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
    return {"rope_parameters": scaled | settings}


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0)),
        ("llama", rope("linear")),
        ("qwen3", rope("yarn")),
        ("qwen3", rope("yarn", truncate=False, beta_fast=4.0, mscale=1.0, mscale_all_dim=0.5)),
        ("llama", {"attention_bias": True}),
        ("llama", {"mlp_bias": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}),
        ("qwen2_moe", {"use_sliding_window": True, "sliding_window": 4, "qkv_bias": False}),
        ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    ],
    ids=str,
)
def test_variants(family, config, tmp_path):
    check(tiny_model(family, **config), tmp_path, tp=2)
