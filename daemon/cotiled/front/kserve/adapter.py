"""What gRPC and HTTP share: a request's way to a worker and back, and what it may make the front hold."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Self, TypeVar

from cotile_proto.errors import Error, LimitExceeded, Timeout, Unavailable
from cotile_proto.text import format_size
from cotiled.config.settings import LiveSettings
from cotiled.front.kserve import tensors
from cotiled.front.kserve.descriptions import Descriptions
from cotiled.front.kserve.forms.converters import Converters
from cotiled.front.kserve.sessions import Callers, Sender
from cotiled.front.kserve.statistics import Phases
from cotiled.front.kserve.tensors import InferRequest, InferResponse
from cotiled.front.lifecycle import STOPPING, Lifecycle
from cotiled.logs import log

T = TypeVar("T")
Encoder = Callable[[InferResponse], Awaitable[T]]


class Charge:
    """Counts the bytes that the front holds for one request against its sender, until the block ends."""

    def __init__(self, held: Counter[Sender], sender: Sender, limit: int) -> None:
        self._held, self._sender, self._limit, self._size = held, sender, limit, 0

    def add(self, size: int) -> None:
        if self._held[self._sender] + size > self._limit:
            most = format_size(self._limit)
            raise LimitExceeded(f"this caller's unfinished requests would take more than max_client_memory ({most})")
        self._held[self._sender] += size
        self._size += size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held[self._sender] -= self._size
        if not self._held[self._sender]:
            del self._held[self._sender]


class Adapter:
    def __init__(
        self, settings: LiveSettings, lifecycle: Lifecycle, callers: Callers, descriptions: Descriptions
    ) -> None:
        self._settings, self._callers, self.descriptions = settings, callers, descriptions
        self.converters = Converters(settings)
        #: A stop waits for what is done within this.
        self.working = lifecycle.working
        self.draining = lifecycle.draining
        #: Whether a stop has come so far that no more requests are taken.
        self.closed = False
        self._held: Counter[Sender] = Counter()

    def check_open(self) -> None:
        if self.closed:
            raise Unavailable(STOPPING)

    def charge(self, sender: Sender) -> Charge:
        return Charge(self._held, sender, self._settings.now.max_client_memory)

    async def infer(self, sender: Sender, request: InferRequest, arrived: float, encode: Encoder[T]) -> T:
        """Runs a request that arrived at that `perf_counter`, and returns what `encode` makes of the response."""
        if not (microseconds := tensors.whole_number(request.head, "timeout")):
            return await self._run(sender, request, arrived, encode)
        try:
            async with asyncio.timeout(arrived + microseconds / 1e6 - perf_counter()):
                return await self._run(sender, request, arrived, encode)
        except TimeoutError:
            raise Timeout(f"there was no answer within the request's timeout of {microseconds} microseconds") from None

    async def _run(self, sender: Sender, request: InferRequest, arrived: float, encode: Encoder[T]) -> T:
        head, statistics = request.head, self.descriptions.statistics
        named = await self.descriptions.named(name := head.model_name, head.model_version)
        try:
            inference, decoded = tensors.to_inference(request), perf_counter()
            inference.request.run.submission.timed = True
            answer = await self._callers.of(sender, named.instance.worker).run(named, inference)
            answered = perf_counter()
            result = await encode(tensors.to_response(head, answer))
        except BaseException:
            statistics.failed(name, perf_counter() - arrived)
            raise
        now, (waited, ran) = perf_counter(), answer.reply.timings or (0.0, 0.0)
        statistics.succeeded(name, Phases(now - arrived, waited, decoded - arrived, ran, now - answered))
        return result


def noted(error: Exception) -> Exception:
    if not isinstance(error, Error):
        log.error("an inference call met an internal error", exc_info=error)
    return error
