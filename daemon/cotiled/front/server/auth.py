"""Who is behind a gRPC call, and how its errors are told."""

import hmac
import os
from typing import Any, NoReturn, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from cotile_proto.errors import InvalidArgument, PermissionDenied, to_failure
from cotile_proto.v1.values_pb2 import Failure
from cotiled.config import load
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.sessions.session import Session, Sessions

Context = grpc.aio.ServicerContext[Any, Any]
M = TypeVar("M", bound=Message)

_CODES = {
    Failure.INVALID_ARGUMENT: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.INVALID_MODEL: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.COMPILE_ERROR: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Failure.UNSUPPORTED: grpc.StatusCode.UNIMPLEMENTED,
    Failure.PERMISSION_DENIED: grpc.StatusCode.PERMISSION_DENIED,
    Failure.POLICY_ERROR: grpc.StatusCode.FAILED_PRECONDITION,
    Failure.LIMIT_EXCEEDED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.CANCELLED: grpc.StatusCode.CANCELLED,
    Failure.TIMEOUT: grpc.StatusCode.DEADLINE_EXCEEDED,
    Failure.DEVICE_LOST: grpc.StatusCode.ABORTED,
    Failure.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
}


async def abort(context: Context, error: BaseException) -> NoReturn:
    failure = to_failure(error)
    # It travels percent-encoded in a header, and clients refuse headers of more than 8 KiB.
    details = failure.message.encode()[:2000].decode(errors="ignore")
    await context.abort(_CODES.get(failure.code, grpc.StatusCode.INTERNAL), details)
    raise AssertionError


def parse(kind: type[M], message: bytes) -> M:
    """Parses a request. Left to itself, gRPC would answer UNKNOWN and print a traceback."""
    try:
        return kind.FromString(message)
    except DecodeError:
        raise InvalidArgument(f"that was no {kind.__name__}") from None


class Authenticator:
    def __init__(self, settings: LiveSettings, sessions: Sessions) -> None:
        self._settings, self._sessions = settings, sessions
        private = not settings.now.socket_mode & 0o077
        self._local, self._guest = Identity(os.geteuid() if private else None), Identity(None)
        self.read_token()

    def read_token(self) -> None:
        path = self._settings.now.token_file
        self._token = f"Bearer {load.read_token(path)}".encode() if path else b""

    def accepts(self, authorization: str) -> bool:
        """Whether a caller on TCP may come in with this header."""
        return not self._token or hmac.compare_digest(authorization.encode(errors="surrogateescape"), self._token)

    def identify(self, context: Context) -> tuple[Identity, Session | None]:
        """The caller, and the attached client that it acts for, if any."""
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        local = context.peer().startswith("unix:")
        if not (local or self.accepts(metadata.get("authorization", ""))):
            raise PermissionDenied("the daemon demands its token on TCP: pass token=, or set COTILE_TOKEN")
        if key := metadata.get("cotile-client") or metadata.get("cotile-identity"):
            if not (session := self._sessions.by_key.get(key)):
                raise PermissionDenied("that key is no connected client's")
            return session.identity, session if "cotile-client" in metadata else None
        return self._local if local else self._guest, None
