"""Files known by their content, and the names that they may go by inside a model's folder."""

import os
import posixpath

from blake3 import blake3

from cotile_proto.errors import InvalidModel
from cotile_proto.v1.model_pb2 import Blob

#: The piece in which files are sent and fetched.
CHUNK_BYTES = 1 << 20


def of_bytes(data: bytes) -> Blob:
    return Blob(digest=blake3(data).hexdigest(), size=len(data))


def of_file(path: str | os.PathLike[str]) -> Blob:
    """Hashes a file. It reads, though mapping is quicker: a file that shrinks under a mapping kills the process."""
    hasher, size = blake3(), 0
    piece = memoryview(bytearray(256 << 10))
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(piece):
            hasher.update(piece[:count])
            size += count
    return Blob(digest=hasher.hexdigest(), size=size)


def inner_name(name: str) -> str:
    """The normal form of a name that a model refers to. It must stay inside the model's folder."""
    normal = posixpath.normpath(name)
    if name.startswith("/") or ".." in name.split("/") or normal == "." or "\0" in name or len(name) > 1024:
        raise InvalidModel(
            f"the model refers to {name[:200]!r}, which is not a file inside its folder; "
            "save it with its external data beside it"
        )
    return normal
