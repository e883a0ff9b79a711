"""A request as it came from a client: its bytes, and the memory that its tensors may lie in."""

from cotile_proto.errors import InvalidArgument
from cotile_proto.ipc import packets
from cotile_proto.ipc.mappings import Mapping
from cotile_proto.tensors import codec
from cotile_proto.v1.service_pb2 import Request
from cotiled.drivers.memory import Bytes
from cotiled.tile.memory.handles import HandleTable


class Message:
    """A parsed request. Raises DecodeError for bytes that are no request. The descriptor stays the channel's."""

    _payload: Bytes | None = None
    #: The arenas that `memory` has given out.
    arenas_used: tuple[Bytes, ...] = ()

    def __init__(self, data: bytes, fd: int | None, arenas: HandleTable[Bytes], limit: int) -> None:
        self.request, self.fd, self._arenas, self._limit = Request.FromString(data), fd, arenas, limit
        self._unmapped = fd
        #: The memory that the request's own data takes in the worker.
        self.weight = len(data) if len(data) > packets.LONGEST_PACKET else 0

    @property
    def work_id(self) -> int:
        """The id of a request that makes a task."""
        if not self.request.id:
            raise InvalidArgument("work needs a request id, and one that is not in use")
        return self.request.id

    def memory(self, number: int) -> Bytes:
        """The client's arena of that number, or for 0 the request's payload.

        The payload must first be asked for while the request is handled, since its descriptor is then closed.
        """
        if number:
            arena = self._arenas[number]
            if not any(arena is used for used in self.arenas_used):
                self.arenas_used += (arena,)
            return arena
        if self._payload is None:
            fd, self._unmapped = self._unmapped, None
            if fd is None or not (size := packets.sealed_size(fd)):
                raise InvalidArgument("a tensor lies in a payload, and the request came with none")
            codec.check_size("the request's tensors take", size, self._limit + (1 << 20))
            self._payload = Mapping(fd, size, shared=False).array()
            self.weight += size
        return self._payload
