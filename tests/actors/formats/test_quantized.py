"""Reading quantized tensors, against the formula, transformers and compressed-tensors."""

import hashlib
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import deserialize

from pissa_serve.actors.formats import dequantize, tensor_reader
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.actors.formats.tensor_reader import TensorReader, tensor_bytes
from pissa_serve.actors.storage.folder_store import FolderStore
from pissa_serve.clients.errors import ModelError
from tests.actors.formats.test_source import fingerprint_of, hub  # noqa: F401 (a fixture)
from tests.actors.formats.test_tensor_reader import indices
from tests.quantized_models import Fp8, Int4, Mxfp4, save_tensors

NAME = "layer.weight"
CASES = {
    "FP8 with ragged edges": (Fp8((8, 16)), (21, 35)),
    "FP8 smaller than its block": (Fp8((128, 128), torch.bfloat16), (21, 35)),
    "FP8 experts with ue8m0 scales": (Fp8((4, 6), torch.float8_e8m0fnu), (3, 10, 15)),
    "FP8 with exponents as bytes": (Fp8((1, 32), torch.uint8), (5, 70)),
    "FP8 with one scale": (Fp8(None), (7, 9)),
    "MXFP4": (Mxfp4((0, 253)), (3, 96, 11)),
    "INT4": (Int4(), (9, 96)),
    "INT4 with fp16 scales": (Int4(8, torch.float16), (9, 40)),
    "INT4 by channel": (Int4(None, torch.float32), (9, 24)),
}


def build(folder, scheme, shape, files=1, change_tensors=None, change_config=None):
    """A model of one quantized tensor and a norm. Gives the floats that the tensor stands for."""
    torch.manual_seed(0)
    stored, floats = scheme.quantize(NAME, torch.randn(shape) * torch.rand(shape[-1]))
    stored |= {"norm.weight": torch.ones(3, dtype=torch.float16)}
    config = {"model_type": "any", "quantization_config": scheme.config}
    for change, fields in ((change_tensors, stored), (change_config, config)):
        if change:
            change(fields)
    save_tensors(folder, stored, files)
    (folder / "config.json").write_text(json.dumps(config))
    return floats


def reader_of(model):
    source = resolve_source(str(model))
    return TensorReader(source.files, source.tensors)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantized")
    floats = build(folder, *CASES[request.param], files=2)
    return folder, reader_of(folder), floats


