"""The errors of both sides. The daemon raises them, and the SDK raises the same class again.

Error
├── InvalidArgument    an input, option or handle is wrong (also a ValueError)
├── InvalidModel       the file is no usable model or program
├── CompileError       the compiler refused it
├── NotFound           no such device, named model or file
├── Unsupported        the device or cotile cannot do that
├── PermissionDenied
├── PolicyError        a safety policy forbids it, or one that was asked for is off
├── LimitExceeded      the message names the setting
├── RunFailed          the engine failed on this request
├── DependencyFailed   work that this depends on failed
├── Cancelled
├── Timeout            (also a TimeoutError)
├── DeviceLost         the worker was replaced, and what lived on the device is gone
├── Unavailable        the daemon cannot be reached (also a ConnectionError)
└── StorageError       the cache, the model store or an output folder cannot be written
"""

from typing import ClassVar

from cotile_proto.v1.values_pb2 import Failure

_LONGEST_MESSAGE = 16_000


class Error(Exception):
    """The base of every error that cotile raises."""

    code: ClassVar["Failure.Code.ValueType"] = Failure.INTERNAL


class InvalidArgument(Error, ValueError):
    code = Failure.INVALID_ARGUMENT


class InvalidModel(Error):
    code = Failure.INVALID_MODEL


class CompileError(Error):
    code = Failure.COMPILE_ERROR


class NotFound(Error):
    code = Failure.NOT_FOUND


class Unsupported(Error):
    code = Failure.UNSUPPORTED


class PermissionDenied(Error):
    code = Failure.PERMISSION_DENIED


class PolicyError(Error):
    code = Failure.POLICY_ERROR


class LimitExceeded(Error):
    code = Failure.LIMIT_EXCEEDED


class RunFailed(Error):
    code = Failure.RUN_FAILED


class DependencyFailed(Error):
    code = Failure.DEPENDENCY_FAILED

    @classmethod
    def because(cls, cause: Error) -> "DependencyFailed":
        if isinstance(cause, DependencyFailed):
            return cause
        return cls(f"work that this depends on failed: {type(cause).__name__}: {cause}")


class Cancelled(Error):
    code = Failure.CANCELLED


class Timeout(Error, TimeoutError):
    code = Failure.TIMEOUT


class DeviceLost(Error):
    code = Failure.DEVICE_LOST


class Unavailable(Error, ConnectionError):
    code = Failure.UNAVAILABLE


class StorageError(Error):
    code = Failure.STORAGE_ERROR


_BY_CODE = {kind.code: kind for kind in Error.__subclasses__()}


def to_failure(error: BaseException) -> Failure:
    if not isinstance(error, Error):
        error = Error(f"internal error ({type(error).__name__}); the daemon's log has the details")
    message = str(error)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    return Failure(code=error.code, message=message)


def from_failure(failure: Failure) -> Error:
    """Makes the error that a Failure stands for. A code from a newer daemon becomes a plain Error."""
    return _BY_CODE.get(failure.code, Error)(failure.message)
