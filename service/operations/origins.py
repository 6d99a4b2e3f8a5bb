"""Finds the stored weights that a request names, if the principal may read them."""

import re

from pissa_serve.clients.errors import ConflictError, InvalidRequestError
from pissa_serve.clients.schemas.adapters import Origin
from pissa_serve.service.base.access import Access
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.base.settings import Settings
from pissa_serve.service.operations.checkpoints import kept_checkpoint
from pissa_serve.service.records.database import Database
from pissa_serve.service.records.jobs import find_job
from pissa_serve.service.records.payloads import Source

_CHECKPOINT_ID = re.compile(r"checkpoint-[0-9a-f]{16}")


def locate(settings: Settings, database: Database, principal: Principal, origin: Origin) -> Source:
    location, peft = origin.checkpoint or origin.peft, origin.peft is not None
    with database.transaction() as session:
        if origin.job:
            job = find_job(session, principal, origin.job)
            if job.files is None:
                raise ConflictError(f"Job {job.id} has no checkpoint: its status is {job.status}.")
            location = f"{job.request['output']}/checkpoint"
        elif location and _CHECKPOINT_ID.fullmatch(location):
            row = kept_checkpoint(session, principal, location)
            if row.format == "merged":
                raise InvalidRequestError(f"{row.id} is a merged model, not an adapter. Start a pool on it.")
            if row.format == "peft" and origin.optimizer:
                raise InvalidRequestError(f"{row.id} is an export, which has no optimizer state.")
            location, peft = row.location, row.format == "peft"
    if location is None:
        return Source()
    return Source(location=Access(settings, principal).readable(location), peft=peft, optimizer=origin.optimizer)
