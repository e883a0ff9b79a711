"""Listens on the daemon's two sockets, and again whenever their files vanish."""

import asyncio
from functools import partial

from cotile_proto.errors import Error
from cotiled.front.monitoring.warnings import Warnings
from cotiled.front.server.direct import DirectServer
from cotiled.front.server.grpc import GrpcServer
from cotiled.front.server.sockets import SocketFiles
from cotiled.front.tasks import spawn
from cotiled.logs import log

_PERIOD = 1.0


class Listeners:
    def __init__(self, files: SocketFiles, direct: DirectServer, grpc: GrpcServer, warnings: Warnings) -> None:
        self._files, self._direct, self._grpc, self._warnings = files, direct, grpc, warnings

    async def start(self) -> None:
        await self._bind()
        self._watching = spawn(self._watch())

    async def _bind(self) -> None:
        files = self._files
        # The direct socket comes first: a client that finds only the gRPC one takes it for forwarded.
        if not files.is_ours(files.direct):
            with files.binding(files.direct) as path:
                self._direct.listen(path)
        if not files.is_ours(files.grpc):
            with files.binding(files.grpc) as path:
                await self._grpc.listen(path)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_PERIOD)
            if await asyncio.to_thread(self._files.intact):
                continue
            try:
                await asyncio.to_thread(partial(self._files.claim, parents=False))
                await self._bind()
            except (Error, OSError) as error:
                if not self._warnings.socket_failure:
                    log.error("the daemon's sockets have gone, so it gets no new clients", error=str(error))
                self._warnings.socket_failure = str(error)
            else:
                log.warning("the daemon's sockets had gone, and are back", socket=self._files.grpc)
                self._warnings.socket_failure = ""

    def stop(self) -> None:
        """Accepts no more direct clients. gRPC's are turned away by its services."""
        self._watching.cancel()
        self._direct.stop_accepting()
