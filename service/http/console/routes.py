"""The web console's files. They hold no data, so they need no key: the page asks for one and calls the API."""

from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import FileResponse

from pissa_serve.service.http.addresses import own_path

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}
FILES = {f"/console/{path.relative_to(_FOLDER)}": path for path in _FOLDER.rglob("*") if path.suffix in _TYPES}
FILES["/"] = FILES.pop("/console/index.html")


async def get_console_file(request: Request) -> FileResponse:
    path = FILES[own_path(request.scope)]
    return FileResponse(path, headers=_HEADERS, media_type=_TYPES[path.suffix])


router = APIRouter(include_in_schema=False)
for _route in FILES:
    router.add_api_route(_route, get_console_file)
