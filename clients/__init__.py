"""The light client: schemas, errors, the SDK and the command line. It needs neither torch nor Ray."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pissa_serve.clients.errors import PissaError
    from pissa_serve.clients.schemas.columns import Columns
    from pissa_serve.clients.schemas.training import Datum, Loss
    from pissa_serve.clients.sdk.adapter import Adapter
    from pissa_serve.clients.sdk.client import AsyncClient, Client
    from pissa_serve.clients.sdk.future import Future
    from pissa_serve.clients.sdk.init_job import InitJob
    from pissa_serve.clients.sdk.sampler import Sampler

__all__ = ["Adapter", "AsyncClient", "Client", "Columns", "Datum", "Future", "InitJob", "Loss", "PissaError", "Sampler"]

# Loaded on first use: every rank imports this package for its schemas, and has no need of an HTTP library.
_HOMES = {
    "Adapter": "sdk.adapter",
    "AsyncClient": "sdk.client",
    "Client": "sdk.client",
    "Columns": "schemas.columns",
    "Datum": "schemas.training",
    "Future": "sdk.future",
    "InitJob": "sdk.init_job",
    "Loss": "schemas.training",
    "PissaError": "errors",
    "Sampler": "sdk.sampler",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
