"""A converter: a process that does the decoding and encoding which would hold up the front's event loop.

A thread would not do, because `json` and protobuf hold the GIL for a whole message.
"""

import os
import resource
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cotile_proto.errors import Error, LimitExceeded, to_failure
from cotile_proto.ipc import packets
from cotile_proto.v1.inference_pb2 import ModelInferResponse
from cotile_proto.v1.internal_pb2 import Command, Convert, Response
from cotiled import child
from cotiled.front.kserve import tensors
from cotiled.front.kserve.copying import Data
from cotiled.front.kserve.forms import json, protobuf
from cotiled.logs import log

#: Its memory is capped at a fixed part, and a multiple of max_message. A short number in JSON grows about tenfold.
_OWN_MEMORY, _GROWTH = 1 << 30, 16


def _convert(job: Convert, message: bytes) -> Sequence[Data]:
    if job.kind == Convert.RESPONSE:
        response = ModelInferResponse.FromString(message)
        return [json.write(response, response.raw_output_contents)]
    request = json.read(message, job.json_bytes) if job.kind == Convert.JSON_REQUEST else protobuf.read(message)
    tensors.check_parameters(head := request.head)
    raw = tensors.contents(request)
    head.ClearField("raw_input_contents")
    for given in head.inputs:
        given.ClearField("contents")
    head.DiscardUnknownFields()
    return protobuf.write(head, protobuf.RAW_INPUTS, [[data] for data in raw])


def _carry_out(job: Convert, fd: int) -> Response:
    try:
        with open(fd, "r+b") as file:
            result = _convert(job, file.read())
            file.seek(0)
            file.writelines(result)
            file.truncate()
    except MemoryError:
        why = f"converting the message takes more memory than {_GROWTH} times max_message; use binary or raw contents"
        return Response(failure=to_failure(LimitExceeded(why)))
    except Exception as error:
        if not isinstance(error, Error):
            log.error("a converter met an internal error", exc_info=error)
        return Response(failure=to_failure(error))
    return Response()


def main() -> None:
    front, first, settings = child.start("converter")
    packets.send(front, Response(id=first.id).SerializeToString())
    with suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # Rather this than a worker.
    with suppress(ValueError):  # The daemon's own limit is lower.
        resource.setrlimit(resource.RLIMIT_DATA, (_OWN_MEMORY + _GROWTH * settings.max_message,) * 2)
    while True:
        try:
            message, fd = packets.receive(front)
        except EOFError:
            os._exit(0)
        assert fd is not None
        command = Command.FromString(message)
        response = _carry_out(command.convert, fd)
        response.id = command.id
        packets.send(front, response.SerializeToString())


if __name__ == "__main__":
    main()
