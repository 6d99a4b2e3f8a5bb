"""Takes secrets out of text that tenants or log readers will see."""

import functools
import os
import re
import time

_SECRET_NAME = re.compile(r"SECRET|TOKEN$|PASSWORD|API_KEY|ACCESS_KEY", re.IGNORECASE)
_SECRET_SHAPE = re.compile(
    r"\btml-[\w-]{32,}"
    r"|\bhf_[A-Za-z0-9]{30,}"
    r"|(?<=://)[^/\s:@]*:[^/\s]*(?=@)"  # a URL's user and password
    r"|(?:(?<=Signature=)|(?<=Credential=)|(?<=Security-Token=))[^&\s]+"  # a signed URL
)
MIN_SECRET_LENGTH = 8  # shorter values are switches and sizes, and would blank out ordinary words
_remembered: set[str] = set()


def remember(secret: str) -> None:
    """Make this process redact a secret that is not in its environment."""
    _remembered.add(secret)


def redact(text: str) -> str:
    names = _secret_names(len(os.environ), int(time.monotonic()))
    secrets = _remembered | {os.environ.get(name, "") for name in names}
    for secret in sorted(secrets, key=len, reverse=True):  # one may be a part of another
        if len(secret) >= MIN_SECRET_LENGTH:
            text = text.replace(secret, "***")
    return _SECRET_SHAPE.sub("***", text)


@functools.lru_cache(1)
def _secret_names(variables: int, second: int) -> set[str]:
    """The environment is searched again only when these change, since each request's log line comes here."""
    return {name for name in os.environ if _SECRET_NAME.search(name)}
