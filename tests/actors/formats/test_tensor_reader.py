"""Reading and writing safetensors, against the safetensors library and torch's own indexing."""

import contextlib
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from pissa_serve.actors.formats import tensor_reader
from pissa_serve.actors.formats.tensor_files import TensorSpec, encode_file, parse_header, read_header
from pissa_serve.actors.formats.tensor_reader import TORCH_DTYPES, TensorReader, is_finite, tensor_bytes
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ModelError

TENSORS = {code: torch.arange(210).view(5, 6, 7).to(dtype) for code, dtype in TORCH_DTYPES.items()}
TENSORS |= {"matrix": torch.randn(9, 7), "scalar": torch.tensor(2.5), "nothing": torch.ones(0, 3)}
FILE = save(TENSORS)


def reader_of(store, data):
    store.put("file", data)
    return TensorReader(store, read_header(store, "file"))


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    return reader_of(open_store(str(tmp_path_factory.mktemp("tensors"))), FILE)


def indices(size):
    bounds = st.none() | st.integers(-size - 1, size + 1)
    return st.builds(slice, bounds, bounds) | (st.integers(-size, size - 1) if size else st.nothing())


@pytest.mark.parametrize("name", ["BF16", "I64", "matrix", "scalar", "nothing"])
@given(data=st.data(), chunk_bytes=st.sampled_from([16, 60, 2**20]))
def test_a_region_equals_indexing(reader, name, data, chunk_bytes):
    region = data.draw(st.tuples(*map(indices, TENSORS[name].shape)))[: data.draw(st.integers(0, 3))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor_reader, "CHUNK_BYTES", chunk_bytes)
        part = reader.read(name, region)
    torch.testing.assert_close(part, TENSORS[name][region], atol=0, rtol=0)
    assert part.untyped_storage().nbytes() == part.nbytes


def test_the_library_reads_what_we_stream(reader):
    specs = {name: TensorSpec(entry.dtype, entry.shape) for name, entry in reader.entries.items()}
    loaded = load(b"".join(encode_file(specs, lambda name: [tensor_bytes(reader.read(name))])))
    assert loaded.keys() == TENSORS.keys()
    assert all(torch.equal(loaded[name], tensor) for name, tensor in TENSORS.items())


def test_small_reads_from_s3_share_requests(s3_bucket, s3_proxy):
    tensors = {f"{number:03}": torch.randn(100, 101) for number in range(120)}
    reader = reader_of(open_store(s3_bucket), save(tensors))
    s3_proxy.requests.clear()
    assert all(torch.equal(reader.read(name), tensor) for name, tensor in tensors.items())
    assert len(s3_proxy.requests) == 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@given(place=st.integers(0, 1030), value=st.sampled_from(["nan", "inf", "-inf"]))
def test_one_bad_value_is_found_anywhere(dtype, place, value):
    values = torch.full((1031,), torch.finfo(dtype).max, dtype=dtype)
    assert is_finite(values)
    values[place] = float(value)
    assert not is_finite(values)


def parse(data):
    return parse_header(lambda size: data[:size], "file", len(data), "file", ModelError)


@given(st.integers(0, len(FILE) - 1))
def test_a_file_cut_anywhere_is_refused(size):
    with pytest.raises(ModelError, match="cut off"):
        parse(FILE[:size])


VALUES = st.recursive(st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | st.just("U8"), st.lists)


@given(st.sampled_from(["dtype", "shape", "data_offsets"]), VALUES)
def test_a_header_is_refused_or_describes_its_file(field, value):
    header = json.dumps({"t": {"dtype": "U8", "shape": [4], "data_offsets": [0, 4], field: value}}).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(4)
    with contextlib.suppress(ModelError):
        assert parse(data)["t"].shape == load(data)["t"].shape
