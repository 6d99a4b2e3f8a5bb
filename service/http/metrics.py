"""/metrics. Any key may read it, so a scraper needs no more than a tenant's."""

from fastapi import APIRouter, Response
from prometheus_client import generate_latest

from pissa_serve.service.http.context import Server

router = APIRouter(include_in_schema=False)


@router.get("/metrics")
def get_metrics(server: Server) -> Response:
    return Response(generate_latest(server.metrics), media_type="text/plain; version=0.0.4")
