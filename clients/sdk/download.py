"""Copies an artifact from the server, piece by piece, so that a broken connection costs only one piece."""

import hashlib
from functools import partial
from pathlib import Path, PureWindowsPath
from urllib.parse import quote

from pissa_serve.clients.errors import ArtifactError, ConflictError, StorageError
from pissa_serve.clients.schemas.manifest import MANIFEST_NAME, FileRecord, Manifest
from pissa_serve.clients.sdk.exchange import parse, send
from pissa_serve.clients.sdk.flows import Awaiting, Blocking, Flow

PIECE_BYTES = 16 * 2**20


def download_artifact(transport: Blocking | Awaiting, route: str, folder: Path) -> Flow[Path]:
    response = yield from send(transport, "GET", f"{route}/{MANIFEST_NAME}")
    own = FileRecord(size=len(response.content), sha256=hashlib.sha256(response.content).hexdigest())
    files = parse(Manifest, response).files | {MANIFEST_NAME: own}  # last, since it marks the copy as complete
    return (yield from download_files(transport, route, files, folder))


def download_files(
    transport: Blocking | Awaiting, route: str, files: dict[str, FileRecord], folder: Path
) -> Flow[Path]:
    try:
        missing = []
        for name, record in files.items():
            if not (yield partial(_is_present, _inside(folder, name), record)):
                missing.append(name)
        for name in missing:
            yield from _fetch(transport, f"{route}/{quote(name)}", folder / name, files[name])
    except OSError as error:
        raise StorageError(f"Cannot write to {folder}: {error.strerror}.") from error
    return folder


def _inside(folder: Path, name: str) -> Path:
    path = PureWindowsPath(name)  # it knows both separators
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise ArtifactError(f"The manifest names a file outside the artifact: {name!r}.")
    return folder / name


def _is_present(path: Path, record: FileRecord) -> bool:
    if not path.exists():
        return False
    with path.open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != record.sha256:
            raise ConflictError(f"{path} exists with other contents. Remove it, or choose another folder.")
    return True


def _fetch(transport: Blocking | Awaiting, route: str, path: Path, record: FileRecord) -> Flow[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{path.name}.partial")
    digest = hashlib.sha256()
    try:
        with unfinished.open("wb") as file:
            for start in range(0, record.size, PIECE_BYTES):
                headers = {"Range": f"bytes={start}-{min(start + PIECE_BYTES, record.size) - 1}"}
                piece = (yield from send(transport, "GET", route, headers=headers, patient=True)).content
                yield partial(digest.update, piece)
                yield partial(file.write, piece)
        if digest.hexdigest() != record.sha256:
            raise ArtifactError(f"{path.name} does not have the hash that the manifest gives: it is damaged.")
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
