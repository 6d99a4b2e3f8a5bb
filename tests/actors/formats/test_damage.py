"""Real stored files, damaged at random. Their readers may accept one, or raise PissaError, and do nothing else."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import deserialize

from pissa_serve.actors.formats.checkpoint import CheckpointReader
from pissa_serve.actors.formats.checkpoint_index import read_index
from pissa_serve.actors.formats.tensor_files import read_header
from pissa_serve.actors.formats.tensor_reader import TensorReader
from pissa_serve.actors.pissa.destination import published_answer
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import PissaError
from pissa_serve.clients.schemas.problems import Problem
from tests.actors.pissa.jobs import plan_for

BUCKET = Path(__file__).parents[2] / "fixtures/v1/bucket"
[ARTIFACT] = BUCKET.glob("store/tenants/ann/init-jobs/*")
[CHECKPOINT] = BUCKET.glob("store/tenants/ann/checkpoints/*")
EXAMPLES = 300

ODD = [0, -1, 2**31, 2**63 - 1, 2**64, 10**400, 1e308, "", "..", "/x", "a\0b", "\ud800", "x" * 5000, "U8", "weight"]
SCALARS = st.sampled_from(ODD) | st.none() | st.booleans() | st.integers(-2, 99) | st.floats() | st.text(max_size=5)
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


@st.composite
def edited(draw, text):
    """The JSON, with one or two of its values replaced, removed or renamed."""
    root = [json.loads(text)]
    for _ in range(draw(st.integers(1, 2))):
        parent, key = root, 0
        for _ in range(draw(st.sampled_from([5, 4, 3, 2, 1, 0]))):
            if isinstance(node := parent[key], dict | list) and node:
                parent, key = node, draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        edit = draw(st.sampled_from(["replace", "replace", "remove", "rename"]))
        if edit == "replace" or parent is root:
            parent[key] = draw(VALUES)
        else:
            value = parent.pop(key)
            if edit == "rename" and isinstance(parent, dict):
                parent[str(draw(SCALARS))] = value
    return json.dumps(root[0]).encode()


@st.composite
def spliced(draw, data, within=None):
    start = draw(st.integers(0, within or len(data)))
    return data[:start] + draw(st.binary(max_size=4)) + data[start + draw(st.sampled_from([0, 1, 4, len(data)])) :]


def damaged(path):
    return edited(path.read_bytes()) | spliced(path.read_bytes())


def only_our_errors(action):
    try:
        action()
    except PissaError as error:
        assert Problem.of(error).model_dump_json()


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    return {source: shutil.copytree(source, folder / source.name) for source in (ARTIFACT, CHECKPOINT)}


@pytest.fixture(scope="module")
def plan(copies):
    return plan_for(BUCKET / "model", copies[ARTIFACT], rank=2, alpha=4)


@settings(max_examples=EXAMPLES)
@given(data=damaged(ARTIFACT / "manifest.json"))
def test_a_manifest(copies, plan, data):
    (copies[ARTIFACT] / "manifest.json").write_bytes(data)
    only_our_errors(lambda: published_answer(plan, plan.open_output()).model_dump_json())


@settings(max_examples=EXAMPLES)
@given(data=damaged(CHECKPOINT / "checkpoint.json"))
def test_a_checkpoints_index(copies, plan, data):
    def read():
        index = read_index(store := open_store(str(copies[CHECKPOINT])))
        reader = CheckpointReader(store, index)
        assert index.encode() and index.settings.scale > 0
        for kind in index.kinds:
            reader.read(plan.projections[0], kind)

    (copies[CHECKPOINT] / "checkpoint.json").write_bytes(data)
    only_our_errors(read)


FILE = (ARTIFACT / "adapter/adapter_model.safetensors").read_bytes()
END = 8 + int.from_bytes(FILE[:8], "little")
HEADERS = edited(FILE[8:END]).map(lambda header: len(header).to_bytes(8, "little") + header + FILE[END:])


@settings(max_examples=EXAMPLES)
@given(data=HEADERS | spliced(FILE, 8) | spliced(FILE, END))
def test_a_safetensors_header(copies, data):
    def read():
        reader = TensorReader(store := open_store(str(copies[CHECKPOINT])), read_header(store, "damaged"))
        shapes = {name: list(reader.read(name).shape) for name in reader.entries}
        theirs = shapes
        with suppress(Exception):  # the library is stricter about metadata and names
            theirs = {name: tensor["shape"] for name, tensor in deserialize(data)}
        assert shapes == theirs

    (copies[CHECKPOINT] / "damaged").write_bytes(data)
    only_our_errors(read)
