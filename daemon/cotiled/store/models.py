"""The model store: uploaded files by their content, and who has shown that they have each.

models-v1/DIGEST/data
models-v1/DIGEST/owners/USER     an empty file for each user who uploaded it
models-v1/DIGEST/inspected/KEY   what a job found the file to refer to
"""

import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from blake3 import blake3
from google.protobuf import json_format

from cotile_proto import blobs
from cotile_proto.errors import InvalidArgument, InvalidModel, LimitExceeded, StorageError
from cotile_proto.text import format_size
from cotile_proto.v1.internal_pb2 import Inspection
from cotile_proto.v1.model_pb2 import Blob
from cotiled.config.settings import Settings
from cotiled.store.blob_dir import BlobDir, Lease, writing
from cotiled.store.names import NameFiles
from cotiled.store.space import Space, is_full

T = TypeVar("T")

#: A file is not checked again for so long after its upload, unless it has been written to.
_TRUSTED_SECONDS = 30
_DIGEST = re.compile(r"[0-9a-f]{64}")


class DamagedSource(StorageError):
    """A stored file no longer matched its digest, and was dropped. Uploading it again mends that."""


def checked(blob: Blob) -> Blob:
    if not _DIGEST.fullmatch(blob.digest):
        raise InvalidArgument("a digest is the file's BLAKE3, as 64 lower-case hexadecimal digits")
    return blob


class Held(ExitStack):
    """Leases on some files, with their size, and the digests of those that the store lacks."""

    def __init__(self) -> None:
        super().__init__()
        self.size, self.missing = 0, list[str]()


class ModelStore:
    """Its methods use the disk, so the front calls them on a thread."""

    def __init__(self, state_dir: Path, names_dir: Path | None = None) -> None:
        """It spares the files of the names in both folders."""
        names = [NameFiles(folder) for folder in {state_dir, names_dir or state_dir}]
        self.blob_dir = BlobDir(
            state_dir / "models-v1", "model store", lambda: {digest for each in names for digest in each.digests()}
        )
        self.space = Space(self.blob_dir)
        #: What the uploads that are under way have written.
        self.reserved = 0
        #: Guards `reserved`.
        self.lock = threading.Lock()
        #: The digest of the file that was last uploaded, its modification time, and when it was hashed.
        self.last_upload = "", 0, 0.0

    def open(self, blob: Blob, user: str | None) -> Lease | None:
        """A file that `user` has uploaded, or for None any. Whether others have it is not given away."""
        if user is not None and not os.path.exists(self.blob_dir.root / checked(blob).digest / "owners" / user):
            return None
        return self.blob_dir.open(blob.digest)

    def has(self, blob: Blob) -> bool:
        return os.path.exists(self.blob_dir.root / checked(blob).digest / "data")

    def hold(self, files: Iterable[Blob], user: str | None) -> Held:
        held = Held()
        with ExitStack() as undo:
            undo.push(held)
            for blob in {checked(blob).digest: blob for blob in files}.values():
                if lease := self.open(blob, user):
                    held.enter_context(lease)
                    with suppress(OSError):  # It is found to be damaged when it is used.
                        held.size += (lease.folder / "data").stat().st_size
                else:
                    held.missing.append(blob.digest)
            undo.pop_all()
        return held

    def remove(self, digests: Iterable[str]) -> None:
        """Removes those of these files that are not in use."""
        for digest in set(digests).difference(self.blob_dir.spared()):
            self.blob_dir.remove(digest)

    def prune(self, keep: int) -> int:
        """Evicts down to `keep` bytes, as far as it can, and returns how many went."""
        before = self.size()
        self.blob_dir.shrink(keep, recount=True)
        self.blob_dir.sweep()
        return max(before - self.size(), 0)

    def size(self) -> int:
        return sum(entry.size for entry in self.blob_dir.listing())

    def stage(self, files: Mapping[str, Blob]) -> Lease:
        """Lays files out under their names, in the folder "source" of a scratch lease."""
        lease = self.blob_dir.scratch()
        try:
            for name, blob in files.items():
                self._link(blob, lease.folder / "source" / name, name)
        except BaseException:
            lease.close()
            raise
        return lease

    def linked(self, blobs: Iterable[Blob], path: Path) -> Blob | None:
        """Which of these files the path is a hard link to."""
        for blob in blobs:
            with suppress(OSError):
                if path.samefile(self.blob_dir.root / blob.digest / "data"):
                    return Blob(digest=blob.digest, size=path.stat().st_size)
        return None

    def verified(self, blob: Blob) -> Path:
        """Where a file is, once it has been checked against its digest."""
        data = self.blob_dir.root / blob.digest / "data"
        if not data.is_file() or not (self._just_hashed(blob, data) or blobs.of_file(data).digest == blob.digest):
            self.blob_dir.discard(blob.digest)
            raise DamagedSource("the daemon's copy of the model was damaged, and has been dropped; load it again")
        return data

    def _just_hashed(self, blob: Blob, data: Path) -> bool:
        digest, written, when = self.last_upload
        return (
            digest == blob.digest and time.monotonic() - when < _TRUSTED_SECONDS and data.stat().st_mtime_ns == written
        )

    def _link(self, blob: Blob, path: Path, name: str) -> None:
        data = self.verified(blob)
        with writing(self.blob_dir.what):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                if path.exists():
                    raise FileExistsError
            except (FileExistsError, NotADirectoryError):
                raise InvalidModel(f"the model's file {name!r} collides with another of its files") from None
            try:
                os.link(data, path)
            except OSError:
                shutil.copyfile(data, path)

    def inspection(self, main: Blob, key: str) -> Inspection | None:
        try:
            return json_format.Parse((self.blob_dir.root / main.digest / "inspected" / key).read_bytes(), Inspection())
        except (OSError, ValueError, json_format.ParseError):
            return None

    def note_inspection(self, main: Blob, key: str, inspection: Inspection) -> None:
        with suppress(OSError):  # A torn file does not parse, and is made again.
            folder = self.blob_dir.root / main.digest / "inspected"
            folder.mkdir(exist_ok=True)
            (folder / key).write_text(json_format.MessageToJson(inspection))

    def make_durable(self, blob: Blob) -> None:
        with writing(self.blob_dir.what), open(self.blob_dir.root / blob.digest / "data", "rb") as file:
            os.fsync(file.fileno())


