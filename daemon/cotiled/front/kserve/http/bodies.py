"""Receives and sends bodies: within limits, in steps, and perhaps compressed."""

import asyncio
import zlib
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpVersion11

from cotile_proto.errors import InvalidArgument
from cotiled.front.kserve.adapter import Charge
from cotiled.front.kserve.copying import STEP, Data, size_of
from cotiled.front.kserve.tensors import TooLarge

#: How long a body may make no progress, in either direction.
_STALL = 60.0
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
#: zlib releases the GIL. It has threads of its own, so that it never takes those that loads need.
_threads = ThreadPoolExecutor(4, "zlib")


class Refusal(InvalidArgument):
    """An error that only HTTP has, with its status and any headers that go with that."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers


async def _on_thread(work: Callable[..., bytes], *arguments: Any) -> bytes:
    return await asyncio.get_running_loop().run_in_executor(_threads, work, *arguments)


async def _arriving(request: web.BaseRequest, limit: int) -> AsyncIterator[bytes]:
    TooLarge.check("the body takes", request.content_length or 0, limit)
    if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0  # That was no part of the response.
    size = 0
    while not request.content.at_eof():
        try:
            if not (chunk := request.content.read_nowait()):
                async with asyncio.timeout(_STALL):
                    chunk = await request.content.readany()
        except TimeoutError:
            raise Refusal(408, f"no part of the body has come for {_STALL:g} s") from None
        except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
            raise InvalidArgument("the body is cut short, or its chunks are malformed") from None
        TooLarge.check("the body takes", size := size + len(chunk), limit)
        yield chunk


async def _expanded(chunks: AsyncIterator[bytes], coding: str) -> AsyncIterator[bytes]:
    stream = zlib.decompressobj(_WINDOW_BITS[coding])
    try:
        async for chunk in chunks:
            yield (piece := await _on_thread(stream.decompress, chunk, STEP))
            while len(piece) == STEP and not stream.eof:
                yield (piece := await _on_thread(stream.decompress, stream.unconsumed_tail, STEP))
            if stream.unused_data:
                raise zlib.error("more follows its end")
        if not stream.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise InvalidArgument(f"the body is not in {coding}, as its Content-Encoding says: {error}") from None


async def receive(request: web.BaseRequest, limit: int, charge: Charge) -> bytearray:
    chunks, body = _arriving(request, limit), bytearray()
    if (coding := request.headers.get("Content-Encoding", "identity").lower()) in _WINDOW_BITS:
        chunks = _expanded(chunks, coding)
    elif coding != "identity":
        raise Refusal(415, f"the Content-Encoding is {coding[:40]!r}, expected gzip or deflate")
    async for chunk in chunks:
        TooLarge.check("the body expands to", len(body) + len(chunk), limit)
        charge.add(len(chunk))
        body += chunk
    return body


def _steps(body: Sequence[Data]) -> Iterator[memoryview]:
    for piece in body:
        for start in range(0, len(piece), STEP):
            yield memoryview(piece)[start : start + STEP]


async def send(request: web.BaseRequest, headers: dict[str, str], body: Sequence[Data]) -> web.StreamResponse:
    """Compresses only for a client that names one coding. Most list several by default, and would lose time."""
    if (coding := request.headers.get("Accept-Encoding", "").lower()) in _WINDOW_BITS:
        stream, headers["Content-Encoding"] = zlib.compressobj(1, wbits=_WINDOW_BITS[coding]), coding
        body = [*[await _on_thread(stream.compress, step) for step in _steps(body)], stream.flush()]
    if (size := size_of(body)) <= STEP // 16:
        return web.Response(body=b"".join(body), headers=headers)
    response = web.StreamResponse(headers=headers | {"Content-Length": str(size)})
    try:
        await response.prepare(request)
        for step in _steps(body):
            async with asyncio.timeout(_STALL):
                await response.write(step)
            await asyncio.sleep(0)
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
    return response