@given(data=st.data(), piece=st.sampled_from([1, 50, 2**18]), chunk_bytes=st.sampled_from([16, 100, 2**20]))
def test_a_region_equals_indexing_the_dequantized_tensor(case, data, piece, chunk_bytes):
    _, reader, floats = case
    spans = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in floats.shape]
    filled = [span.map(lambda ends: slice(*sorted(ends))) for span in spans]
    region = data.draw(st.tuples(*filled) | st.tuples(*map(indices, floats.shape)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dequantize, "PIECE_VALUES", piece)
        patch.setattr(tensor_reader, "CHUNK_BYTES", chunk_bytes)
        part = reader.read(NAME, region)
    torch.testing.assert_close(part, floats[region], atol=0, rtol=0)
    assert part.is_contiguous() and part.untyped_storage().nbytes() == part.nbytes


def test_the_model_looks_like_one_in_floats(case):
    folder, reader, floats = case
    source = resolve_source(str(folder))
    assert source.shapes == {NAME: floats.shape, "norm.weight": (3,)}
    assert (source.config, source.dtype) == ({"model_type": "any"}, "float16")
    assert tensor_bytes(reader.read(NAME)) == tensor_bytes(floats)


def test_the_fingerprint_is_that_of_the_tensors_as_stored(case):
    folder, *_ = case
    stored = sorted(item for file in folder.glob("*.safetensors") for item in deserialize(file.read_bytes()))
    lines = [[name, t["dtype"], t["shape"], hashlib.sha256(t["data"]).hexdigest()] for name, t in stored]
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    assert fingerprint_of(resolve_source(str(folder)), shares=2) == hashlib.sha256(text.encode()).hexdigest()


def test_a_vision_model_may_state_its_scheme_and_dtype_for_the_text_part(tmp_path):
    def nest(config):
        config["text_config"] = {"dtype": "bfloat16", "quantization_config": config.pop("quantization_config")}

    build(tmp_path, Int4(), (4, 32), change_config=nest)
    source = resolve_source(str(tmp_path))
    assert (source.quantization, source.dtype) == ("INT4", "bfloat16")
    assert source.config["text_config"] == {"dtype": "bfloat16"}


def test_scales_may_be_called_scale(tmp_path):
    floats = build(tmp_path, Fp8(), (20, 40), 1, lambda t: t.update({"layer.scale": t.pop(f"{NAME}_scale_inv")}))
    assert torch.equal(reader_of(tmp_path).read(NAME), floats)


def test_each_int4_tensor_has_the_size_of_its_own_group(tmp_path):
    def add_groups(config):
        groups = config["quantization_config"]["config_groups"]
        others = {size: Int4(size).config["config_groups"]["group_0"] for size in (8, 40)}
        config["quantization_config"]["config_groups"] = others | groups

    floats = build(tmp_path, Int4(32), (4, 96), change_config=add_groups)
    assert torch.equal(reader_of(tmp_path).read(NAME), floats)


@pytest.mark.parametrize(
    ("scheme", "shape", "regions", "expected"),
    [
        (Fp8((16, 32)), (256, 128), [(slice(24, 40),)], 16 * 128 + 2 * 4 * 4),
        (Int4(), (256, 128), [(slice(24, 40),)], 16 * (64 + 4 * 2)),
        (Mxfp4(), (4, 128, 256), [(2, slice(None), slice(24, 40))], 16 * (64 + 4)),
        (Mxfp4(), (4, 128, 256), [(2, slice(row, row + 8)) for row in range(0, 128, 8)], 256 * (64 + 4)),
    ],
)
def test_only_the_stored_rows_of_a_slice_are_read_and_only_once(
    tmp_path, monkeypatch, scheme, shape, regions, expected
):
    build(tmp_path, scheme, shape)
    reader, sizes, read_into = reader_of(tmp_path), [], FolderStore.read_into
    monkeypatch.setattr(FolderStore, "read_into", lambda *args: (sizes.append(len(args[-1])), read_into(*args)))
    for region in regions:
        reader.read(NAME, region)
    assert sum(sizes) == expected


def test_a_quantized_model_is_read_from_s3_and_watched_for_changes(store, tmp_path):
    floats = build(tmp_path / "model", Fp8(), (20, 40), files=3)
    for path in (tmp_path / "model").iterdir():
        store.put(path.name, path.read_bytes())
    source = resolve_source(store.location)
    assert torch.equal(reader_of(store.location).read(NAME, (slice(3, 19), slice(5, 37))), floats[3:19, 5:37])
    assert source.seems_unchanged()
    store.put("model-1.safetensors", b"the scales lay here")
    assert not source.seems_unchanged()


def test_the_files_of_codes_and_scales_are_downloaded_and_no_others(hub, tmp_path_factory):  # noqa: F811
    hub.folder = tmp_path_factory.mktemp("repository")
    floats = build(hub.folder, Fp8(), (20, 40), files=3)
    source = resolve_source("org/tiny")
    hub.fetched.clear()
    source.fetch([NAME], 0)
    assert hub.fetched == ["model-0.safetensors", "model-1.safetensors"]
    assert torch.equal(TensorReader(source.files, source.tensors).read(NAME), floats)
    assert len(hub.fetched) == 2


def int4_with(group=(), weights=(), **fields):
    config = Int4().config | fields
    config["config_groups"]["group_0"]["weights"].update(weights)
    config["config_groups"]["group_0"].update(group)
    return config


UNREADABLE = {
    "gptq": {"quant_method": "gptq", "bits": 4},
    "bitsandbytes": {"load_in_4bit": True},
    "modelopt": {"quant_method": "modelopt"},
    "fp8 with fmt e5m2": Fp8().config | {"fmt": "e5m2"},
    "fp8 with expert_dtype fp4": Fp8().config | {"expert_dtype": "fp4"},
    "fp8 with weight_block_size": Fp8().config | {"weight_block_size": [0, 128]},
    "compressed-tensors with format nvfp4-pack-quantized": int4_with(format="nvfp4-pack-quantized"),
    "compressed-tensors with format float-quantized": int4_with(group={"format": "float-quantized"}),
    "compressed-tensors with format sparse-24": int4_with(sparsity_config={"format": "sparse-24"}),
    "compressed-tensors with asymmetric": int4_with(weights={"symmetric": False}),
    "compressed-tensors with actorder group.*g_idx": int4_with(weights={"actorder": "group"}),
    "compressed-tensors with num_bits 8": int4_with(weights={"num_bits": 8}),
    "compressed-tensors with strategy block": int4_with(weights={"strategy": "block"}),
    "compressed-tensors with group_size None": int4_with(weights={"group_size": None}),
    "compressed-tensors with input_activations": int4_with(group={"input_activations": {"num_bits": 8}}),
    "compressed-tensors with kv_cache_scheme": int4_with(kv_cache_scheme={"num_bits": 8}),
    "compressed-tensors with transform_config": int4_with(transform_config={"config_groups": {"u": {}}}),
    "compressed-tensors with config_groups": Int4().config | {"config_groups": ["group_0"]},
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_other_formats_and_variants_are_refused_by_name(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "any", "quantization_config": UNREADABLE[name]}))
    with pytest.raises(ModelError, match=rf"is quantized \({name}"):
        resolve_source(str(tmp_path))


