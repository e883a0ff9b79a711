"""An inference over HTTP: from the request's body to the response's."""

import math
from functools import partial
from time import perf_counter

from aiohttp import web

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import dtypes
from cotile_proto.v1.inference_pb2 import ModelInferRequest, ModelMetadataRequest
from cotile_proto.v1.internal_pb2 import Convert
from cotiled.front.kserve.adapter import Adapter
from cotiled.front.kserve.copying import Copier, Data, Pieces, size_of
from cotiled.front.kserve.forms import json, protobuf
from cotiled.front.kserve.forms.converters import DECODED_IN_PLACE
from cotiled.front.kserve.http import bodies
from cotiled.front.kserve.sessions import Sender
from cotiled.front.kserve.tensors import InferRequest, InferResponse, TooLarge, datatype_of

_JSON_LENGTH = "Inference-Header-Content-Length"
#: The front itself writes this many bytes of tensors as JSON, which takes it a few milliseconds at most.
_ENCODED_IN_PLACE = 16 << 10


class HttpInference:
    def __init__(self, adapter: Adapter, max_message: int) -> None:
        self._adapter, self._limit = adapter, max_message

    async def serve(self, request: web.BaseRequest, sender: Sender, name: str, version: str) -> web.StreamResponse:
        adapter = self._adapter
        await adapter.descriptions.named(name, version)  # Before a body is sent in vain.
        with adapter.charge(sender) as charge:
            body = await bodies.receive(request, self._limit, charge)
            adapter.check_open()
            with adapter.working():
                arrived = perf_counter()
                decoded = await self._decode(sender, name, body, request.headers.get(_JSON_LENGTH))
                decoded.head.model_name = name
                answer = await adapter.infer(sender, decoded, arrived, partial(self._encode, sender, decoded.head))
            charge.add(size_of(answer))
            headers = {"Content-Type": "application/json"}
            if len(answer) > 1:
                headers = {"Content-Type": "application/octet-stream", _JSON_LENGTH: str(len(answer[0]))}
            return await bodies.send(request, headers, answer)

    async def _decode(self, sender: Sender, name: str, body: bytearray, stated: str | None) -> InferRequest:
        if stated is None:
            length = len(body)
        elif not (stated.isdecimal() and len(stated) < 20) or (length := int(stated)) > len(body):
            raise InvalidArgument(f"{_JSON_LENGTH} is {stated[:40]!r}, expected at most the body's {len(body)} bytes")
        elif not length:
            return await self._bare_tensor(name, body)
        if length <= DECODED_IN_PLACE:
            return json.read(body, length)
        return await self._adapter.converters.read(sender, Convert(kind=Convert.JSON_REQUEST, json_bytes=length), body)

    async def _bare_tensor(self, name: str, body: bytearray) -> InferRequest:
        """A body with no JSON is the data of the model's one input. For BYTES it is one element."""
        ports = (await self._adapter.descriptions.ModelMetadata(ModelMetadataRequest(name=name))).inputs
        if len(ports) != 1 or ports[0].shape[:].count(-1) > 1:
            raise InvalidArgument("a request with no JSON needs a model with one input, of at most one varying size")
        head, [port] = ModelInferRequest(), ports
        head.parameters["binary_data_output"].bool_param = True
        given = head.inputs.add(name=port.name, datatype=port.datatype)
        itemsize = dtypes.element_type(datatype_of(given).number).itemsize
        varying = len(body) // (abs(math.prod(port.shape)) * itemsize or 1) if itemsize else 1
        given.shape.extend(varying if size < 0 else size for size in port.shape)
        if itemsize:
            return InferRequest(head, [body])
        element = bytearray(len(body).to_bytes(4, "little"))
        await Copier().write(lambda _, piece: element.extend(piece), [(0, body)])
        return InferRequest(head, [element])

    async def _encode(self, sender: Sender, request: ModelInferRequest, response: InferResponse) -> list[Data]:
        """The JSON, and then the pieces of the binary outputs."""
        by_default = request.parameters["binary_data_output"].bool_param
        chosen = {
            wanted.name: wanted.parameters["binary_data"].bool_param
            for wanted in request.outputs
            if "binary_data" in wanted.parameters
        }
        binary: Pieces = []
        in_json: list[Pieces] = []
        for tensor, pieces in zip(response.head.outputs, response.raw, strict=True):
            if chosen.get(tensor.name, by_default):
                tensor.parameters[json.BINARY_SIZE].int64_param = size_of(pieces)
                binary += pieces
                pieces = []
            in_json.append(pieces)
        if sum(map(size_of, in_json)) <= _ENCODED_IN_PLACE:
            text: Data = json.write(response.head, [b"".join(pieces) for pieces in in_json])
        else:
            message = protobuf.write(response.head, protobuf.RAW_OUTPUTS, in_json)
            text = await self._adapter.converters.convert(sender, Convert(kind=Convert.RESPONSE), message)
        TooLarge.check("as JSON the outputs take", len(text), self._limit, 'set the parameter "binary_data_output"')
        return [text, *binary]
