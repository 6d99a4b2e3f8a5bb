"""Data sets: in a folder, and on a mock of the Hub."""

import hashlib
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import datasets
import pytest
from huggingface_hub import constants

from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.commands.train.reading.sources import Source

CARD = """---
configs:
- config_name: rivers
  data_files:
  - {split: train, path: "rivers/train-*"}
  - {split: test, path: "rivers/test-*"}
- config_name: hills
  data_files: "hills/*"
---
"""
FILES = {
    "README.md": CARD,
    "rivers/train-0.csv": "prompt,answer\nBond,007\n",
    "rivers/train-1.csv": "prompt,answer\nNamibia,NA\n",
    "rivers/test-0.csv": "prompt,answer\nTurin,Po\n",
    "hills/all.csv": "prompt,answer\nRome,7\n",
}
COMMIT = "c" * 40


class Hub(BaseHTTPRequestHandler):
    """Holds FILES as the data set `owner/places`."""

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.asked.append(path)
        api, name = path.removeprefix("/api/datasets/owner/places"), path.split("/", 6)[-1]
        if path.startswith("/datasets/owner/places/resolve/") and name in FILES:
            self.answer(200, FILES[name])
        elif api.startswith("/tree/"):
            self.answer(200, json.dumps(self.listing("/".join(api.split("/")[3:]))))
        elif api == "" or api.startswith("/revision/"):
            siblings = [{"rfilename": name} for name in FILES]
            self.answer(200, json.dumps({"id": "owner/places", "sha": COMMIT, "siblings": siblings}))
        else:
            self.answer(404, "", "EntryNotFound" if "owner/places" in path else "RepoNotFound")

    do_HEAD = do_GET

    def listing(self, folder):
        files = [{"type": "file", "path": name, "size": len(text), "oid": name} for name, text in FILES.items()]
        entries = files + [{"type": "directory", "path": name, "oid": name} for name in ("rivers", "hills")]
        if "recursive=true" in self.path.lower():
            return [entry for entry in entries if entry["path"].startswith(folder) and entry["path"] != folder]
        return [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]

    def answer(self, status, text, error=""):
        self.send_response(status)
        tag = hashlib.sha1(text.encode()).hexdigest()
        headers = {"Content-Length": len(text), "ETag": f'"{tag}"', "X-Repo-Commit": COMMIT, "X-Error-Code": error}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode() * (self.command == "GET"))

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    """No other host can be looked up, and a test that has asked for one fails."""
    hosts, look_up = set(), socket.getaddrinfo

    def loopback_only(host, *arguments, **options):
        hosts.add(host)
        return look_up("127.0.0.1" if host == "127.0.0.1" else pytest.fail(host), *arguments, **options)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", url)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
        monkeypatch.setattr(datasets.config, "DOWNLOADED_DATASETS_PATH", tmp_path / "cache/downloads")
        yield server
        server.shutdown()
    assert hosts <= {"127.0.0.1"}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "places" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "places" / name).write_text(text)
    return str(tmp_path / "places")


def answers(*source):
    return [row.values["answer"] for row in Source(*source).rows({"prompt", "answer"})]


@pytest.mark.parametrize("on_hub", [False, True])
def test_a_data_set_gives_the_rows_of_a_split_as_they_were_written(folder, hub, on_hub, capsys):
    name = "owner/places" if on_hub else folder
    assert answers(name, "rivers") == ["007", "NA"]
    assert f"{name}: reading train-0.csv, train-1.csv." in capsys.readouterr().err
    assert answers(name, "rivers", "test") == ["Po"]
    assert answers(name, "hills") == ["7"]
    with pytest.raises(InvalidRequestError, match=r"rivers.*hills.*Choose one with --subset"):
        answers(name)
    with pytest.raises(InvalidRequestError, match=r"has the splits train, test\. Choose one with --eval-split"):
        answers(name, "rivers", None, "--eval-split")
    assert bool(hub.asked) == on_hub


def test_a_folder_that_datasets_saved(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"answer": name}]) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    assert answers(str(tmp_path / "saved")) == ["train"]
    assert answers(str(tmp_path / "saved"), None, "test") == answers(str(tmp_path / "saved/test")) == ["test"]


def test_what_is_no_data_set(folder, hub):
    for source, cause in (
        (["owner/typo.jsonl"], "No such file"),
        ([f"{folder}/hills/all.csv", None, "test"], "--split is for a data set"),
        (["http://127.0.0.1:1/data.jsonl"], "is an address"),
    ):
        with pytest.raises(InvalidRequestError, match=cause):
            answers(*source)
    assert not hub.asked
    with pytest.raises(InvalidRequestError, match="owner/typo is no file here, and cannot be read from the Hub"):
        answers("owner/typo")
