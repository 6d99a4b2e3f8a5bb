"""Refuse tokens that a model does not have. No torch."""

from collections.abc import Sequence

from pissa_serve.clients.errors import InvalidRequestError


def check_ids(what: str, ids: Sequence[int], vocab_size: int) -> None:
    if ids and max(ids) >= vocab_size:
        raise InvalidRequestError(f"{what} has the token {max(ids)}, but the vocabulary ends at {vocab_size - 1}.")
