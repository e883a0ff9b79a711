"""The examples run as their docstrings say."""

import http.client
import json
import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from cotiled import host
from tests import models
from tests.daemon import until
from tests.homes import home  # noqa: F401

# ruff: noqa: F811
ROOT = Path(__file__).parents[2]


@pytest.fixture
def model(tmp_path):
    (path := tmp_path / "example.onnx").write_bytes(models.add(0.5))
    return str(path)


@contextmanager
def serving(daemon, *arguments, **env):
    environment = os.environ | {"COTILE_ADDRESS": daemon.address} | env
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment) as server:
        try:
            yield server
        finally:
            server.terminate()


def connected(path):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(60)
    until(lambda: sock.connect_ex(str(path)) == 0)
    return sock


@pytest.mark.parametrize("kind", ["sync", "gevent"])
def test_gunicorns_four_preloaded_workers_share_one_copy(daemon, model, home, kind):
    path, workers = home.folder / "http", set()

    def post(value):
        with closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = connected(path)
            connection.request("POST", "/", json.dumps({"x": [value]}))
            response = connection.getresponse()
            workers.add(int(response.headers["X-Worker"]))
            return json.load(response)

    def all_have_answered():
        assert list(pool.map(post, range(16))) == [{"y": [value + 0.5]} for value in range(16)]
        return len(workers) == 4

    flags = ("--preload", "--workers=4", f"--bind=unix:{path}", f"--worker-class={kind}", "--no-control-socket")
    with (
        serving(daemon, "-m", "gunicorn", *flags, "examples.gunicorn_app:app", MODEL=model),
        ThreadPoolExecutor(16) as pool,
    ):
        until(all_have_answered, 60)
        assert "error" in post("text")
        status = daemon.status()
    assert workers <= {client["pid"] for client in status["clients"]}
    assert len([copy for copy in status["models"] if "example.onnx" in str(copy)]) == 1


def test_the_asyncio_server_answers_many_connections(daemon, model, home):
    def ask(value):
        with connected(home.folder / "s") as sock, sock.makefile("rw") as lines:
            print("not JSON", json.dumps({"x": [value]}), sep="\n", file=lines, flush=True)
            assert "error" in json.loads(lines.readline())
            return json.loads(lines.readline())

    with serving(daemon, "examples/asyncio_server.py", model, home.folder / "s"), ThreadPoolExecutor(20) as pool:
        assert list(pool.map(ask, range(40))) == [{"y": [value + 0.5]} for value in range(40)]


@pytest.mark.skipif(not shutil.which("mpirun"), reason="this needs Open MPI's mpirun")
def test_twelve_ranks_under_mpirun_start_one_daemon_and_take_tiles_by_rank(home, model):
    count = min(len(host.core_groups()), 2)
    mpirun = "mpirun -n 12 --host localhost:12 --oversubscribe --allow-run-as-root --bind-to core:overload-allowed"
    local = "--map-by core --mca plm isolated --mca oob_tcp_if_include lo"
    ranks = (sys.executable, ROOT / "examples/mpi_ranks.py", model, '{"x": [1]}')
    done = home.run(*mpirun.split(), *local.split(), *ranks, env={"COTILE_CPU_TILES": str(count)})
    assert done.returncode == 0, done.stderr
    [daemon] = home.daemons()
    tiles = [f"ort:cpu.{index}" for index in range(count)] if count > 1 else ["ort:cpu"]
    assert sorted(map(json.loads, done.stdout.splitlines()), key=lambda report: report["rank"]) == [
        {"rank": rank, "daemon": daemon.pid, "tile": tiles[rank % count], "outputs": {"y": [1.5]}} for rank in range(12)
    ]
    assert os.sched_getaffinity(0) <= set(daemon.cpu_affinity())
