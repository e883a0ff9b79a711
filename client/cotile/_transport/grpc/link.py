"""A link on the gRPC transport: one Attach stream carries everything."""

import queue
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc
import numpy as np

from cotile._transport.calls import Calls, Payload, Pending
from cotile._transport.encoding import decode_outputs, encode_run
from cotile._transport.grpc import fork
from cotile._transport.link import DAEMON_GONE, Link, Notices
from cotile._transport.waiting import Waiter, WaitList
from cotile._transport.worker import MOST_RUNS, WORKER_GONE, RunSpec, WorkerConnection
from cotile_proto import blobs, paths
from cotile_proto.errors import DeviceLost, Error, InvalidArgument, Unavailable, from_failure
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec
from cotile_proto.v1.model_pb2 import Device
from cotile_proto.v1.service_pb2 import Chunk, OpenTile, Reply, Request, TileOpened, Welcome

#: Tensors up to this size travel in the request itself, and larger ones in chunks ahead of it.
_INLINE = 1 << 20
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_send_message_length", -1),
    ("grpc.use_local_subchannel_pool", 1),  # A new link does not inherit an old one's back-off.
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
]
#: In a forked child, the parent's calls must never be collected: that would end them for the parent too.
_inherited: list[object] = []


class Credentials(NamedTuple):
    """A bearer token, and the paths of the TLS files. Each may be empty."""

    token: str
    ca: str
    client_cert: str
    client_key: str


def _open_channel(address: str, credentials: Credentials) -> grpc.Channel:
    fork.suit_gevent()
    if bool(credentials.client_cert) != bool(credentials.client_key):
        raise InvalidArgument("client_cert and client_key go together; give both, or neither")
    # Beyond loopback a daemon always has TLS, and a token must never go there in clear text.
    if address.startswith("unix:") or (paths.is_loopback(address) and not (credentials.ca or credentials.client_cert)):
        return grpc.insecure_channel(address, _OPTIONS)
    try:
        ca, key, cert = (
            Path(path).read_bytes() if path else None
            for path in (credentials.ca, credentials.client_key, credentials.client_cert)
        )
    except OSError as error:
        raise InvalidArgument(f"{error.filename}: {error.strerror}") from None
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), _OPTIONS)


class GrpcLink(Link):
    transport = "grpc"

    def __init__(self, address: str, credentials: Credentials, notices: Notices, identity: str = "") -> None:
        super().__init__(notices)
        self._address = address
        self._outbox: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self.calls = Calls(self, self._ids)
        metadata = [("cotile-identity", identity)] if identity else []
        if credentials.token:
            metadata.append(("authorization", f"Bearer {credentials.token}"))
        self._channel = _open_channel(address, credentials)
        attach: Any = self._channel.stream_stream("/cotile.v1.Cotile/Attach", None, fork.received)
        self._stream = attach(self._messages(), metadata=tuple(metadata))
        self._read_on_thread(self._read)

    def _messages(self) -> Iterator[bytes]:
        while (messages := self._outbox.get()) is not None:
            messages.reverse()
            while messages:
                yield messages.pop()

    def send(self, request: int, message: bytes, payload: Payload) -> None:
        messages = []
        step = min(blobs.CHUNK_BYTES, self.calls.max_message // 2 // packets.ALIGNMENT * packets.ALIGNMENT)
        if isinstance(payload, codec.Packer):
            for _, part in payload.parts:
                pieces = [part[start : start + step] for start in range(0, part.size, step)]
                for piece in pieces:
                    data = piece.tobytes().ljust(packets.aligned(piece.size), b"\0")
                    messages.append(Request(id=request, chunk=Chunk(data=data)).SerializeToString())
        self._outbox.put([*messages, message])

    def post(self, message: bytes) -> None:
        self._outbox.put([message])

    def _read(self) -> None:
        error: Error = Unavailable(DAEMON_GONE)
        try:
            payloads: dict[int, bytearray] = {}
            for message in self._stream:
                self._deliver(Reply.FromString(message), payloads)
        except grpc.RpcError as failure:
            if not hasattr(self, "welcome"):
                error = Unavailable(f"no daemon answers at {self._address} ({failure.details()})")
        finally:
            self._lose(error)
            self._outbox.put(None)
            self._channel.close()

    def _deliver(self, reply: Reply, payloads: dict[int, bytearray]) -> None:
        worker = self.worker
        if reply.HasField("chunk"):
            payloads.setdefault(reply.id, bytearray()).extend(reply.chunk.data)
        elif reply.HasField("tile"):  # Made here, so that a notice of its loss cannot come before it.
            self.worker = GrpcWorker(Calls(self, self._ids), reply.tile.device, self.welcome)
            if worker:  # It answers a request whose caller gave up, and the daemon has dropped it for this one.
                worker.calls.fail(DeviceLost(WORKER_GONE))
            self.calls.deliver(reply)
        elif reply.id:
            if reply.HasField("welcome"):
                fork.streams.add(self.calls)
            payload = np.frombuffer(payloads.pop(reply.id), np.uint8) if reply.id in payloads else None
            (self.calls if worker is None or self.calls.find(reply.id) else worker.calls).deliver(reply, payload)
        elif not reply.HasField("failure"):
            self._notices(reply)
        elif not isinstance(error := from_failure(reply.failure), DeviceLost):
            self._lose(error)
        elif worker:
            payloads.clear()
            worker.calls.fail(error)

    async def open_tile(self, request: OpenTile, waiter: Waiter) -> TileOpened:
        return (await self.calls.start(Request(open_tile=request)).result(waiter)).tile

    def _hang_up(self, *, forked: bool) -> None:
        if forked:
            _inherited.append(self)
        else:
            self._outbox.put(None)  # The daemon then ends the stream, and the reader closes the channel.


class GrpcWorker(WorkerConnection):
    """Carries plain runs as ordinary requests, with their tensors inside."""

    def __init__(self, calls: Calls, device: Device, welcome: Welcome) -> None:
        super().__init__(calls, device, welcome, _INLINE)
        self._runs: set[Pending] = set()
        self._callers = WaitList()

    async def run(self, spec: RunSpec, inputs: Mapping[str, Any], waiter: Waiter) -> dict[str, Any]:
        pending = await self._callers.take(partial(self._submit, spec, inputs, waiter), waiter)
        return await pending.adopt(waiter, partial(self._decode, spec))

    def _decode(self, spec: RunSpec, done: Pending) -> dict[str, Any]:
        return decode_outputs(self, spec, done.reply, done.tensors)

    async def _submit(self, spec: RunSpec, inputs: Mapping[str, Any], waiter: Waiter) -> Pending | None:
        if len(self._runs) >= MOST_RUNS:
            return None
        await self.calls.wait_for_credit(waiter)
        packer = self.packer()
        request = encode_run(self, spec, inputs, packer).request
        own = partial(self._decode, spec) if spec.keep else None
        pending = await self.calls.submit(request.SerializeToString(), packer, waiter, own)
        pending.when_done(partial(self._ended, pending))  # First, so that Ctrl-C cannot leave it counted for ever.
        self._runs.add(pending)
        if pending.done:
            self._ended(pending)
        return pending

    def _ended(self, pending: Pending) -> None:
        self._runs.discard(pending)
        if self._callers.waiting:
            self._callers.wake()
