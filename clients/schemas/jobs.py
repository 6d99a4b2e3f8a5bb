"""An init job as the server knows it."""

from datetime import datetime
from typing import Any, Literal

from pydantic import Field

from pissa_serve.clients.schemas.base import Answer
from pissa_serve.clients.schemas.init import Progress
from pissa_serve.clients.schemas.problems import Problem

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[JobStatus, ...] = ("queued", "running")
MAX_PAGE = 200


class JobInfo(Answer):
    id: str
    status: JobStatus
    tenant: str
    model: str
    rank: int
    output: str = Field(description="Where the artifact is published.")
    progress: Progress | None = Field(description="Set while the job runs.")
    error: Problem | None = Field(description="Set when the job has failed.")
    attempts: int = Field(description="How often the job was started.")
    created: datetime
    started: datetime | None
    finished: datetime | None
    settings: dict[str, Any] = Field({}, description="The request's fields. Those that it left out are at defaults.")
    cancel_requested: bool = Field(False, description="It was asked to stop while it ran, which takes some seconds.")


class JobPage(Answer):
    jobs: tuple[JobInfo, ...] = Field(description="Newest first.")
    next: str | None = Field(description="Pass it as `after` for the next page; null on the last.")
