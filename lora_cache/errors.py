"""The errors that `Engine` and the clients raise. Each stands for one gRPC status code."""

from typing import ClassVar


class LoraCacheError(Exception):
    """The base class of these errors. When it is raised directly, the fault is in the server and not in the call."""

    status: ClassVar[str] = "INTERNAL"
    request_id = ""  # A client sets this to the id under which the server knows the call.


class InvalidArgumentError(LoraCacheError):
    """The request, adapter or setting is malformed, unsupported, or can never fit. Do not retry."""

    status = "INVALID_ARGUMENT"


class NotFoundError(LoraCacheError):
    """The model or task id is unknown. If the adapter was evicted, the message says when and why."""

    status = "NOT_FOUND"


class AlreadyExistsError(LoraCacheError):
    """The id or name holds other weights, and `replace` is not set."""

    status = "ALREADY_EXISTS"


class ResourceExhaustedError(LoraCacheError):
    """The queue is full, or pinned entries take up the memory that the call needs. Retry later."""

    status = "RESOURCE_EXHAUSTED"


class TenantLimitError(ResourceExhaustedError):
    """A tenant has reached a limit of its own. It is told of any other lack of room without the figures."""


class UnavailableError(LoraCacheError):
    """The server is starting, shutting down or unreachable."""

    status = "UNAVAILABLE"


class UnauthenticatedError(LoraCacheError):
    """The server requires a key, and the call had none or a wrong one."""

    status = "UNAUTHENTICATED"


class PermissionDeniedError(LoraCacheError):
    """The key is valid, but it does not permit this call."""

    status = "PERMISSION_DENIED"


class DeadlineExceededError(LoraCacheError):
    """The call's timeout passed."""

    status = "DEADLINE_EXCEEDED"


class RequestCancelledError(LoraCacheError):
    """The caller cancelled the request."""

    status = "CANCELLED"


def missing_dependency(error: ModuleNotFoundError) -> str:
    """Explains a failed import of what the engine or the server needs."""
    return (
        f"{error}: this needs the whole of lora-cache (pip install .), of which lora-cache-client has only the clients"
    )


def told_to_tenant(error: LoraCacheError) -> LoraCacheError:
    """Returns the error as a tenant may see it. The figures of a full server are about the other tenants too."""
    if isinstance(error, ResourceExhaustedError) and not isinstance(error, TenantLimitError):
        return ResourceExhaustedError("the server has no room for this now: retry later, or ask its operator")
    return error
