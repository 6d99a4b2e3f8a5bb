"""The service as an application in a Serve config, for a cluster on which no `pissa serve` runs."""

from contextlib import ExitStack
from typing import Any

import ray

from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import InvalidRequestError
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.settings import Settings, merge_settings
from pissa_serve.service.hosting.deployment import api_application
from pissa_serve.service.pools.coordinators import HEAD_NODE, NAMESPACE
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords


class DatabaseHolder:
    """Holds the database for as long as this cluster lives. Two clusters on one would both run every pool."""

    def __init__(self) -> None:
        self._held, self._url = ExitStack(), ""

    def take(self, settings: Settings) -> None:
        if (url := settings.database_url.get_secret_value() if settings.database_url else "") != self._url:
            self._held.close()
            self._url = ""
            self._held.enter_context(Database(settings).claim())
            self._url = url


_RemoteHolder: Any = ray.remote(DatabaseHolder)


def cluster_settings(args: dict[str, Any]) -> Settings:
    """The config's `args`, under the PISSA_* variables. Nothing may rest on one machine's disk."""
    settings = merge_settings(args)
    if listening := sorted({"host", "port"} & settings.model_fields_set):
        raise InvalidRequestError(f"In a Serve config, {listening[0]} belongs under http_options.")
    if "drain_seconds" in settings.model_fields_set:
        raise InvalidRequestError("drain_seconds applies only to `pissa serve`. A cluster's pools recover by replay.")
    for name in ("api_key", "database_url", "store"):
        if getattr(settings, name) is None:
            raise InvalidRequestError(f"A Serve config needs {name}: set it in args, or PISSA_{name.upper()}.")
    if Database(settings).engine.dialect.name != "postgresql":
        raise InvalidRequestError("In a Serve config, database_url must name a PostgreSQL database.")
    return settings


def application(args: dict[str, Any]) -> Any:
    """Serve calls this at each deployment, before it replaces the replicas."""
    settings = cluster_settings(args)
    open_store(settings.store_location).check_writable()
    plans = [plan_pool(request) for request in settings.pools]
    options = {"name": "claim", "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    ray.get(_RemoteHolder.options(**options, num_cpus=0, resources=HEAD_NODE).remote().take.remote(settings))
    database = Database(settings)
    database.migrate()
    PoolRecords(database).configure(plans)
    database.engine.dispose()
    return api_application(settings)
