"""The protocol's gRPC service."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import lru_cache, partial
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass

from cotile_proto.errors import Error, InvalidArgument, Unavailable, Unsupported, to_failure
from cotile_proto.v1 import inference_pb2
from cotile_proto.v1.inference_pb2 import ModelInferRequest, ModelStreamInferResponse
from cotile_proto.v1.internal_pb2 import Convert
from cotiled.front.kserve.adapter import Adapter, noted
from cotiled.front.kserve.copying import STEP, Pieces, size_of
from cotiled.front.kserve.descriptions import OPEN_TO_ALL, REFUSED
from cotiled.front.kserve.forms import protobuf
from cotiled.front.kserve.forms.converters import DECODED_IN_PLACE
from cotiled.front.kserve.sessions import Sender
from cotiled.front.kserve.tensors import InferRequest, InferResponse
from cotiled.front.lifecycle import STOPPING
from cotiled.front.server.auth import Authenticator, Context, abort, parse
from cotiled.front.tasks import spawn

SERVICE = inference_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]

_FINAL = "triton_final_response"
#: How many of a stream's requests may be running, or waiting to be written.
_WINDOW = 32


class InferenceService:
    name = SERVICE.full_name

    def __init__(self, auth: Authenticator, adapter: Adapter) -> None:
        self._auth, self._adapter, self._descriptions = auth, adapter, adapter.descriptions
        #: For each stream, the task that reads it and the one that writes it.
        self._streams: dict[asyncio.Task[None], asyncio.Task[None]] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        calls = {name: partial(_refuse, why) for name, why in REFUSED.items()}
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
        self._adapter.closed = True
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
                if call not in OPEN_TO_ALL:
                    self._auth.identify(context)
                if len(message) > DECODED_IN_PLACE:
                    raise InvalidArgument(f"that was no {kind.__name__}")
                return (await getattr(self._descriptions, call)(parse(kind, message))).SerializeToString()
            except Exception as error:
                await abort(context, noted(error))

        return serve

    def _admit(self, context: Context) -> Sender:
        identity = self._auth.identify(context)[0]
        self._adapter.check_open()
        return Sender(identity, _host(context.peer()))

    async def _converted(self, sender: Sender, message: bytes) -> InferRequest:
        with self._adapter.charge(sender) as charge:
            charge.add(len(message))
            return await self._adapter.converters.read(sender, Convert(kind=Convert.PROTOBUF_REQUEST), message)

    async def _model_infer(self, message: bytes, context: Context) -> bytes:
        try:
            arrived, sender = perf_counter(), self._admit(context)
            with self._adapter.working():
                request = protobuf.read_within(DECODED_IN_PLACE, message) or await self._converted(sender, message)
                return await self._adapter.infer(sender, request, arrived, _encode)
        except Exception as error:
            await abort(context, noted(error))

    async def _model_stream_infer(self, messages: AsyncIterator[bytes], context: Context) -> None:
        try:
            sender = self._admit(context)
        except Error as error:
            await abort(context, error)
        answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue()
        window = asyncio.Semaphore(_WINDOW)

        async def read() -> None:
            async for message in messages:
                answers.put_nowait(spawn(self._stream_answer(sender, message)))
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

    async def _stream_answer(self, sender: Sender, message: bytes) -> bytes:
        arrived, head = perf_counter(), ModelInferRequest()
        try:
            with self._adapter.working():
                request = protobuf.read_within(DECODED_IN_PLACE, message) or await self._converted(sender, message)
                head = request.head
                return await self._adapter.infer(sender, request, arrived, _encode_for_stream)
        except Exception as error:
            answer = ModelStreamInferResponse(error_message=to_failure(noted(error)).message)
            answer.infer_response.model_name, answer.infer_response.id = head.model_name, head.id
            answer.infer_response.parameters[_FINAL].bool_param = True
            return answer.SerializeToString()


@lru_cache(maxsize=256)
def _host(peer: str) -> str:
    kind, _, address = peer.partition(":")
    return "local" if kind == "unix" else address.rpartition(":")[0].removeprefix("%5B").removesuffix("%5D")


def _encode(response: InferResponse) -> Awaitable[bytes]:
    return _joined(protobuf.write(response.head, protobuf.RAW_OUTPUTS, response.raw))


def _encode_for_stream(response: InferResponse) -> Awaitable[bytes]:
    response.head.parameters[_FINAL].bool_param = True
    inner = protobuf.write(response.head, protobuf.RAW_OUTPUTS, response.raw)
    return _joined(protobuf.field(ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, inner))


async def _joined(pieces: Pieces) -> bytes:
    """A long join releases the GIL."""
    return b"".join(pieces) if size_of(pieces) <= 2 * STEP else await asyncio.to_thread(b"".join, pieces)


async def _refuse(why: str, _: bytes, context: Context) -> None:
    await abort(context, Unsupported(why))
