"""API keys. Only their hashes are stored."""

import hashlib
import secrets
import time

from pydantic import SecretStr
from sqlalchemy import bindparam, select

from pissa_serve.clients.errors import AuthenticationError, InvalidRequestError
from pissa_serve.clients.schemas.keys import KEY_PREFIX, KeyInfo, NewKey
from pissa_serve.service.base.principal import ADMIN, Principal
from pissa_serve.service.base.recent import Recent
from pissa_serve.service.base.redaction import remember
from pissa_serve.service.records.database import Database, find
from pissa_serve.service.records.tables import KeyRow, new_id, now, visible

TRUSTED_SECONDS = 1.0
"""A replica reads a key's record at most this often."""
_TENANT = select(KeyRow.tenant).where(KeyRow.digest == bindparam("digest"), KeyRow.revoked.is_(None))


def new_secret() -> str:
    return KEY_PREFIX + secrets.token_urlsafe(32)


def _digest(key: str) -> str:
    """A plain hash is enough: a key has 256 random bits, so there is nothing to guess."""
    return hashlib.sha256(key.encode()).hexdigest()


def _info(row: KeyRow) -> KeyInfo:
    return KeyInfo.model_validate(row, from_attributes=True)


class Keys:
    def __init__(self, database: Database, administrator: SecretStr) -> None:
        self._database = database
        remember(administrator.get_secret_value())
        self._administrator = _digest(administrator.get_secret_value())
        self._trusted = Recent[Principal](TRUSTED_SECONDS, 2**16)

    def recall(self, key: str) -> Principal | None:
        """The key's principal, if that is known without the database."""
        digest = _digest(key)
        return Principal(ADMIN) if secrets.compare_digest(digest, self._administrator) else self._trusted.get(digest)

    def authenticate(self, key: str) -> Principal:
        if principal := self.recall(key):
            return principal
        digest, before = _digest(key), time.monotonic()
        with self._database.connection() as connection:
            tenant = connection.scalar(_TENANT, {"digest": digest})
        if tenant is None:
            raise AuthenticationError("The API key is wrong or has been revoked.")
        self._trusted.put(digest, principal := Principal(tenant), since=before)
        return principal

    def create(self, tenant: str) -> NewKey:
        if tenant == ADMIN:
            raise InvalidRequestError(f"The name {ADMIN} is the administrator's. Choose another.")
        secret = new_secret()
        with self._database.transaction() as session:
            session.add(row := KeyRow(id=new_id("key"), tenant=tenant, digest=_digest(secret), revoked=None))
        return NewKey(**_info(row).model_dump(), key=secret)

    def list(self, principal: Principal) -> tuple[KeyInfo, ...]:
        with self._database.transaction() as session:
            return tuple(map(_info, session.scalars(visible(KeyRow, principal).order_by(KeyRow.number))))

    def revoke(self, principal: Principal, key_id: str) -> KeyInfo:
        """Returns only when no replica trusts the key any longer."""
        with self._database.transaction() as session:
            row = find(session, KeyRow, principal, key_id, "key")
            row.revoked = row.revoked or now()
        time.sleep(TRUSTED_SECONDS)
        return _info(row)
