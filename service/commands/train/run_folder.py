"""The output folder, and the record in it by which the same command continues a run."""

import hashlib
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, ValidationError, model_validator

from pissa_serve.clients.errors import ArtifactError, ConflictError, StorageError

RECORD, LOCK, SERVER = "training.json", ".lock", ".server"
DIGESTS = ("training data", "evaluation data")


class Record(BaseModel):
    version: Literal[2] = 2
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    started: datetime = Field(default_factory=datetime.now)
    settings: dict[str, Any] = {}
    adapter: str | None = Field(None, description="Its id on the server. Until there is one, settings may change.")
    evaluations: dict[int, float] = Field({}, description="Held-out loss per trained token or pair, by step.")
    export: Literal["peft", "merged"] | None = Field(None, description="What the folder holds, or has begun to.")
    kept: bool = Field(False, description="Whether the adapter stays on the server.")
    finished: bool = False

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, stored: Any) -> Any:
        """Version 1 always exported a PEFT adapter, and kept none."""
        if isinstance(stored, dict) and stored.get("version") == 1:
            return stored | {"version": 2, "export": "peft" if stored.get("finished") else None}
        return stored


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.server_data = path, path / SERVER
        try:
            self.record = Record.model_validate_json((path / RECORD).read_text("utf-8-sig", "replace"))
        except FileNotFoundError:
            self.record = Record()
        except ValidationError:
            raise ArtifactError(f"{path / RECORD} is damaged, or was written by a newer release.") from None

    @property
    def adapter_name(self) -> str:
        """Finds the adapter of a command that was killed before it learnt the id."""
        digest = hashlib.sha256(json.dumps([self.record.id, self.record.settings], sort_keys=True).encode())
        return f"train-{digest.hexdigest()[:24]}"

    def agree(self, settings: dict[str, Any]) -> None:
        """Take these as the run's settings, unless it has begun with others."""
        if self.record.adapter is None:
            self.update(settings=settings)
            return
        before = self.record.settings
        if changed := [name for name in settings | before if before.get(name) != settings.get(name)]:
            differences = "; ".join(
                f"the {name} has other tokens"
                if name in DIGESTS
                else f"{name} was {json.dumps(before.get(name))}, not {json.dumps(settings.get(name))}"
                for name in changed
            )
            advice = "Repeat its command, or choose another --output."
            if set(changed) <= set(DIGESTS):
                advice += " If an earlier release began it and did not read a column, give --ignore-column."
            raise ConflictError(f"{self.path} holds another run: {differences}. {advice}")

    def update(self, **values: Any) -> None:
        self.record = self.record.model_copy(update=values)
        unfinished = self.path / f".{RECORD}.partial"
        with writing(self.path):
            with unfinished.open("w", encoding="utf-8") as file:
                print(self.record.model_dump_json(indent=2), file=file, flush=True)
                os.fsync(file.fileno())
            unfinished.replace(self.path / RECORD)


@contextmanager
def claim_folder(path: Path) -> Iterator[RunFolder]:
    """Hold a folder that is new or a run's. The kernel lets go when the process ends, however it does."""
    with ExitStack() as stack:
        with writing(path):
            path.mkdir(parents=True, exist_ok=True)
            names = {entry.name for entry in path.iterdir()}
            if RECORD not in names and any(name == SERVER or not name.startswith(".") for name in names):
                raise ConflictError(f"{path} holds other files. Choose a new or empty --output.")
            try:
                stack.enter_context(FileLock(path / LOCK, timeout=0))
            except Timeout:
                raise ConflictError(f"Another pissa train is writing to {path}.") from None
            folder = RunFolder(path)
        yield folder


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"Cannot write to {path}: {error.strerror}.") from None
