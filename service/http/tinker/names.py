"""Tinker's names for models, training runs and checkpoints, and the records that they stand for."""

import re

from sqlalchemy import Select, case
from sqlalchemy.orm import Session

from pissa_serve.clients.errors import InvalidRequestError, NotFoundError
from pissa_serve.clients.schemas.adapters import Init
from pissa_serve.clients.schemas.checkpoints import Format
from pissa_serve.service.base.principal import Principal
from pissa_serve.service.records.shares import may_read, readable
from pissa_serve.service.records.tables import AdapterRow, CheckpointRow, Record, visible
from pissa_serve.service.records.tinker_tables import RUN_LABEL

PISSA_SUFFIX = ":peft:pissa"
FOLDERS: dict[Format, str] = {"training": "weights", "sampler": "sampler_weights", "peft": "external_weights"}

_RUN = r"session-[0-9a-f]{16}:train:[0-9]{1,10}"
_PATH = re.compile(rf"tinker://([^/]+)/({'|'.join(FOLDERS.values())})/([^/\x00]+)")
_FORMATS = {folder: format for format, folder in FOLDERS.items()}


def split_model(base_model: str) -> tuple[str, Init | None]:
    """The pool's name, and the initialization that a suffix asks for."""
    if base_model.lower().endswith(PISSA_SUFFIX):
        return base_model[: -len(PISSA_SUFFIX)], "pissa"
    return base_model, None


def engine_in(export_name: str) -> str:
    """`save_weights_external` takes no settings, so a name such as `final,engine=vllm` says what is to load it."""
    _, marked, engine = export_name.partition(",engine=")
    return engine if marked else "peft"


def model_name(pool_name: str, init: Init | None) -> str:
    return pool_name + PISSA_SUFFIX * (init == "pissa")


def check_project(principal: Principal, project_id: str | None) -> None:
    if project_id not in (None, principal.tenant):
        raise InvalidRequestError(
            f"A tenant has one project, of its own name. Set project_id or TINKER_PROJECT_ID to {principal.tenant}."
        )


def run_name(session_id: str, number: int | str) -> str:
    """The SDK works this out by itself after a load."""
    return f"{session_id}:train:{number}"


def is_run(name: str) -> bool:
    return re.fullmatch(_RUN, name) is not None


def session_of(run_id: str) -> str:
    return run_id.partition(":")[0]


def tinker_path(run_id: str, format: Format, name: str | None) -> str:
    return f"tinker://{run_id}/{FOLDERS[format]}/{name}"


def runs(principal: Principal, session_id: str = "session-%") -> Select[AdapterRow]:
    named = AdapterRow.name.like(run_name(session_id, "%"))
    return visible(AdapterRow, principal).where(named, AdapterRow.status != "deleted")


def checkpoints(principal: Principal, *run_ids: str) -> Select[CheckpointRow]:
    """Those with a `tinker://` path that the principal may read: of these runs, or of all."""
    # PostgreSQL raises on labels with a NUL, so it must not look into those of other tenants.
    run = case((may_read(CheckpointRow, principal), CheckpointRow.labels[RUN_LABEL].as_string()))
    return readable(CheckpointRow, principal).where(
        run.in_([each for each in run_ids if is_run(each)]) if run_ids else run.is_not(None),
        CheckpointRow.name.is_not(None),
        CheckpointRow.format.in_(FOLDERS),
        CheckpointRow.kept(),
    )


def find_run(session: Session, principal: Principal, run_id: str) -> AdapterRow:
    query = runs(principal).where(AdapterRow.name == run_id)
    row = _own_first(session, principal, AdapterRow, query) if is_run(run_id) else None
    if row is None:
        raise NotFoundError(f"There is no training run {run_id[:100]!r}.")
    return row


def find_checkpoint(session: Session, principal: Principal, path: str) -> CheckpointRow:
    if not (match := _PATH.fullmatch(path)):
        raise InvalidRequestError(f"{path[:300]!r} is not a path of the form tinker://RUN/weights/NAME.")
    query = checkpoints(principal, match[1]).filter_by(format=_FORMATS[match[2]], name=match[3])
    if (row := _own_first(session, principal, CheckpointRow, query)) is None:
        raise NotFoundError(f"There is no checkpoint {path[:300]!r}.")
    return row


def _own_first(session: Session, principal: Principal, table: type[Record], query: Select[Record]) -> Record | None:
    """Names are unique only within a tenant, and the administrator sees all tenants."""
    return session.scalar(query.order_by(table.tenant != principal.tenant, table.number).limit(1))
