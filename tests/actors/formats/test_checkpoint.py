import json

import pytest
import torch
from safetensors.torch import load

from pissa_serve.actors.formats.checkpoint import CheckpointReader, write_shard
from pissa_serve.actors.formats.checkpoint_index import CheckpointIndex, read_index, write_index
from pissa_serve.actors.formats.projection import Projection, Stored
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ArtifactError
from pissa_serve.clients.schemas.lora import LoraSettings
from pissa_serve.clients.schemas.manifest import SourceRecord

DENSE = Projection("layers.0.q_proj", 6, 5, Stored("q"), 0)
EXPERT = Projection("layers.0.experts.1.up_proj", 7, 5, Stored("up"), 0, 1)
SETTINGS = LoraSettings(rank=3, expert_rank=2)
KINDS = ("weight", "exp_avg", "exp_avg_sq", "start", "grad")
BASE = SourceRecord(model="org/base", revision=None, model_type="llama", fingerprint="a" * 64)
STATE = {
    (p, kind): (torch.randn(rank, p.in_features), torch.randn(rank, p.out_features).T)
    for p, rank in ((DENSE, 3), (EXPERT, 2))
    for kind in KINDS
}


def save(store):
    shards = {
        name: write_shard(store, name, [p], SETTINGS, KINDS, lambda *key: STATE[key])
        for name, p in (("dense.safetensors", DENSE), ("experts.safetensors", EXPERT))
    }
    write_index(store, CheckpointIndex(base=BASE, settings=SETTINGS, init="pissa", step=7, kinds=KINDS, shards=shards))
    return store


@pytest.fixture
def saved(tmp_path):
    return save(open_store(str(tmp_path)))


def test_every_kind_of_tensor_round_trips(store):
    reader = CheckpointReader(store, read_index(save(store)))
    assert reader.index.step == 7
    torch.testing.assert_close({key: reader.read(*key) for key in STATE}, STATE, atol=0, rtol=0)
    assert torch.equal(load(store.read("dense.safetensors"))["layers.0.q_proj.lora_B.grad"], STATE[DENSE, "grad"][1])


def test_another_base_is_refused(saved):
    read_index(saved).check_base("a/copy", "a" * 64)
    with pytest.raises(ArtifactError, match=r"belongs to org/base .* not to org/other"):
        read_index(saved).check_base("org/other", "b" * 64)


def test_damaged_missing_and_mismatched_tensors_are_refused(saved):
    reader = CheckpointReader(saved, read_index(saved))
    with pytest.raises(ArtifactError, match=r"of shape \(3, 9\)"):
        reader.read(Projection(DENSE.name, 6, 9, Stored("q"), 0))
    data = bytearray(saved.read("experts.safetensors"))
    data[-3] ^= 1
    saved.put("experts.safetensors", bytes(data))
    with pytest.raises(ArtifactError, match="hash differs"):
        reader.read(EXPERT)
    saved.delete("experts.safetensors")
    with pytest.raises(ArtifactError, match="is missing"):
        reader.read(EXPERT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 3}, "Upgrade"),
        ({"step": -1}, "step"),
        ({"kinds": ["weight", "exp_avg", "start"]}, "both moments"),
        ({"init": "lora"}, "starting factors"),
        ({"shards": {"../outside": {"size": 0, "sha256": "0" * 64, "projections": []}}}, "shards"),
    ],
)
def test_a_bad_index_is_refused(saved, change, message):
    saved.put("checkpoint.json", json.dumps(json.loads(saved.read("checkpoint.json")) | change).encode())
    with pytest.raises(ArtifactError, match=message):
        read_index(saved)
