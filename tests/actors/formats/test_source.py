"""Finding a model in a folder, in S3 and on a mock of the Hub."""

import hashlib
import json
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub.constants
import pytest
import torch
from safetensors.torch import load_file, save_file

from pissa_serve.actors.distributed.agreement import from_all_ranks
from pissa_serve.actors.formats.byte_reader import ByteReader
from pissa_serve.actors.formats.fingerprint import fingerprint, hashing_shares, tensor_digests
from pissa_serve.actors.formats.source import resolve_source
from pissa_serve.clients.errors import InvalidRequestError, ModelError, StorageError
from tests.actors.training.pool import run_pool
from tests.tiny_models import tiny_model

COMMIT = "c0ffee" * 6 + "abcd"
FIRST_SHARD = "model-00001-of-*"


def fingerprint_of(source, shares=1):
    reader = ByteReader(source.files, source.tensors)
    files = {entry.file for entry in reader.stored.values()}
    parts = [tensor_digests(reader, share) for share in hashing_shares(source.tensors, [files] * shares)]
    assert sum(map(len, parts)) == len(reader.stored)
    return fingerprint(source.tensors, {name: digest for part in parts for name, digest in part.items()})


def test_the_fingerprint_depends_on_the_weights_alone(store):
    for path in tiny_model("llama", shard_size="100KB").iterdir():
        store.put(path.name, path.read_bytes())
    expected = fingerprint_of(resolve_source(str(tiny_model("llama"))))
    assert fingerprint_of(pickle.loads(pickle.dumps(resolve_source(store.location))), shares=3) == expected
    assert fingerprint_of(resolve_source(str(tiny_model("llama", seed=1)))) != expected


def edit_json(name, change):
    def edit(folder):
        fields = json.loads((folder / name).read_text())
        change(fields)
        (folder / name).write_text(json.dumps(fields))

    return edit


def edit_shard(change):
    return lambda folder: change(next(folder.glob(FIRST_SHARD)))


def add_tensor(name, tensor):
    return edit_shard(lambda path: save_file(load_file(path) | {name: tensor}, path))


