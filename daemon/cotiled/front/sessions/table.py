"""Who is connected, and what each holds."""

import asyncio
import itertools
import secrets
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from cotile_proto.errors import LimitExceeded
from cotile_proto.v1.model_pb2 import CompileOptions
from cotile_proto.v1.service_pb2 import Hello, Reply, Serving, TileOpened
from cotiled.config.settings import Settings
from cotiled.front.identity import Identity
from cotiled.front.models.instances import ModelInstance
from cotiled.front.supervisor.process import ChildProcess
from cotiled.front.supervisor.worker import Worker
from cotiled.store.blob_dir import Lease
from cotiled.store.models import Upload

#: Sends a reply, with a descriptor that the caller keeps.
Send = Callable[[Reply, int | None], Awaitable[None]]

#: Each costs the front a descriptor.
_UPLOADS_KEPT = 256


@dataclass
class ModelHandle:
    instance: ModelInstance
    options: CompileOptions
    serving: Serving
    #: The name that it follows, if it was opened by one.
    name: str = ""


class Client:
    def __init__(self, client_id: int, identity: Identity, transport: str, send: Send) -> None:
        self.id, self.identity, self.transport, self.send = client_id, identity, transport, send
        self.key = secrets.token_urlsafe(24)
        self.name, self.owner = "", identity.owner(self.key)
        self.greeted = False
        self.worker: Worker | None = None
        #: The worker process that has admitted it.
        self.child: ChildProcess | None = None
        #: For its next OpenTile: the retry that cost the last worker.
        self.verdict = TileOpened()
        self.holdings: dict[int, ModelHandle] = {}
        self.upload: Upload | None = None
        self.uploading = asyncio.Lock()
        #: What it has uploaded and not yet loaded, which a full store must not evict meanwhile.
        self._uploaded: deque[Lease] = deque()

    def greet(self, hello: Hello) -> None:
        self.greeted, self.name = True, hello.name[:64]
        if len(hello.secret) >= 16:
            self.owner = self.identity.owner(hello.secret)

    def keep_uploaded(self, lease: Lease) -> None:
        self._uploaded.append(lease)
        if len(self._uploaded) > _UPLOADS_KEPT:
            self._uploaded.popleft().close()

    def drop_uploaded(self) -> None:
        while self._uploaded:
            self._uploaded.pop().close()

    def close_files(self) -> None:
        if self.upload:
            self.upload.close()
        self.drop_uploaded()


class Clients:
    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._ids = itertools.count(1)
        self.by_key: dict[str, Client] = {}
        self.last_came = 0.0

    def all(self) -> list[Client]:
        return list(self.by_key.values())

    def add(self, identity: Identity, transport: str, send: Send) -> Client:
        settings = self._settings()
        same_user = sum(client.identity.user == identity.user for client in self.by_key.values())
        for name, count in (("max_connections", len(self.by_key)), ("max_user_connections", same_user)):
            if count >= getattr(settings, name):
                raise LimitExceeded(
                    f"the daemon is at {name} ({getattr(settings, name)}); close some, or raise the limit"
                )
        client = Client(next(self._ids), identity, transport, send)
        self.by_key[client.key], self.last_came = client, time.monotonic()
        return client