class Upload:
    """One file on its way in. It is nobody's until all of it has come and matches its digest."""

    def __init__(self, store: ModelStore, blob: Blob, user: str, settings: Settings) -> None:
        self._store, self.blob, self._user = store, checked(blob), user
        if blob.size > settings.max_upload:
            raise LimitExceeded(
                f"a file of {format_size(blob.size)} exceeds max_upload ({format_size(settings.max_upload)})"
            )
        # If the file is here already, its bytes are only hashed, as the proof that this user has them too.
        self._present = store.blob_dir.open(blob.digest)
        self.received = 0
        self._lease = self._present or self._with_room(store.blob_dir.scratch)
        self._hasher, self._reserved = blake3(), 0
        self._limit, self._closed = settings.max_store, False

    @property
    def is_new(self) -> bool:
        """Whether the store did not have the file."""
        return not self._present

    def _with_room(self, step: Callable[[], T]) -> T:
        """Repeats a step that meets a full disk, for as long as something can be evicted."""
        store, rest = self._store, self.blob.size - self.received
        while True:
            try:
                return step()
            except (OSError, StorageError) as error:
                if not (is_full(error) and store.space.make_room(store.blob_dir, rest + 1, least=rest)):
                    raise

    def write(self, offset: int, data: bytes | memoryview) -> Lease | None:
        """Writes a piece, and returns a lease on the file once it is whole. A failure frees its space at once."""
        try:
            return self._write(offset, data)
        except BaseException:
            self.close()
            raise

    def _write(self, offset: int, data: bytes | memoryview) -> Lease | None:
        if offset != self.received or offset + len(data) > self.blob.size:
            raise InvalidArgument(f"an upload's next piece must begin at {self.received}, and end within its size")
        self._hasher.update(data)
        with writing(self._store.blob_dir.what):
            if not self._present:
                self._reserve(len(data))
                self._with_room(lambda: self._append(data))
            self.received += len(data)
            return self._with_room(self._finish) if self.received == self.blob.size else None

    def _append(self, data: bytes | memoryview) -> None:
        with open(self._lease.folder / "data", "ab") as file:
            file.truncate(self.received)  # An attempt that failed may have written a part.
            file.write(data)

    def _reserve(self, size: int) -> None:
        """Reserves space for what has arrived. The rest must fit too, but is not reserved: a size is a mere claim."""
        store = self._store

        def fits() -> bool:
            return store.blob_dir.shrink(self._limit - store.reserved - (self.blob.size - self._reserved))

        if not fits() and self.blob.size <= self._limit:
            store.space.unload_idle()
        if not fits():
            raise LimitExceeded(
                f"there is no room for {format_size(self.blob.size)} within max_store "
                f"({format_size(self._limit)}) beside the models in use; unload some, or raise the limit"
            )
        with store.lock:
            if not self._closed:
                self._reserved += size
                store.reserved += size

    def _finish(self) -> Lease | None:
        if self._hasher.hexdigest() != self.blob.digest:
            raise InvalidModel(
                "the file has changed since it was first read, and the daemon has no copy; load it again"
            )
        blob_dir = self._store.blob_dir
        if self._lease.scratch:
            (self._lease.folder / "data").chmod(0o400)
            self._store.last_upload = (
                self.blob.digest,
                (self._lease.folder / "data").stat().st_mtime_ns,
                time.monotonic(),
            )
            blob_dir.publish(self._lease, self.blob.digest)
        owners = blob_dir.root / self.blob.digest / "owners"
        owners.mkdir(exist_ok=True)
        (owners / self._user).touch()
        return blob_dir.open(self.blob.digest)

    def close(self) -> None:
        with self._store.lock:
            self._store.reserved -= self._reserved
            self._reserved, self._closed = 0, True
        self._lease.close()
