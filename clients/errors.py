"""Every error that the product raises on purpose.

Each carries only its message, so it crosses Ray and HTTP unchanged.
"""

from typing import ClassVar


class PissaError(Exception):
    """The root of all errors. `code` names the kind on the wire and `status` is its HTTP status."""

    code: ClassVar[str] = "error"
    status: ClassVar[int] = 500


class InvalidRequestError(PissaError):
    """A setting or an input cannot be honoured."""

    code = "invalid_request"
    status = 422


class ModelError(InvalidRequestError):
    """A model is unknown, unsupported or damaged."""

    code = "bad_model"


class LayoutError(InvalidRequestError):
    """A parallel layout does not fit the model or the cluster."""

    code = "bad_layout"


class ArtifactError(InvalidRequestError):
    """A manifest, checkpoint or adapter is damaged, too new, or belongs to another base model."""

    code = "bad_artifact"


class AuthenticationError(PissaError):
    """The API key is missing or wrong."""

    code = "unauthenticated"
    status = 401


class ForbiddenError(PissaError):
    """The key is valid, but may not do this."""

    code = "forbidden"
    status = 403


class NotFoundError(PissaError):
    """The thing does not exist, or belongs to somebody else."""

    code = "not_found"
    status = 404


class ConflictError(PissaError):
    """The request contradicts what already exists."""

    code = "conflict"
    status = 409


class TooLargeError(PissaError):
    """The request exceeds a stated limit."""

    code = "too_large"
    status = 413


class TooManyRequestsError(PissaError):
    """A quota is used up for now."""

    code = "too_many_requests"
    status = 429


class QuotaError(TooManyRequestsError):
    """A quota is used up until the tenant deletes something."""

    code = "quota"


class StorageError(PissaError):
    """The object store refused or failed, also after retries."""

    code = "storage"
    status = 502


class UnavailableError(PissaError):
    """The server or a pool cannot be reached at present."""

    code = "unavailable"
    status = 503


class RankError(PissaError):
    """A rank died, hung or failed unexpectedly."""

    code = "rank_failed"


class RankMemoryError(RankError):
    """A rank was refused memory."""

    code = "out_of_memory"


class VerificationError(PissaError):
    """Residual plus adapter does not reproduce the source model."""

    code = "verification_failed"


class JobCancelledError(PissaError):
    """The job or request was cancelled before it finished."""

    code = "cancelled"
    status = 409


class WaitTimeoutError(PissaError, TimeoutError):
    """A client stopped waiting. The work goes on."""

    code = "wait_timeout"


class OutdatedServerError(PissaError):
    """The server is older than the client, and lacks what was asked of it."""

    code = "outdated_server"


def error_from_code(code: str, message: str) -> PissaError:
    """Rebuild an error from its wire form. A code from a newer server gives the root error."""
    kinds = [PissaError]
    for kind in kinds:
        if kind.code == code:
            return kind(message)
        kinds.extend(kind.__subclasses__())
    return PissaError(message)
