"""Tenants' API keys."""

from datetime import datetime
from typing import Annotated

from pydantic import Field, StringConstraints

from pissa_serve.clients.schemas.base import Answer, Schema

KEY_PREFIX = "tml-"  # the Tinker SDK refuses any other
KEY_PATTERN = r"^[!-~]{1,256}$"
Tenant = Annotated[str, StringConstraints(pattern=r"^[a-z0-9][a-z0-9_-]{0,62}$")]
"""It becomes a folder's name, also where letter case is ignored."""


class KeyRequest(Schema):
    tenant: Tenant = Field(description="Who will own what the key creates. A tenant may have many keys.")


class KeyInfo(Answer):
    id: str
    tenant: str
    created: datetime
    revoked: datetime | None


class NewKey(KeyInfo):
    key: str = Field(repr=False, description="The secret. It is shown only this once.")


class KeyList(Answer):
    keys: tuple[KeyInfo, ...]
