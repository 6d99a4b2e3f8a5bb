"""Random factors, written as a PEFT adapter and as a merged model, must both give `W + s·B·A` in stock libraries."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from pissa_serve.actors.formats import model_writer, peft_format
from pissa_serve.actors.formats.model_layout import model_layout
from pissa_serve.actors.formats.peft_format import AdapterReader, write_adapter
from pissa_serve.actors.formats.peft_layout import peft_layout
from pissa_serve.actors.formats.projection import select_projections
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.models.families import read_architecture
from pissa_serve.actors.models.transformers.discovery import discover_projections
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.clients.schemas.lora import LoraSettings
from tests.actors.pissa.jobs import load_adapted, load_model, logprobs, tensors_in
from tests.tiny_models import tiny_model

SETTINGS = {
    "everything": {},
    "lower expert rank and rsLoRA": {"expert_rank": 2, "rslora": True, "alpha": 1.3},
    "higher expert rank in one layer": {"expert_rank": 5, "layers": [1], "alpha": 7},
    "up alone": {"targets": ["up_proj"]},
    "down alone": {"targets": ["down_proj", "k_proj"]},
    "one expert": {"targets": ["experts.3.gate_proj"]},
}
FORMS = [
    *((family, form) for family in ("qwen3_moe", "mixtral", "qwen2_moe") for form in ("per-expert", "fused")),
    ("granitemoe", "fused"),
]


class Export:
    def __init__(self, folder, settings, multiple=1):
        self.folder, self.multiple = folder, multiple
        self.source = source = resolve_source(str(folder))
        architecture = read_architecture(source.config, source.shapes)
        self.every = architecture.projections if architecture else discover_projections(source.config, source.shapes)
        self.settings = LoraSettings(rank=3, **settings)
        torch.manual_seed(0)
        self.factors = {
            p: (0.2 * torch.randn(rank, p.in_features), 0.2 * torch.randn(p.out_features, rank))
            for p in select_projections(self.every, self.settings)
            for rank in [multiple * p.rank_under(self.settings)]
        }

    def adapter(self, folder, form=None):
        layout = peft_layout(
            self.source, self.every, self.settings, base="base", expert_format=form, rank_multiple=self.multiple
        )
        write_adapter(open_store(str(folder)), layout, self.factors.__getitem__)
        reader = AdapterReader(open_store(str(folder)), layout)
        torch.testing.assert_close({p: reader.get(p) for p in self.factors}, self.factors, atol=0, rtol=0)
        return load_adapted(self.folder, folder)

    def merged(self, folder):
        store, layout = open_store(str(folder)), model_layout(self.source, list(self.factors))
        weights = TensorReader(self.source.files, self.source.tensors)
        for file in layout.files:
            model_writer.write_model_file(store, layout, file, weights, self.factors.__getitem__, self.settings.scale)
        for name, data in layout.documents().items():
            store.put(name, data)
        return load_model(folder)

    def expected(self, folder):
        shutil.copytree(self.folder, folder)
        tensors = tensors_in(folder)
        for p, (a, b) in self.factors.items():
            update = self.settings.scale * b @ a
            region = p.stored.region(range(p.out_features), range(p.in_features))
            tensors[p.stored.tensor][region] += update.T if p.stored.transposed else update
        save_file(tensors, folder / "model.safetensors")
        return logprobs(load_model(folder))

    def check(self, folder, form=None):
        expected = self.expected(folder / "expected")
        assert (expected - logprobs(load_model(self.folder))).abs().max() > 1e-3
        for model in (self.adapter(folder / "adapter", form), self.merged(folder / "merged")):
            torch.testing.assert_close(logprobs(model), expected, atol=1e-4, rtol=0)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """Chunks that end within a matrix and straddle gate and up."""
    monkeypatch.setattr(model_writer, "CHUNK_BYTES", 6000)
    monkeypatch.setattr(peft_format, "FUSED_BLOCK_BYTES", 4000)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(("family", "form"), FORMS)
def test_expert_adapters(tmp_path, family, form, settings):
    Export(tiny_model(family), SETTINGS[settings]).check(tmp_path, form)


@pytest.mark.parametrize(("family", "form"), FORMS)
def test_a_double_rank_export_of_a_fused_checkpoint(tmp_path, family, form):
    Export(tiny_model(family, fused=True), {"expert_rank": 2}, multiple=2).check(tmp_path, form)


@pytest.mark.parametrize(
    ("family", "config", "settings"),
    [
        ("qwen2_moe", {}, {"targets": ["shared_expert.gate_proj", "shared_expert.up_proj"]}),
        ("qwen2_moe", {}, {"targets": ["shared_expert.down_proj"]}),
        ("qwen3_moe", {"mlp_only_layers": [0]}, {"expert_rank": 2}),
        ("qwen3_moe", {"mlp_only_layers": [0], "fused": True}, {"layers": [0]}),
        ("qwen3", {}, {"targets": ["q_proj", "lm_head"], "layers": [0], "rslora": True}),
        ("gpt2", {}, {}),
        ("gpt2", {}, {"targets": ["attn.c_proj"]}),
        ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, {}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}, {}),
        ("llama4_text", {"num_local_experts": 4, "intermediate_size_mlp": 48, "head_dim": 8}, {}),
    ],
)
def test_dense_parts_and_other_families(tmp_path, family, config, settings):
    Export(tiny_model(family, **config), settings).check(tmp_path)


def test_merging_into_a_tied_head_unties_it(tmp_path):
    export = Export(tiny_model("llama"), {"targets": ["lm_head", "v_proj"]})
    adapted = export.adapter(tmp_path / "adapter")
    torch.testing.assert_close(logprobs(export.merged(tmp_path / "merged")), logprobs(adapted), atol=1e-4, rtol=0)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"] == ["v_proj", "lm_head"]


def test_a_form_that_peft_would_drop_is_refused(tmp_path):
    with pytest.raises(InvalidRequestError, match="Use the fused format"):
        Export(tiny_model("granitemoe"), {}).adapter(tmp_path, "per-expert")
