"""Streams an object, or one range of it, from a store."""

import re

from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from pissa_serve.actors.storage.store import CHUNK_BYTES, ObjectStore


def byte_range(header: str, size: int) -> range | None:
    """The bytes that a Range header asks for. None means the whole object, as HTTP has it for forms not served."""
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", header.strip().lower())
    if not match or not any(match.groups()):
        return None
    first, last = match.groups()
    if not first:
        return range(max(0, size - int(last)), size)
    return range(int(first), min(size, int(last) + 1) if last else size)


def object_response(store: ObjectStore, key: str, range_header: str) -> StreamingResponse:
    size = store.size(key)
    asked = byte_range(range_header, size)
    span = range(size) if asked is None else asked
    headers = {"Accept-Ranges": "bytes", "Content-Length": str(len(span))}
    if asked is not None:
        if not span:
            raise HTTPException(416, f"{key} has {size:,} bytes.", {"Content-Range": f"bytes */{size}"})
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{size}"
    chunks = (store.read_range(key, start, min(CHUNK_BYTES, span.stop - start)) for start in span[::CHUNK_BYTES])
    return StreamingResponse(chunks, 200 if asked is None else 206, headers, "application/octet-stream")
