"""Folders that hold more or less than a plain model: what transformers would load, we load or refuse by name."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.clients.errors import ModelError
from pissa_serve.clients.schemas.pools import PoolRequest
from pissa_serve.service.base.pool_plan import plan_pool
from tests.actors.formats.test_source import INDEX, edit_json, hub  # noqa: F401 (a fixture)
from tests.actors.pissa.jobs import init, load_adapted, load_model, plan_for, tensors_in
from tests.tiny_models import tiny_model

NORM = "model.norm.weight"
RELEASED_RESIDUAL = next((Path(__file__).parents[2] / "fixtures/v1").rglob("residual"))


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model("qwen3", shard_size="100KB"), tmp_path / "model")


def add_to_index(folder, entries):
    edit_json(INDEX, lambda index: index["weight_map"].update(entries))(folder)


def name_weights(folder, name):
    edit_json("config.json", lambda config: config.update(transformers_weights=name))(folder)


def unused_entries(folder):
    add_to_index(folder, {"model.layers.9.mlp.up_proj.weight": min(folder.glob("model-*")).name})


def overlay(file, named=NORM):
    def change(folder):
        (folder / file).parent.mkdir(exist_ok=True)
        save_file({NORM: torch.full((64,), 3.0)}, folder / file)
        add_to_index(folder, {named: file})

    return change


def named_file(folder):
    shutil.copy(tiny_model("qwen3", seed=1) / "model.safetensors", folder / "other.safetensors")
    name_weights(folder, "other.safetensors")


def named_index(folder):
    shutil.copy(tiny_model("qwen3", seed=1) / "model.safetensors", folder)
    (folder / "indexes").mkdir()
    (folder / INDEX).rename(folder / "indexes/my.safetensors.index.json")
    name_weights(folder, "indexes/my.safetensors.index.json")


CHANGES = {
    "unused entries": unused_entries,
    "an overlay": overlay("overlay.safetensors"),
    "an overlay that the index gives another tensor": overlay("overlay.safetensors", "other"),
    "an overlay that sorts first": overlay("a.safetensors"),
    "an overlay in a folder": overlay("patches/norm.safetensors"),
    "a file named by config.json": named_file,
    "an index named by config.json": named_index,
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_numbers_are_those_that_transformers_loads(folder, change):
    CHANGES[change](folder)
    source = resolve_source(str(folder))
    reader = TensorReader(source.files, source.tensors)
    ours = {name: reader.read(name) for name in source.tensors}
    torch.testing.assert_close(ours, dict(load_model(folder).state_dict()), atol=0, rtol=0)
    assert source.seems_unchanged()
    assert "transformers_weights" not in plan_for(folder, None).residual.config


def test_a_tensor_that_only_the_index_has_is_missed(folder):
    kept = {name: t.clone() for name, t in tensors_in(folder).items() if name != NORM}
    save_file(kept, folder / "all.safetensors")
    edit_json(INDEX, lambda index: index.update(weight_map=dict.fromkeys([*kept, NORM], "all.safetensors")))(folder)
    with pytest.raises(ModelError, match=NORM):
        plan_for(folder, None)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.safetensors", "not among the model's files"),
        ("../outside.safetensors", "not among the model's files"),
        ("weights.bin", "neither a safetensors file"),
        (7, "neither a safetensors file"),
    ],
)
def test_named_weights_must_be_safetensors_within_the_folder(folder, name, message):
    shutil.copy(tiny_model("qwen3") / "model.safetensors", folder.parent / "outside.safetensors")
    name_weights(folder, name)
    with pytest.raises(ModelError, match=f"{name}'? as transformers_weights, which is {message}"):
        resolve_source(str(folder))


@pytest.fixture(scope="module")
def artifact(tmp_path_factory):
    init(tiny_model("qwen3"), output := tmp_path_factory.mktemp("artifact"), verify=False)
    return output


def test_an_adapter_beside_the_weights_is_refused_and_one_in_a_folder_is_not(folder, artifact):
    shutil.copytree(artifact / "adapter", folder / "adapter")
    assert resolve_source(str(folder)).tensors
    shutil.copytree(artifact / "adapter", folder, dirs_exist_ok=True)
    with pytest.raises(ModelError, match=r"holds an adapter \(adapter_config.json\)"):
        resolve_source(str(folder))


def test_a_residual_is_no_base_for_a_pool_wherever_it_lies(artifact, tmp_path, hub):  # noqa: F811
    hub.folder = copy = shutil.copytree(artifact / "residual", tmp_path / "my-model")
    card = "---\nlicense: mit\n---\n" + (copy / "README.md").read_text()
    (copy / "README.md").write_text(card, newline="\r\n")
    for model in (artifact / "residual", copy, "org/tiny"):
        with pytest.raises(ModelError, match=f"is a PiSSA residual.* the original model, `{tiny_model('qwen3')}`"):
            plan_pool(PoolRequest(model=str(model)))
    with pytest.raises(ModelError, match="the original model, `s3://pissa-v1/model`"):
        plan_pool(PoolRequest(model=str(RELEASED_RESIDUAL)))


def test_a_residual_can_be_split_again_and_is_a_base_once_merged(artifact, tmp_path):
    assert plan_for(artifact / "residual", None).projections
    load_adapted(artifact / "residual", artifact / "adapter").merge_and_unload().save_pretrained(tmp_path)
    (tmp_path / "README.md").write_text("# My model\n\nMade from a PiSSA residual and its adapter.\n")
    assert plan_pool(PoolRequest(model=str(tmp_path))).source.shapes
