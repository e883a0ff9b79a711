import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest

from cotile_proto.errors import CompileError, DeviceLost, InvalidArgument, RunFailed
from cotiled import host
from cotiled.drivers.base import LocalMemory, Series
from cotiled.drivers.memory import TensorRef
from tests import kernels
from tests.drivers.sycl import bare
from tests.drivers.sycl.bare import download, upload

pytestmark = pytest.mark.skipif(not find_spec("dpctl"), reason="needs cotile[sycl]")

SOURCE = "".join(getattr(kernels, name) for name in ("SAXPY", "REDUCE", "ATOMIC_ADD", "EXP", "MATMUL", "IDS", "SPIN"))
X = np.random.default_rng(0).random(1024, np.float32)


@pytest.fixture(scope="module")
def driver():
    # The scripts that other cases start must not inherit the worker's environment.
    with mock.patch.dict(os.environ):
        return bare.open_cpu()


@pytest.fixture(scope="module", params=["llvm", "translator"])
def program(driver, request):
    return bare.load(driver, SOURCE, spirv_generator=request.param)


def run(driver, program, *launch):
    stream = driver.stream(in_order=True)
    stream.wait([stream.submit(program.prepare(*launch))])


def test_kernels_agree_with_numpy(driver, program):
    x, y, sums = upload(driver, X), upload(driver, X), driver.allocate(16 * 4)
    run(driver, program, "saxpy", [1024], [], [np.float32(2), x, y])
    np.testing.assert_allclose(download(y, np.float32), 3 * X, rtol=1e-6)
    run(driver, program, "exp_all", [1024], [], [x, y])
    np.testing.assert_allclose(download(y, np.float32), np.exp(X), rtol=1e-6)
    run(driver, program, "reduce", [1024], [64], [x, sums, LocalMemory(64 * 4)])
    np.testing.assert_allclose(download(sums, np.float32), X.reshape(16, 64).sum(1), rtol=1e-5)
    run(driver, program, "matmul", [32, 16], [], [x, x, y, np.int32(24)])
    product = X[: 16 * 24].reshape(16, 24) @ X[: 24 * 32].reshape(24, 32)
    np.testing.assert_allclose(download(y, np.float32)[:512].reshape(16, 32), product, rtol=1e-5)


@pytest.mark.parametrize("in_order", [True, False])
def test_one_launch_may_be_submitted_many_times(driver, program, in_order):
    total, stream = upload(driver, np.zeros(1, np.int32)), driver.stream(in_order)
    launch = program.prepare("atomic_add_all", [100], [], [upload(driver, np.arange(100, dtype=np.int32)), total])
    stream.wait([stream.submit(launch) for _ in range(64)])
    assert download(total, np.int32) == 64 * 4950


@pytest.mark.parametrize("in_order", [True, False])
def test_a_series_is_done_in_order_with_one_event(driver, program, in_order):
    memory, stream = upload(driver, np.ones(2, np.float32)), driver.stream(in_order)
    x, y = (TensorRef(memory, offset, np.dtype("float32"), (1,)) for offset in (0, 4))
    steps = [program.prepare("saxpy", [1], [], [np.float32(1), *pair]) for pair in ((x, y), (y, x))]
    first = stream.submit(Series([steps[0], Series(steps[1:])], times=5))
    stream.wait([stream.submit(Series([]), [first])])
    assert list(download(memory, np.float32)) == [144, 89]


@pytest.mark.parametrize("local", [[], [4, 3, 1]])
def test_ranges_are_in_opencls_order(driver, program, local):
    out = driver.allocate(8 * 3 * 2 * 4)
    run(driver, program, "ids", [8, 3, 2], local, [out])
    z, y, x = np.indices((2, 3, 8))
    np.testing.assert_array_equal(download(out, np.int32).reshape(2, 3, 8), x + 100 * y + 10000 * z)


def test_scalars_of_every_width_arrive(driver):
    source = "kernel void k(global double *o, char c, ushort s, long l, half h, double d) "
    program = bare.load(driver, source + "{ o[0] = c; o[1] = s; o[2] = l; o[3] = h; o[4] = d; }")
    scalars = [np.int8(-2), np.uint16(60000), np.int64(-(2**40)), np.float16(1.5), np.float64(0.1)]
    run(driver, program, "k", [1], [], [out := driver.allocate(40), *scalars])
    assert list(download(out, np.float64)) == scalars


@pytest.mark.parametrize(
    ("whole", "group", "local_bytes", "reason"),
    [
        ([1 << 20], [1 << 20], 4, "too large"),
        ([1024, 1024], [1024, 1024], 4, "too large"),
        ([100], [64], 256, "multiple"),
        ([64], [64], 1 << 30, "local memory"),
        ([1 << 16, 1 << 15], [], 4, "split the launch"),
    ],
)
def test_what_exceeds_the_device_is_refused_before_it_is_submitted(driver, program, whole, group, local_bytes, reason):
    x = driver.allocate(4)
    with pytest.raises(InvalidArgument, match=reason):
        program.prepare("reduce", whole, group, [x, x, LocalMemory(local_bytes)])


