"""Which call each path stands for, who may make it, and how its answers and errors are told."""

import ipaddress
import re
from functools import lru_cache
from typing import Any

from aiohttp import web
from google.protobuf.message_factory import GetMessageClass

from cotile_proto.errors import PermissionDenied, Unavailable, Unsupported, to_failure
from cotile_proto.ipc import descriptors
from cotile_proto.v1.values_pb2 import Failure
from cotiled.config.settings import Settings
from cotiled.front.identity import Identity
from cotiled.front.kserve.adapter import Adapter, noted
from cotiled.front.kserve.descriptions import OPEN_TO_ALL, REFUSED
from cotiled.front.kserve.forms import json
from cotiled.front.kserve.forms.converters import DECODED_IN_PLACE
from cotiled.front.kserve.grpc import SERVICE
from cotiled.front.kserve.http import bodies
from cotiled.front.kserve.http.bodies import Refusal
from cotiled.front.kserve.http.inference import HttpInference
from cotiled.front.kserve.sessions import Sender
from cotiled.front.kserve.tensors import TooLarge
from cotiled.front.server.auth import Authenticator

_GET, _POST = ("GET", "HEAD"), ("POST",)
_MODEL = "/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?"
_ROUTES = [
    (re.compile(f"/v2{path}/?"), methods, call)
    for path, methods, call in (
        (f"{_MODEL}/infer", _POST, "ModelInfer"),
        ("/health/live", _GET, "ServerLive"),
        ("/health/ready", _GET, "ServerReady"),
        ("", _GET, "ServerMetadata"),
        ("/models/stats", _GET, "ModelStatistics"),
        (_MODEL, _GET, "ModelMetadata"),
        (f"{_MODEL}/ready", _GET, "ModelReady"),
        (f"{_MODEL}/config", _GET, "ModelConfig"),
        (f"{_MODEL}/stats", _GET, "ModelStatistics"),
        ("/repository/index", _GET + _POST, "RepositoryIndex"),
        ("/repository/models/[^/]+/load", _POST, "RepositoryModelLoad"),
        ("/repository/models/[^/]+/unload", _POST, "RepositoryModelUnload"),
        ("(?:/models/[^/]+)?/trace/setting", _GET + _POST, "TraceSetting"),
        ("/logging", _GET + _POST, "LogSettings"),
        ("/(?:system|cuda)sharedmemory/.*", _GET + _POST, "SystemSharedMemoryStatus"),
    )
]
_STATUSES = {
    Failure.INVALID_ARGUMENT: 400,
    Failure.INVALID_MODEL: 400,
    Failure.COMPILE_ERROR: 400,
    Failure.PERMISSION_DENIED: 403,
    Failure.NOT_FOUND: 404,
    Failure.POLICY_ERROR: 409,
    Failure.LIMIT_EXCEEDED: 429,
    Failure.UNSUPPORTED: 501,
    Failure.UNAVAILABLE: 503,
    Failure.TIMEOUT: 504,
}
#: The protocol's status for a readiness that is false.
_NOT_READY = 400


