"""Several tiles, on a CPU that is split in two."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

import cotile
from cotile_proto.batch_jobs import LOCAL_RANKS
from cotiled import host
from tests import models
from tests.daemon import Daemon, until

pytestmark = pytest.mark.skipif(len(host.core_groups()) < 2, reason="this needs two physical cores")
TILES = ["ort:cpu.0", "ort:cpu.1"]


def placed(daemon):
    return [client["device"] for client in daemon.status()["clients"] if client["device"]]


@pytest.fixture(scope="module")
def two():
    with Daemon("--cpu-tiles", 2) as daemon:
        yield daemon


@pytest.fixture
def split(two):
    """The daemon, once the last test's clients have left."""
    until(lambda: not placed(two))
    return two


def test_each_tile_has_a_worker_on_cores_of_its_own(split):
    cores = []
    for tile in TILES:
        with split.connect(tile) as client:
            model = client.load(models.add())
            assert (model.device, model.run({"x": [1]})["y"]) == (tile, [2])
        threads = psutil.Process(split.worker(tile)).threads()
        cores.append(set().union(*(os.sched_getaffinity(thread.id) for thread in threads)))
    assert not cores[0] & cores[1] and cores[0] | cores[1] == os.sched_getaffinity(0)
    assert sorted(copy["device"] for copy in split.status()["models"]) == TILES


def test_clients_who_come_at_once_are_spread_and_the_next_takes_the_emptier_tile(split, transport):
    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        clients = list(map(stack.enter_context, pool.map(lambda _: split.connect("cpu", transport), range(8))))
        assert sorted(client.device for client in clients) == sorted(TILES * 4)
        next(client for client in clients if client.device == TILES[1]).close()
        until(lambda: len(placed(split)) == 7)
        assert stack.enter_context(split.connect("cpu")).device == TILES[1]


def test_between_tiles_with_as_many_clients_the_one_with_less_work_is_taken(split):
    with split.connect(TILES[0]) as busy, split.connect(TILES[1]):
        queue = busy.queue()
        event = queue.run(model := busy.load(models.COUNT), models.count(models.FOREVER))
        until(lambda: any(device["usage"]["queued"] for device in split.status()["devices"]))
        with split.connect("cpu") as client:
            assert client.device == TILES[1] != model.device
        event.cancel()


@pytest.mark.parametrize("variable", LOCAL_RANKS)
def test_a_local_rank_picks_its_tile(split, monkeypatch, variable):
    monkeypatch.setenv("SLURM_LOCALID", "0")  # Under mpirun it numbers the launcher's helper.
    for rank in range(4):
        monkeypatch.setenv(variable, str(rank))
        with split.connect(tile="rank") as client:
            assert client.device == TILES[rank % 2]


def test_a_missing_rank_tile_or_core_is_an_error_that_says_what_there_is(split):
    with pytest.raises(cotile.InvalidArgument, match="OMPI_COMM_WORLD_LOCAL_RANK"):
        split.connect(tile="rank")
    with pytest.raises(cotile.NotFound, match=r"ort:cpu\.0, ort:cpu\.1"):
        split.connect("cpu.2")
    with pytest.raises(AssertionError, match="9999 tiles need as many cores"), ExitStack() as stack:
        stack.callback((daemon := Daemon("--cpu-tiles", 9999)).close)
        daemon.start()


def test_a_providers_device_id_is_the_tile(split):
    providers = [("CPUExecutionProvider", {"device_id": 1})]
    session = cotile.InferenceSession(models.add(), providers=providers, address=split.address)
    assert placed(split) == TILES[1:]
    assert session.run(None, {"x": [1]}) == [2]


def test_a_client_stays_on_its_tile_through_a_lost_worker_a_restart_and_a_pickle(split):
    with split.connect("cpu") as first, split.connect("cpu") as client:
        model, other = client.load(models.add()), first.device
        tile, bystander = model.device, split.worker(other)
        first.close()
        os.kill(split.worker(tile), signal.SIGKILL)
        assert model.run({"x": [1]})["y"] == [2] and model.device == tile != other
        assert split.worker(other) == bystander
        split.stop()
        split.start()
        for again in (model, pickle.loads(pickle.dumps(model))):
            assert again.run({"x": [2]})["y"] == [3] and again.device == tile
