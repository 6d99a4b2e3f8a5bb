"""The service as an application in a Serve config, for a cluster on which no `pissa serve` runs."""

import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from pissa_serve.actors.launch.ray_internals import check_ray
from pissa_serve.actors.storage.store import open_store
from pissa_serve.clients.errors import ConflictError, InvalidRequestError, PissaError, StorageError, UnavailableError
from pissa_serve.service.base.logs import logger
from pissa_serve.service.base.pool_plan import plan_pool
from pissa_serve.service.base.redaction import redact
from pissa_serve.service.base.settings import Settings, merge_settings
from pissa_serve.service.hosting.deployment import api_application
from pissa_serve.service.hosting.ownership import owning
from pissa_serve.service.pools.coordinators import HEAD_NODE, NAMESPACE, drain
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.pools import PoolRecords

RETRY_SECONDS = 5
PASSING = (UnavailableError, StorageError, ConflictError)


class DatabaseHolder:
    """Holds the database and the store for as long as this cluster lives. Two clusters would both run every pool."""

    def __init__(self) -> None:
        self._held = ExitStack()
        self._places: object = None

    def take(self, settings: Settings) -> PissaError | None:
        if (places := (settings.database_url, settings.store)) != self._places:
            self._held.close()
            self._places, cluster = None, str(ray.get_runtime_context().get_session_name())
            try:
                self._held.enter_context(owning(settings, Database(settings), cluster, partial(self._stop, settings)))
            except PissaError as error:
                return error
            self._places = places
        return None

    def _stop(self, settings: Settings, error: ConflictError) -> None:
        from ray import serve

        logger.error("%s This cluster stops serving.", error)
        self._places = None
        serve.shutdown()
        drain(PoolRecords(Database(settings)).all(), 0)
        self._held.close()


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
    """Serve calls this at each deployment, before it replaces the replicas.

    It never calls it again for the same config. So this waits for whatever may only be late, such as the database.
    """
    settings = cluster_settings(args)
    check_ray()
    while True:
        try:
            _prepare(settings)
        except PASSING as error:
            print(f"The service waits to be deployed: {redact(str(error))}", file=sys.stderr, flush=True)
            time.sleep(RETRY_SECONDS)
        else:
            return api_application(settings)


def _prepare(settings: Settings) -> None:
    open_store(settings.store_location).check_writable()
    plans = [plan_pool(request) for request in settings.pools]
    options = {"name": "claim", "namespace": NAMESPACE, "lifetime": "detached", "get_if_exists": True}
    holder = _RemoteHolder.options(**options, num_cpus=0, resources=HEAD_NODE).remote()
    try:
        if refusal := ray.get(holder.take.remote(settings)):
            raise refusal
    except RayError as error:  # as when the database goes away in the middle
        raise UnavailableError(str(error)) from error
    database = Database(settings)
    try:
        with database.opening():
            PoolRecords(database).configure(plans)
    finally:
        database.engine.dispose()
