"""The front's parts, put together."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cotile_proto.v1.status_pb2 import Policy
from cotiled.config.settings import Settings
from cotiled.front.models.compiler import Compiler
from cotiled.front.models.handles import Holdings
from cotiled.front.models.instances import Instances
from cotiled.front.models.registry import Registry
from cotiled.front.models.sources import Sources
from cotiled.front.sessions.table import Clients
from cotiled.front.supervisor.devices import DeviceCatalog
from cotiled.front.supervisor.jobs import Jobs
from cotiled.front.supervisor.placement import Placement
from cotiled.store.cache import CompileCache
from cotiled.store.models import ModelStore


class Front:
    def __init__(self, settings: Settings) -> None:
        #: Replaced whole by a reload or a change of policy.
        self.settings = settings
        self.started = time.monotonic()
        self.stopping = asyncio.Event()
        #: Operations under way, which a stop lets finish.
        self.in_flight = 0

        def current() -> Settings:
            return self.settings

        self.jobs = Jobs(current)
        self.clients = Clients(current)
        self.catalog = DeviceCatalog(settings, self.jobs)
        self.sources = Sources(ModelStore(Path(settings.state_dir)), self.jobs)
        self.compiler = Compiler(current, CompileCache(Path(settings.cache_dir)), self.sources, self.jobs)
        self.instances = Instances(current, self.compiler, self.sources)
        self.placement = Placement(current, self.catalog, self.clients, self.instances)
        self.holdings = Holdings(current, self.clients, self.instances)
        self.names = Registry(current, self.sources, self.instances, self.placement, self.clients, self.holdings)

    def policy(self) -> Policy:
        return Policy(lts=self.settings.lts, sync_each_submission=self.settings.sync_each_submission)

    @contextmanager
    def working(self) -> Iterator[None]:
        self.in_flight += 1
        try:
            yield
        finally:
            self.in_flight -= 1
