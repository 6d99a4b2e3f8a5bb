"""What lets tenants work together, and differ. A change here needs a migration."""

from datetime import datetime
from typing import Any

from sqlalchemy import BigInteger, String, UniqueConstraint
from sqlalchemy.orm import Mapped, mapped_column

from pissa_serve.service.records.tables import Base, Owned


class TenantRow(Base):
    """Only a tenant whose limits have been changed has one."""

    __tablename__ = "tenants"

    name: Mapped[str] = mapped_column(String(64), primary_key=True)
    limits: Mapped[dict[str, Any]]
    """The fields of a TenantChange that are set."""


class ShareRow(Owned):
    """Lets another tenant read a checkpoint or an init job."""

    __tablename__ = "shares"
    __table_args__ = (UniqueConstraint("record", "reader"),)

    record: Mapped[str] = mapped_column(String(64))
    reader: Mapped[str] = mapped_column(String(64))


class UploadRow(Owned):
    """Its pieces are known only from the store."""

    __tablename__ = "uploads"

    digest: Mapped[str] = mapped_column(String(64))
    """Of `files`, by which a second attempt finds the first."""
    location: Mapped[str]
    files: Mapped[dict[str, Any]]
    size: Mapped[int] = mapped_column(BigInteger)
    piece_bytes: Mapped[int]
    complete: Mapped[bool] = mapped_column(default=False)
    expires: Mapped[datetime]
