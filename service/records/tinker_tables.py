"""What Tinker's protocol needs beyond adapters, requests and checkpoints. A change here needs a migration."""

from datetime import datetime
from typing import Any

from sqlalchemy import String
from sqlalchemy.orm import Mapped, mapped_column

from pissa_serve.service.records.tables import Owned, now

OWN_LABELS = "tinker."
RUN_LABEL = f"{OWN_LABELS}run"
"""A checkpoint's run, whose name it needs for its path also once the adapter is deleted."""
RECIPIENTS_LABEL = f"{OWN_LABELS}age_recipients"


class SessionRow(Owned):
    """One `ServiceClient`. Its training runs are the adapters whose names begin with its id."""

    __tablename__ = "tinker_sessions"

    labels: Mapped[dict[str, Any]]
    """The user's metadata."""
    display_name: Mapped[str | None]
    heard: Mapped[datetime] = mapped_column(default=now, index=True)
    live: Mapped[bool] = mapped_column(default=True, index=True)
    """False once its adapters have been released."""
    finished: Mapped[bool] = mapped_column(default=False)


class SamplerRow(Owned):
    """One `SamplingClient`."""

    __tablename__ = "tinker_samplers"

    session: Mapped[str] = mapped_column(String(64), index=True)
    model: Mapped[str]
    """A pool's name, with the suffix for PiSSA where that applies."""
    checkpoint: Mapped[str | None] = mapped_column(String(64))
    """Its id. For in-flight weights, `ADAPTER@SEQ`: the save that they are no older than."""
    path: Mapped[str | None]
    """The checkpoint's `tinker://` path, if it has a name."""


class LinkRow(Owned):
    """Lets anybody download one file. Its id is the SHA-256 of the secret in the URL."""

    __tablename__ = "tinker_links"

    checkpoint: Mapped[str] = mapped_column(String(64))
    path: Mapped[str]
    expires: Mapped[datetime] = mapped_column(index=True)
