"""Errors from which a pool learns what became of a request, or whether to try it again. Clients see their parents."""

from pissa_serve.clients.errors import ArtifactError, InvalidRequestError, StorageError


class GradientDroppedError(InvalidRequestError):
    """The one refusal that changes an adapter."""


class NoRoomError(InvalidRequestError):
    """A setting of the pool is too small for it."""


class OtherBaseError(ArtifactError):
    """The pool runs other weights than those that it was made for."""


class StorageRefusedError(StorageError):
    """The store has answered, and will answer the same until somebody changes it."""
