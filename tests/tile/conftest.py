import pytest

from tests.conftest import internal_errors
from tests.daemon import Daemon


@pytest.fixture(scope="session")
def daemon_with():
    """A daemon for each set of flags, shared by this folder's tests. They leave no buffer or work behind."""
    daemons = {}

    def get(*flags):
        if flags not in daemons:
            daemons[flags] = Daemon(*flags)
            daemons[flags].start()
        return daemons[flags]

    yield get
    errors = [error for daemon in daemons.values() for error in internal_errors(daemon)]
    for daemon in daemons.values():
        daemon.close()
    assert not errors
