"""The gRPC road: one Attach stream carries everything. grpc is imported only if this road is taken."""

import ipaddress
import queue
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import grpc
import numpy as np

from cotile._api import tensors
from cotile._discovery.options import ConnectOptions
from cotile._transport.calls import Calls, Deadline, Pending
from cotile._transport.grpc import fork
from cotile._transport.link import DAEMON_GONE, WORKER_GONE, Link, Notices, RunSpec, WorkerConnection
from cotile_proto import blobs
from cotile_proto.errors import DeviceLost, Error, InvalidArgument, Unavailable, from_failure
from cotile_proto.ipc import packets
from cotile_proto.tensors import codec
from cotile_proto.v1.service_pb2 import Chunk, OpenTile, Reply, Request, TileOpened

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


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _open_channel(address: str, target: ConnectOptions) -> grpc.Channel:
    fork.suit_gevent()
    if bool(target.client_cert) != bool(target.client_key):
        raise InvalidArgument("client_cert and client_key go together; give both, or neither")
    # Beyond loopback a daemon always has TLS, and a token must never go there in clear text.
    if address.startswith("unix:") or (_is_loopback(address) and not (target.ca or target.client_cert)):
        return grpc.insecure_channel(address, _OPTIONS)
    try:
        ca, key, cert = (
            Path(path).read_bytes() if path else None for path in (target.ca, target.client_key, target.client_cert)
        )
    except OSError as error:
        raise InvalidArgument(f"{error.filename}: {error.strerror}") from None
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(ca, key, cert), _OPTIONS)


class GrpcLink(Link):
    transport = "grpc"

    def __init__(self, address: str, target: ConnectOptions, notices: Notices, identity: str = "") -> None:
        super().__init__(notices)
        self._address = address
        self._outbox: queue.SimpleQueue[list[bytes] | None] = queue.SimpleQueue()
        self.calls = Calls(self, self._ids)
        metadata = [("cotile-identity", identity)] if identity else []
        if target.token:
            metadata.append(("authorization", f"Bearer {target.token}"))
        self._channel = _open_channel(address, target)
        attach: Any = self._channel.stream_stream("/cotile.v1.Cotile/Attach", None, fork.received)
        self._stream = attach(self._messages(), metadata=tuple(metadata))
        self._read_on_thread(self._read)

    def _messages(self) -> Iterator[bytes]:
        while (messages := self._outbox.get()) is not None:
            messages.reverse()
            while messages:
                yield messages.pop()

    def send(self, request: int, message: bytes, payload: codec.Packer | int | None) -> None:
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
        tile = self.tile
        if reply.HasField("chunk"):
            payloads.setdefault(reply.id, bytearray()).extend(reply.chunk.data)
        elif reply.HasField("tile"):  # Made here, so that a notice of its loss cannot come before it.
            self.tile = WorkerConnection(Calls(self, self._ids), reply.tile, self.welcome, _INLINE)
            self.tile.road = Messages(self.tile)
            self.calls.deliver(reply)
        elif reply.id:
            if reply.HasField("welcome"):
                fork.streams.add(self.calls)
            payload = np.frombuffer(payloads.pop(reply.id), np.uint8) if reply.id in payloads else None
            (self.calls if tile is None or self.calls.find(reply.id) else tile.calls).deliver(reply, payload)
        elif not reply.HasField("failure"):
            self._notices(reply)
        elif not isinstance(error := from_failure(reply.failure), DeviceLost):
            self._lose(error)
        elif tile:
            tile.calls.fail(DeviceLost(WORKER_GONE))

    def open_tile(self, request: OpenTile, deadline: Deadline) -> TileOpened:
        return self.calls.call(Request(open_tile=request), None, deadline).tile

    def _hang_up(self, *, forked: bool) -> None:
        if forked:
            _inherited.append(self)
        else:
            self._outbox.put(None)  # The daemon then ends the stream, and the reader closes the channel.


class Messages:
    """Plain runs as ordinary requests, with their tensors inside."""

    def __init__(self, tile: WorkerConnection) -> None:
        self._tile = tile

    def start(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> Pending:
        request, packer = tensors.plain_request(terms), self._tile.packer()
        for name, value in tensors.plain_inputs(terms, inputs, self._tile)[0].items():
            tensors.write(request.run.inputs.add(name=name), value, packer)
        return self._tile.calls.submit(request.SerializeToString(), packer, deadline)

    def finish(self, pending: Pending) -> dict[str, Any]:
        return tensors.read_outputs(pending.outcome(), pending.tensors, self._tile)

    def run(self, terms: RunSpec, inputs: Mapping[str, Any], deadline: Deadline) -> dict[str, Any]:
        pending = self.start(terms, inputs, deadline)
        pending.result(deadline)
        return self.finish(pending)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> codec.Array:
        return np.empty(shape, dtype)

    def close(self) -> None:
        pass
