"""The base of the messages by which ranks are called."""

from typing import Generic, TypeVar

Result = TypeVar("Result")


class RankCall(Generic[Result]):
    """Every rank gets every call, in the same order, in its worker's `handle`."""
