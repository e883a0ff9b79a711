"""The gRPC service: who may call, and a request's way from the call to a worker and back."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from cotile_proto.errors import Error, Timeout, Unavailable, Unsupported, to_failure
from cotile_proto.v1 import inference_pb2
from cotile_proto.v1.inference_pb2 import ModelInferRequest, ModelInferResponse, ModelStreamInferResponse
from cotiled.config.settings import LiveSettings
from cotiled.front.identity import Identity
from cotiled.front.kserve import tensors
from cotiled.front.kserve.descriptions import Descriptions
from cotiled.front.kserve.sessions import Callers
from cotiled.front.lifecycle import STOPPING, Lifecycle
from cotiled.front.server.auth import Authenticator, Context, abort, parse
from cotiled.front.tasks import spawn
from cotiled.logs import log

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]

#: Probes carry no token, and these tell no more than the health service does.
_OPEN_TO_ALL = ("ServerLive", "ServerReady")
_REFUSED = {
    "RepositoryModelLoad": "the daemon opens no path for a client; use `cotile load FILE --name NAME`, or the SDK",
    "RepositoryModelUnload": "use `cotile unload NAME`, or the SDK's client.unload",
    "TraceSetting": "cotile has no tracing; see `cotile top`, and its setting metrics_listen",
    "LogSettings": "change log_level in the daemon's configuration, and reload it",
} | {
    f"{kind}SharedMemory{deed}": tensors.NO_SHARED_MEMORY
    for kind in ("System", "Cuda")
    for deed in ("Status", "Register", "Unregister")
}
#: How many of a stream's requests may be running, or waiting to be written.
_WINDOW = 32


class InferenceService:
    name = SERVICE.full_name

    def __init__(
        self,
        settings: LiveSettings,
        lifecycle: Lifecycle,
        auth: Authenticator,
        callers: Callers,
        descriptions: Descriptions,
    ) -> None:
        self._settings, self._lifecycle, self._auth = settings, lifecycle, auth
        self._callers, self._descriptions = callers, descriptions
        self._closed = False
        #: For each stream, the task that reads it and the one that writes it.
        self._streams: dict[asyncio.Task[None], asyncio.Task[None]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        calls = {name: partial(_refuse, why) for name, why in _REFUSED.items()}
        handlers: dict[str, Any] = {name: grpc.unary_unary_rpc_method_handler(call) for name, call in calls.items()}
        handlers["ModelInfer"] = grpc.unary_unary_rpc_method_handler(self._model_infer)
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._model_stream_infer)
        for method in SERVICE.methods:
            if method.name not in handlers:
                serve = self._describing(method.name, GetMessageClass(method.input_type))
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(serve)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def ready(self) -> None:
        await self._descriptions.models_arrived()

    def close(self) -> None:
        """Takes no more requests. A stream answers those that it has read, and ends."""
        self._closed = True
        for reader in self._streams:
            reader.cancel()

    async def end_streams(self) -> None:
        """Gives the callers a moment to read the answers to the last runs."""
        if self._streams:
            await asyncio.wait(self._streams.values(), timeout=5)
        for writer in self._streams.values():
            writer.cancel()

    def _describing(self, call: str, kind: Any) -> Callable[[bytes, Context], Awaitable[bytes]]:
        async def serve(message: bytes, context: Context) -> Any:
            try:
                if call not in _OPEN_TO_ALL:
                    self._auth.identify(context)
                return (await getattr(self._descriptions, call)(parse(kind, message))).SerializeToString()
            except Exception as error:
                await abort(context, _noted(error))

        return serve

    async def _model_infer(self, message: bytes, context: Context) -> bytes:
        try:
            identity = self._auth.identify(context)[0]
            if self._closed:
                raise Unavailable(STOPPING)
            return (await self._infer(parse(ModelInferRequest, message), identity, context.peer())).SerializeToString()
        except Exception as error:
            await abort(context, _noted(error))

    async def _infer(self, request: ModelInferRequest, identity: Identity, peer: str) -> ModelInferResponse:
        if not (microseconds := tensors.whole_number(request, "timeout")):
            return await self._run(request, identity, peer)
        try:
            async with asyncio.timeout(microseconds / 1e6):
                return await self._run(request, identity, peer)
        except TimeoutError:
            raise Timeout(f"there was no answer within the request's timeout of {microseconds} microseconds") from None

    async def _run(self, request: ModelInferRequest, identity: Identity, peer: str) -> ModelInferResponse:
        name, began = request.model_name, time.perf_counter_ns()
        with self._lifecycle.working():
            named, failed = await self._descriptions.named(name, request.model_version), True
            try:
                inference = tensors.to_inference(request)
                read = partial(tensors.to_response, request, limit=self._settings.now.max_message)
                caller = self._callers.of(identity, peer, named.instance.worker)
                response, failed = await caller.run(named, inference, read), False
                return response
            finally:
                self._descriptions.count(name, failed, time.perf_counter_ns() - began, time.time())

    async def _model_stream_infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        try:
            identity = self._auth.identify(context)[0]
            if self._closed:
                raise Unavailable(STOPPING)
        except Error as error:
            await abort(context, error)
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        window, peer = asyncio.Semaphore(_WINDOW), context.peer()

        async def read() -> None:
            async for message in messages:
                answers.put_nowait(spawn(self._stream_answer(message, identity, peer)))
                await window.acquire()

        async def write() -> None:
            with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # The caller has gone.
                while answer := await answers.get():
                    await context.write(await answer)
                    window.release()

        reader, writer = spawn(read()), spawn(write())
        reader.add_done_callback(lambda _: answers.put_nowait(None))
        self._streams[reader] = writer
        try:
            await asyncio.wait([writer])
        finally:
            del self._streams[reader]
            reader.cancel()
            writer.cancel()
            while not answers.empty():
                if answer := answers.get_nowait():
                    answer.cancel()
        if reader.cancelled():
            await abort(context, Unavailable(STOPPING))

    async def _stream_answer(self, message: bytes, identity: Identity, peer: str) -> bytes:
        request = ModelInferRequest()
        try:
            request = parse(ModelInferRequest, message)
            answer = ModelStreamInferResponse(infer_response=await self._infer(request, identity, peer))
        except Exception as error:
            answer = ModelStreamInferResponse(error_message=to_failure(_noted(error)).message)
            answer.infer_response.model_name, answer.infer_response.id = request.model_name, request.id
        answer.infer_response.parameters["triton_final_response"].bool_param = True
        return answer.SerializeToString()


async def _refuse(why: str, _: bytes, context: Context) -> None:
    await abort(context, Unsupported(why))


def _noted(error: Exception) -> Exception:
    if not isinstance(error, Error):
        log.error("an inference call met an internal error", exc_info=error)
    return error