INDEX = "model.safetensors.index.json"
DAMAGE = {
    "no model at": shutil.rmtree,
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "not valid JSON": lambda folder: (folder / "config.json").write_text("[" * 100_000),
    "nested more than": lambda folder: (folder / "config.json").write_text('{"a":' * 99 + "1" + "}" * 99),
    "does not name a model_type": edit_json("config.json", lambda config: config.pop("model_type")),
    r"quantized \(awq\)": edit_json("config.json", lambda c: c.update(quantization_config={"quant_method": "awq"})),
    r"quantized \(F8_E4M3\)": add_tensor("w", torch.ones(2).to(torch.float8_e4m3fn)),
    "Pickled weights": lambda folder: (folder / INDEX).rename(folder / "pytorch_model.bin"),
    "cut off": edit_shard(lambda path: path.write_bytes(path.read_bytes()[:-1])),
    "Git LFS": edit_shard(lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n")),
    "not a safetensors file": edit_shard(lambda path: path.write_text("<html>Not found</html>")),
    "which is missing": edit_shard(lambda path: path.unlink()),
    "names '../other'": edit_json(INDEX, lambda index: index["weight_map"].update(w="../other")),
    "no valid weight_map": edit_json(INDEX, lambda index: index.update(weight_map=[])),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_model_is_refused_by_name(tmp_path, message):
    folder = shutil.copytree(tiny_model("llama", shard_size="100KB"), tmp_path / "model")
    DAMAGE[message](folder)
    with pytest.raises(ModelError, match=message):
        resolve_source(str(folder))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_an_editor_is_read(tmp_path, encoding):
    folder = shutil.copytree(tiny_model("llama"), tmp_path / "model")
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(f"\n{text}\n", encoding=encoding, newline="\r\n")
    assert resolve_source(str(folder)).config == json.loads(text)


def test_only_a_hub_model_has_revisions():
    with pytest.raises(InvalidRequestError, match="not a Hub model"):
        resolve_source(str(tiny_model("llama")), "main")


class Hub(BaseHTTPRequestHandler):
    """Serves one model, `org/tiny`, and notes which files are fetched whole."""

    def do_GET(self):
        folder, path = self.server.folder, self.path.partition("?")[0]
        if status := self.server.fault(self.command, path):
            self.answer(status, {"Retry-After": "0"})
        elif "org/tiny" not in path:
            self.answer(401, {"X-Error-Code": "GatedRepo" if "gated" in path else "RepoNotFound"})
        elif path.endswith("/revision/old"):
            self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/"):
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            self.answer(200, {}, json.dumps({"id": "org/tiny", "sha": COMMIT, "siblings": files}).encode())
        else:
            name = path.rpartition("/")[2]
            data = (folder / name).read_bytes()
            if span := self.headers.get("Range"):
                data = data[: int(span.removeprefix("bytes=0-")) + 1]
            elif self.command == "GET":
                self.server.fetched.append(name)
            self.answer(
                206 if span else 200, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(name.encode()).hexdigest()}, data
            )

    do_HEAD = do_GET

    def answer(self, status, headers=(), body=b""):
        self.send_response(status)
        for header in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.fetched, server.fault = tiny_model("llama", shard_size="100KB"), [], lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
        server.shutdown()


def test_a_hub_model_is_pinned_and_planned_without_its_weights(hub):
    source = resolve_source("org/tiny")
    local = resolve_source(str(hub.folder))
    assert (source.revision, source.tensors, source.side_files) == (COMMIT, local.tensors, local.side_files)
    assert sorted(hub.fetched) == ["config.json", INDEX]
    assert fingerprint_of(source) == fingerprint_of(local)


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_a_model_that_was_fetched_serves_while_the_hub_is_down(hub, revision):
    expected = fingerprint_of(resolve_source("org/tiny"))
    hub.fault = lambda *_: 503
    source = resolve_source("org/tiny", revision)
    assert (source.revision, fingerprint_of(source)) == (COMMIT, expected)
    with pytest.raises(StorageError, match="Cannot fetch org/other"):
        resolve_source("org/other")


@pytest.mark.parametrize(
    ("model", "revision", "message"),
    [("org/absent", None, "neither a folder nor"), ("org/gated", None, "gated"), ("org/tiny", "old", "no revision")],
)
def test_the_hubs_refusals_are_explained(hub, model, revision, message):
    with pytest.raises(ModelError, match=message):
        resolve_source(model, revision)


@pytest.mark.parametrize("status", [429, 503])
@pytest.mark.parametrize("text", ["/api/", INDEX, ".safetensors"])
def test_a_passing_refusal_of_the_hub_is_retried(hub, status, text):
    left = iter([status] * 2)
    hub.fault = lambda method, path: next(left, None) if text in path else None
    assert fingerprint_of(resolve_source("org/tiny")) == fingerprint_of(resolve_source(str(hub.folder)))
    assert next(left, None) is None


@pytest.mark.parametrize("status", [429, 503])
def test_a_lasting_one_is_named_though_part_of_the_model_is_cached(hub, status):
    resolve_source("org/tiny")
    hub.fault = lambda *_: status
    with pytest.raises(StorageError, match=f"from the Hub: it answered {status} .* 5 times"):
        resolve_source("org/tiny")


def test_only_the_files_that_are_read_are_downloaded(hub):
    source = resolve_source("org/tiny")
    first, last = "model.layers.0.mlp.up_proj.weight", "model.layers.1.mlp.up_proj.weight"
    hub.fetched.clear()
    source.fetch([first], 3)
    assert hub.fetched == [source.tensors[first].file]
    tensor_digests(ByteReader(source.files, source.tensors), [first, last, last])
    assert hub.fetched == [source.tensors[name].file for name in (first, last)]


def files_of_each_rank(pool):
    return pool.base.fingerprint, from_all_ranks(pool.pissa._weights.files_read)


def test_a_pipeline_stage_reads_and_hashes_only_the_files_of_its_layers(tmp_path):
    source = resolve_source(str(model := tiny_model("llama", shard_size="60KB", tie_word_embeddings=False)))
    found, files = run_pool(model, tmp_path, files_of_each_rank, layout={"pp": 2})
    assert found == fingerprint_of(source)
    for stage, read in enumerate(files):
        ends = ("model.embed_tokens",) if stage == 0 else ("model.norm", "lm_head")
        own = {
            entry.file for name, entry in source.tensors.items() if name.startswith((f"model.layers.{stage}.", *ends))
        }
        assert read == own != set().union(*files)
