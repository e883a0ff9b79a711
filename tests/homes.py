"""A user's own folders, in which clients start the daemon themselves."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.daemon import alive, until

_NOT_INHERITED = ("COTILE_", "SLURM_", "PBS_", "LSB_", "LSF_", "FLUX_")


class Home:
    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="cotile-"))
        self.sockets = self.folder / "cotile"
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env |= {"XDG_RUNTIME_DIR": str(self.folder), "XDG_CACHE_HOME": str(self.folder / "cache")}

    def run(self, *command, env=None, **options):
        environment = self.env | (env or {})
        return subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, **options)

    def python(self, code, *arguments, **options):
        done = self.run(sys.executable, "-c", code, *arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def daemons(self):
        """The daemons that run here, by the pids in their locks."""
        pids = [int(text) for lock in self.sockets.glob("*.lock") if (text := lock.read_text().strip())]
        return [psutil.Process(pid) for pid in pids if alive(pid)]

    def close(self):
        for daemon in self.daemons():
            with suppress(psutil.NoSuchProcess):
                if any(str(self.folder) in word for word in [*daemon.cmdline(), *daemon.environ().values()]):
                    daemon.send_signal(signal.SIGKILL)
                    until(lambda pid=daemon.pid: not alive(pid))
        shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture
def home():
    own = Home()
    yield own
    own.close()
