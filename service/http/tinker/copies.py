"""Copies Tinker's checkpoints. A copy is a second record of the same files."""

import hashlib
from datetime import timedelta

from sqlalchemy import select

from pissa_serve.service.base.principal import Principal
from pissa_serve.service.http.context import Services
from pissa_serve.service.http.tinker import names
from pissa_serve.service.http.tinker.bodies import CopyWeights
from pissa_serve.service.operations.origins import pin
from pissa_serve.service.records import quotas
from pissa_serve.service.records.tables import CheckpointRow, now
from pissa_serve.service.records.tinker_tables import RUN_LABEL

_KEPT = ("pool", "name", "settings", "init", "dtype", "expert_dtype", "step", "size", "format", "optimizer")


def copy_checkpoint(server: Services, principal: Principal, body: CopyWeights, key: str) -> str:
    """Gives the copy's path. Its ids come from the idempotency key, so that a repeat finds it."""
    names.check_project(principal, body.destination_project_id)
    drawn = hashlib.sha256(f"{principal.tenant} {key} {body.source_path}".encode()).hexdigest()
    copy_id, run = f"checkpoint-{drawn[:16]}", names.run_name(f"session-{drawn[16:32]}", 0)
    with server.database.locked(principal.tenant) as session:
        if first := session.scalar(select(CheckpointRow).filter_by(id=copy_id, tenant=principal.tenant)):
            return names.tinker_path(run, first.format, first.name)
        source = names.find_checkpoint(session, principal, body.source_path)
        pin(session, source.location)
        quotas.check_storage(session, server.settings, principal.tenant, source.size)
        copy = CheckpointRow(**{name: getattr(source, name) for name in (*_KEPT, "location", "files")})
        copy.id, copy.tenant, copy.adapter = copy_id, principal.tenant, f"adapter-{drawn[32:48]}"
        copy.labels, copy.renewed = source.labels | {RUN_LABEL: run}, False
        copy.expires = now() + timedelta(seconds=body.ttl_seconds) if body.ttl_seconds else None
        session.add(copy)
    return names.tinker_path(run, copy.format, copy.name)