class Routes:
    def __init__(self, settings: Settings, auth: Authenticator, adapter: Adapter) -> None:
        self._settings, self._auth, self._adapter = settings, auth, adapter
        self._inference = HttpInference(adapter, settings.max_message)

    async def serve(self, request: web.BaseRequest, *, late: bool) -> web.StreamResponse:
        """`late` says that its connection was made during a drain."""
        try:
            with descriptors.explained():
                return await self._serve(request, late)
        except Exception as error:
            return error_response(noted(error))

    async def _serve(self, request: web.BaseRequest, late: bool) -> web.StreamResponse:
        _keep_pages_out(request, tls=bool(self._settings.tls_cert))
        call, fields = _route(request)
        if call not in OPEN_TO_ALL and not self._auth.accepts(request.headers.get("Authorization", "")):
            why = "the daemon demands its token: send the header `Authorization: Bearer TOKEN`"
            raise Refusal(401, why, {"WWW-Authenticate": "Bearer"})
        if call in REFUSED:
            raise Unsupported(REFUSED[call])
        sender = Sender(Identity(), request.remote or "")
        if call == "ModelInfer":
            self._adapter.check_open()
            if late:  # Or a busy host's new programs would pass for its present caller, and the drain never end.
                raise Unavailable("the daemon is draining, and takes no new clients")
            return await self._inference.serve(request, sender, **fields)
        if call == "RepositoryIndex":
            with self._adapter.charge(sender) as charge:
                body = await bodies.receive(request, self._settings.max_message, charge)
            fields["ready"] = json.parse(body[:DECODED_IN_PLACE] or b"{}").get("ready") is True
        question = GetMessageClass(SERVICE.methods_by_name[call].input_type)(**fields)
        answer = _plain(await getattr(self._adapter.descriptions, call)(question))
        # The REST form has these two without their wrapping.
        document = answer.get("config", answer.get("models", answer))
        return _json_response(200 if answer.get("ready", True) else _NOT_READY, document)


def _keep_pages_out(request: web.BaseRequest, *, tls: bool) -> None:
    """Refuses what a web page has made a browser send, since loopback needs no token.

    A page's request names its origin, or says that it crosses sites. A page that has pointed its own host name at
    this address (DNS rebinding) does neither, but its name is in Host. Under TLS the certificate rules that out.
    """
    host, origin = request.headers.get("Host", ""), request.headers.get("Origin")
    if not (tls or _cannot_be_rebound(host)):
        raise PermissionDenied(f"the Host is {host[:200]!r}; without TLS it must be localhost or an IP address")
    foreign = origin not in (None, f"{request.scheme}://{host}")
    if foreign or request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        raise PermissionDenied("the daemon takes no request from a web page of another origin")


@lru_cache(maxsize=16)
def _cannot_be_rebound(host: str) -> bool:
    """A request with no Host is no browser's."""
    name = re.sub(r":\d*$", "", host).lower()
    try:
        return name in ("", "localhost") or bool(ipaddress.ip_address(name.removeprefix("[").removesuffix("]")))
    except ValueError:
        return False


def _route(request: web.BaseRequest) -> tuple[str, dict[str, Any]]:
    """The call, and the fields of its request that the path gives."""
    path = request.path.encode(errors="replace").decode()
    for pattern, methods, call in _ROUTES:
        if match := pattern.fullmatch(path):
            if request.method not in methods:
                raise Refusal(405, f"{path[:200]!r} takes {' or '.join(methods)}", {"Allow": ", ".join(methods)})
            return call, match.groupdict("")
    raise Refusal(404, f"there is no {path[:200]!r}; see /v2/models/NAME, and POST to /v2/models/NAME/infer")


def _plain(message: Any) -> dict[str, Any]:
    """Every field of a message, for JSON. protobuf's own mapping would make strings of 64-bit numbers."""

    def convert(field: Any, value: Any) -> Any:
        if field.message_type:
            return _plain(value)
        return field.enum_type.values_by_number[value].name if field.enum_type else value

    values = {field: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return {
        field.name: [convert(field, item) for item in value] if field.is_repeated else convert(field, value)
        for field, value in values.items()
    }


def _json_response(status: int, document: object, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, body=json.dumps(document), content_type="application/json", headers=headers)


def error_response(error: Exception) -> web.Response:
    failure = to_failure(error)
    if isinstance(error, Refusal):
        return _json_response(error.status, {"error": failure.message}, error.headers)
    status = 413 if isinstance(error, TooLarge) else _STATUSES.get(failure.code, 500)
    response = _json_response(status, {"error": failure.message})
    if failure.code == Failure.UNAVAILABLE:  # The next connection may reach another daemon.
        response.force_close()
    return response