def test_transfers_do_not_wait_for_kernels_that_fill_the_device(driver, program):
    items, stream = 4 * os.cpu_count(), driver.stream(in_order=True)
    out, other = upload(driver, np.zeros(items, np.int32)), driver.allocate(X.nbytes)
    event = stream.submit(program.prepare("spin", [items], [1], [np.uint64(50_000_000), out, np.int32(1)]))
    with ThreadPoolExecutor() as threads:
        threads.submit(stream.wait, [event])
        time.sleep(0.02)
        other.zero()
        other.write(4, X[:1].view(np.uint8))
        assert list(download(other, np.float32)[:3]) == [0, X[0], 0]
        assert not download(out, np.int32).all()
    assert download(out, np.int32).all()


def test_the_transfers_that_gpus_use_work_on_the_cpu_too(driver):
    from cotiled.drivers.sycl.memory import DeviceMemory

    memory, out = DeviceMemory(driver._context, 1 << 20), np.ones(4, np.uint8)
    memory.write(0, out)
    memory.zero()
    memory.write(2, np.array([7, 8], np.uint8))
    memory.read(1, out)
    memory.free()
    assert list(out) == [0, 7, 8, 0]


def test_strided_transfers_that_gpus_use_move_only_their_own_elements(driver):
    from cotiled.drivers.sycl.memory import DeviceMemory

    numbers, transfers = np.random.default_rng(0), driver.transfers
    mirror = numbers.integers(0, 255, 12 << 20, np.uint8)
    memory = DeviceMemory(driver._context, mirror.size)
    memory.write(0, mirror)

    def ref(view):
        return TensorRef(memory, view.ctypes.data - mirror.ctypes.data, view.dtype, view.shape, view.strides)

    field, cube = mirror.view(np.uint16).reshape(3072, 2048), mirror[: 3**14].reshape((3,) * 14)
    many_axes = mirror[: 1 << 18].reshape((2,) * 18).T
    for view in (field[:, 5], field[::-2, 1:], cube[(slice(None, None, 2),) * 14], many_axes):
        before = transfers.to_device, transfers.from_device
        np.testing.assert_array_equal(transfers.fetch(ref(view)), view)
        view[...] = data = numbers.integers(0, 255, view.shape, view.dtype)
        transfers.copy(ref(view), data)
        assert (transfers.to_device - before[0], transfers.from_device - before[1]) == (view.nbytes, view.nbytes)
    transfers.copy(ref(field[:, 0]), ref(field[::-1, 9]))
    field[:, 0] = field[::-1, 9]
    np.testing.assert_array_equal(download(memory, np.uint8), mirror)
    memory.free()


def test_a_refusal_is_not_taken_for_a_lost_device(driver):
    with pytest.raises(MemoryError):
        driver.allocate(1 << 50)
    with pytest.raises(CompileError, match="declared but not defined"):
        bare.load(driver, "int f(void); kernel void k(global int *a) { a[0] = f(); }")
    greedy = bare.load(driver, "kernel void k(global int *a) { volatile local int b[1 << 22]; a[0] = b[a[0]]; }")
    with pytest.raises(RunFailed, match="local memory"):
        run(driver, greedy, "k", [1], [], [driver.allocate(4)])


def test_a_wait_that_leaves_its_work_incomplete_means_the_device_is_lost(driver, program):
    unknown = mock.patch("cotiled.drivers.sycl.native.status", return_value=0)
    with unknown, pytest.raises(DeviceLost):
        run(driver, program, "ids", [1], [], [driver.allocate(4)])


@pytest.mark.parametrize("mode", ["drain", "no-drain"])
def test_a_free_under_running_work_is_harmful_unless_it_drains_first(mode):
    command = [sys.executable, "-m", "tests.drivers.sycl.bare_hazard", mode]
    ended = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True, check=False)
    harmed = ended.returncode < 0 or ended.stdout == "corrupted\n"
    assert (harmed, ended.returncode == 0) == (mode == "no-drain", mode == "drain"), ended.stderr


def test_a_dropped_program_and_its_queue_give_their_memory_back(driver):
    from cotiled.drivers.sycl import strided

    target, sizes = TensorRef(driver.allocate(4), 0, np.dtype(np.uint8), (4,)), []
    for _ in range(6):
        stream = driver.stream(in_order=True)
        stream.wait([stream.submit(stream.fill(target, b"x"))])
        strided._program.cache_clear()
        del stream
        host.trim_heap()
        sizes.append(psutil.Process().memory_info().rss)
    assert sizes[-1] - sizes[1] < 4 << 20  # Each would keep about 3 MiB.
