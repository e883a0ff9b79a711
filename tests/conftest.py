import os
import signal

import pytest
from hypothesis import settings

from tests.daemon import Daemon

for name in [name for name in os.environ if name.startswith(("COTILE_", "ONEAPI_"))]:
    del os.environ[name]
# No test may start the user's own daemon by accident.
os.environ.update(ORT_DISABLE_TELEMETRY="1", COTILE_AUTOSTART="0", OPENBLAS_NUM_THREADS="1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def internal_errors(daemon):
    return [event for event in daemon.events() if "exception" in event]


@pytest.fixture(scope="session")
def daemon():
    """Shared by the tests that neither harm it nor count what it holds."""
    with Daemon() as shared:
        yield shared
        assert shared.stop(signal.SIGTERM) == 0
        assert not internal_errors(shared)


@pytest.fixture
def start():
    """Starts a daemon of the test's own, with the flags given."""
    daemons = []

    def start_daemon(*flags, env=None):
        daemons.append(Daemon(*flags, env=env))
        return daemons[-1].start()

    yield start_daemon
    errors = [error for own in daemons for error in internal_errors(own)]
    for own in daemons:
        own.close()
    assert not errors


@pytest.fixture(params=["direct", "grpc"])
def transport(request):
    return request.param


@pytest.fixture
def client(daemon, transport):
    with daemon.connect(transport=transport) as connected:
        assert connected.transport == transport
        yield connected
