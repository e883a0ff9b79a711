"""gRPC's health service.

Not the library's: there a watcher that leaves deafens the others, and one that does not read holds up a stop.
"""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from cotile_proto.errors import Error, NotFound
from cotiled.front.server.auth import Context, abort, parse

SERVICE = DESCRIPTOR.services_by_name["Health"]


class Health:
    def __init__(self, services: Iterable[str]) -> None:
        self._serving = dict.fromkeys(("", *services), False)
        self._changed = asyncio.Event()
        self._stopping = False

    def handler(self) -> grpc.GenericRpcHandler:
        handlers: dict[str, Any] = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch),
        }
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    def serve(self, *services: str) -> None:
        if not self._stopping:
            self._set(services, True)

    def stop(self) -> None:
        """Reports NOT_SERVING for good. Each watcher is told, and its call ends."""
        self._stopping = True
        self._set(self._serving, False)

    def _set(self, services: Iterable[str], serving: bool) -> None:
        self._serving |= dict.fromkeys(services, serving)
        self._changed.set()
        self._changed = asyncio.Event()

    def _answer(self, service: str) -> bytes:
        status = {True: "SERVING", False: "NOT_SERVING", None: "SERVICE_UNKNOWN"}[self._serving.get(service)]
        answer: bytes = HealthCheckResponse(status=status).SerializeToString()
        return answer

    async def _check(self, message: bytes, context: Context) -> bytes:
        if (service := await _service(message, context)) not in self._serving:
            await abort(context, NotFound("the daemon has no such service"))
        return self._answer(service)

    async def _watch(self, message: bytes, context: Context) -> None:
        service, told = await _service(message, context), b""
        with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The watcher has gone.
            while True:
                if (answer := self._answer(service)) != told:
                    await context.write(told := answer)
                elif self._stopping:
                    return
                else:
                    await self._changed.wait()


async def _service(message: bytes, context: Context) -> str:
    try:
        return str(parse(HealthCheckRequest, message).service)
    except Error as error:
        await abort(context, error)
