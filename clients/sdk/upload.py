"""Copies a PEFT adapter to the server, piece by piece, so that a second attempt sends only what is missing."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any, get_args

from pissa_serve.clients.errors import InvalidRequestError, StorageError
from pissa_serve.clients.schemas.uploads import NEEDED, UploadInfo, UploadName
from pissa_serve.clients.sdk.exchange import ask, send
from pissa_serve.clients.sdk.flows import Flow, Transport

_RAW = {"Content-Type": "application/octet-stream"}


def upload_folder(transport: Transport, folder: Path) -> Flow[str]:
    """Gives the upload's id."""
    _check(folder)
    try:
        body = {"files": (yield partial(_describe, folder))}
        upload = yield from ask(transport, UploadInfo, "POST", "/v1/uploads", json=body, patient=True, protocol=2)
        route = f"/v1/uploads/{upload.id}"
        for name, numbers in upload.missing.items():
            for number in numbers:
                piece = yield partial(_read, folder / name, number * upload.piece_bytes, upload.piece_bytes)
                path = f"{route}/files/{name}/{number}"
                yield from send(transport, "PUT", path, content=piece, headers=_RAW, patient=True)
    except OSError as error:
        raise StorageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    yield from ask(transport, UploadInfo, "POST", f"{route}/finish", patient=True)
    return upload.id


def _check(folder: Path) -> None:
    if not folder.is_dir():
        raise InvalidRequestError(f"{folder} is not a folder. Give the one that PEFT's save_pretrained wrote.")
    for name in NEEDED:
        if not (folder / name).is_file() or not (folder / name).stat().st_size:
            advice = " Save it again with safe_serialization=True." if (folder / "adapter_model.bin").exists() else ""
            raise InvalidRequestError(f"{folder / name} is missing or empty.{advice}")


def _describe(folder: Path) -> dict[str, dict[str, Any]]:
    files = {}
    for path in (folder / name for name in get_args(UploadName) if (folder / name).is_file()):
        with path.open("rb") as file:
            files[path.name] = {"size": path.stat().st_size, "sha256": hashlib.file_digest(file, "sha256").hexdigest()}
    return files


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(size)