BYTES = torch.zeros(2, 64, 2, 16, dtype=torch.uint8)
DAMAGE = {
    "its scales, layer.weight_scale_inv, are missing": (Fp8(), "_scale_inv", None),
    r"the shape \[2, 4\], but .* 16×32 imply \[4, 2\]": (Fp8(), "_scale_inv", torch.ones(2, 4)),
    "weight_scale_inv is stored as I32": (Fp8(), "_scale_inv", torch.ones(4, 2, dtype=torch.int32)),
    "has layer.weight_scale_inv, but not the FP8 weights": (Fp8(), "", torch.ones(64, 64)),
    "layer.weight in .* is stored as I8": (Fp8(), "", torch.ones(64, 32, dtype=torch.int8)),
    r"quantized \(F8_E5M2\)": (Fp8(), "", torch.ones(64, 64).to(torch.float8_e5m2)),
    r"F8_E4M3 \[64\], which is no FP8 matrix": (Fp8(), "", torch.ones(64).to(torch.float8_e4m3fn)),
    "its scales, layer.weight_scales, are missing": (Mxfp4(), "_scales", None),
    "has layer.weight_scales, but not the MXFP4 weights": (Mxfp4(), "_blocks", None),
    r"the shape \[2, 64, 2, 16\], but .* imply \[2, 64, 2\]": (Mxfp4(), "_scales", BYTES),
    "blocks of 8 bytes": (Mxfp4(), "_blocks", BYTES[..., :8]),
    "holds layer.weight both quantized and not": (Mxfp4(), "", torch.ones(2, 64, 64)),
    "its scales, layer.weight_scale, are missing": (Int4(), "_scale", None),
    r"the shape \[64, 4\], but .* imply \[64, 2\]": (Int4(), "_scale", torch.ones(64, 4)),
    "U8 .* which is no INT4 matrix": (Int4(), "_packed", BYTES[0, :, 0]),
    "has layer.weight_g_idx": (Int4(), "_g_idx", torch.zeros(64, dtype=torch.int32)),
    "has layer.weight_zero_point": (Int4(), "_zero_point", torch.zeros(8, 2, dtype=torch.int32)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(tmp_path, message):
    scheme, suffix, tensor = DAMAGE[message]

    def damage(tensors):
        tensors.pop(NAME + suffix) if tensor is None else tensors.update({NAME + suffix: tensor})

    build(tmp_path, scheme, (2, 64, 64) if isinstance(scheme, Mxfp4) else (64, 64), change_tensors=damage)
    with pytest.raises(ModelError, match=message):
        resolve_source(str(tmp_path))


def test_fp8_with_scales_of_another_kind_is_not_called_damaged(tmp_path):
    def rename(tensors):
        tensors[f"{NAME}_scale"] = tensors.pop(f"{NAME}_scale_inv")

    build(tmp_path, Fp8(), (64, 64), change_tensors=rename)
    with pytest.raises(ModelError, match=r"has layer\.weight_scale\. Only FP8 whose scales are called"):
        resolve_source(str(tmp_path))
