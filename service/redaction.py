"""Takes secrets out of text that tenants or log readers will see."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|TOKEN$|PASSWORD|API_KEY|ACCESS_KEY", re.IGNORECASE)
_SECRET_SHAPE = re.compile(
    r"\btml-[\w-]{32,}"
    r"|\bhf_[A-Za-z0-9]{30,}"
    r"|(?<=://)[^/\s:@]*:[^/\s]*(?=@)"  # a URL's user and password
    r"|(?:(?<=Signature=)|(?<=Credential=)|(?<=Security-Token=))[^&\s]+"  # a signed URL
)
MIN_SECRET_LENGTH = 8  # shorter values are switches and sizes, and would blank out ordinary words


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= MIN_SECRET_LENGTH and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _SECRET_SHAPE.sub("***", text)
