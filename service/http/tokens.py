"""Tinker's SDK learns who its user is only from a JWT, which it then sends in the place of the key.

Ours has the key itself where a signature would be. The server reads nothing else of it, so it ends with its key.
"""

import base64
import json
import time

LIFETIME_SECONDS = 30 * 86_400
"""Only says when the SDK asks for the next."""


def _part(fields: dict[str, object]) -> str:
    return base64.urlsafe_b64encode(json.dumps(fields).encode()).decode().rstrip("=")


_HEADER = _part({"alg": "none", "typ": "JWT"})


def token_for(tenant: str, key: str) -> str:
    moment = int(time.time())
    claims = {"sub": f"pissa:tenant:{tenant}", "org_id": tenant, "iat": moment, "exp": moment + LIFETIME_SECONDS}
    return f"{_HEADER}.{_part(claims)}.{key}"


def key_of(credential: str) -> str:
    """A plain key is given back."""
    return credential.split(".", 2)[-1] if credential.startswith(f"{_HEADER}.") else credential
