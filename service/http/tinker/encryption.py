"""Encrypts a download with age, which tinker-cookbook insists on."""

import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

import pyrage

from pissa_serve.actors.storage.store import CHUNK_BYTES, ObjectStore
from pissa_serve.clients.errors import InvalidRequestError

SUFFIX = ".age"


def parse_recipients(texts: Iterable[str]) -> list[Any]:
    """The refusal leaves the text out, since it may be a secret key given by mistake."""
    try:
        return [(pyrage.ssh if text.startswith("ssh-") else pyrage.x25519).Recipient.from_str(text) for text in texts]
    except pyrage.RecipientError:
        raise InvalidRequestError("age_encryption_recipients must be age1… or SSH public keys.") from None


def encrypted(store: ObjectStore, key: str, recipients: Iterable[str]) -> tuple[int, Iterator[bytes]]:
    """The ciphertext's size and chunks. It waits in a nameless file, since pyrage writes all of it in one call."""
    sealed = tempfile.TemporaryFile()  # noqa: SIM115 (the chunks' generator closes it)
    with tempfile.TemporaryFile() as plain:
        plain.writelines(store.stream(key))
        plain.seek(0)
        pyrage.encrypt_io(plain, sealed, parse_recipients(recipients))
    size = sealed.tell()
    sealed.seek(0)

    def chunks() -> Iterator[bytes]:
        with sealed:
            while chunk := sealed.read(CHUNK_BYTES):
                yield chunk

    return size, chunks()
