"""Building and launching kernels through a daemon."""

import socket
from pathlib import Path

import numpy as np
import pytest

import cotile
from tests import kernels, stencil
from tests.daemon import until
from tests.tile.rigs import SOURCE, KernelRig, needs, value

pytestmark = needs("sycl:cpu")

NUMERIC = "".join(getattr(kernels, name) for name in ("SAXPY", "REDUCE", "ATOMIC_ADD", "EXP", "MATMUL", "IDS"))


@pytest.fixture
def client(daemon_with):
    with daemon_with().connect("sycl:cpu") as connected:
        yield connected


def upload(client, array):
    buffer = client.alloc(array.shape, array.dtype)
    buffer.write(array)
    return buffer


@pytest.mark.parametrize(("flags", "generator"), [((), 43), (("--lts",), 6)], ids=["llvm", "translator"])
def test_kernels_agree_with_numpy_through_both_generators(daemon_with, transport, flags, generator):
    numbers = np.random.default_rng(0)
    a, b = numbers.random((16, 24), np.float32), numbers.random((24, 32), np.float32)
    counts = numbers.integers(-99, 99, 1000, np.int32)
    with daemon_with(*flags).connect("sycl:cpu", transport) as client, client.queue(batched=True) as queue:
        program, x, y = client.build(NUMERIC), upload(client, a), upload(client, a)
        assert int.from_bytes(program.spirv[10:12], "little") == generator
        queue.launch(program["saxpy"], (a.size,), [np.float32(2), x, y])
        np.testing.assert_allclose(y.read(), 3 * a, rtol=1e-6)
        queue.launch(program["exp_all"], a.size, [x, y])
        np.testing.assert_allclose(y.read(), np.exp(a), rtol=1e-6)
        queue.launch(program["reduce"], a.size, [x, sums := client.alloc(6), cotile.LocalMemory(256)], local=64)
        np.testing.assert_allclose(sums.read(), a.reshape(6, 64).sum(1), rtol=1e-5)
        queue.launch(program["atomic_add_all"], 1000, [upload(client, counts), total := client.alloc(1, "int32")])
        assert total.read() == counts.sum()
        queue.launch(program["matmul"], (32, 16), [x, upload(client, b), c := client.alloc((16, 32)), 24], (8, 8))
        np.testing.assert_allclose(c.read(), a @ b, rtol=1e-5)


def test_ranges_are_in_opencls_order(client):
    out = client.alloc((2, 3, 8), "int32")
    client.queue().launch(client.build(NUMERIC)["ids"], (8, 3, 2), [out])
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out.read(), x + 100 * y + 10000 * z)


def test_a_repeated_launch_sees_each_change_of_its_arguments(client):
    queue, saxpy, x = client.queue(), client.build(NUMERIC)["saxpy"], upload(client, np.ones(4, np.float32))
    y, z = client.alloc(4), client.alloc(4)
    for size, factor, target in [(4, 1, y), (4, 1, y), (4, 2.5, y), (4, np.float32(10), y), (2, 1, y), (4, 1, z)]:
        queue.launch(saxpy, size, [factor, x, target])
    assert (y.read().tolist(), z.read().tolist()) == ([15.5, 15.5, 14.5, 14.5], [1] * 4)


@pytest.mark.parametrize(
    ("name", "wide", "local", "arguments", "words"),
    [
        ("saxpy", 4, None, lambda b: [1.0, b], "takes 3 arguments"),
        ("saxpy", 4, None, lambda b: [b, b, b], "is a buffer, expected a float32"),
        ("saxpy", 4, None, lambda b: [np.float64(1), b, b], "is a float64, expected a float32"),
        ("saxpy", 4, None, lambda b: [np.int32(1), b, b], "expected a float32"),
        ("saxpy", 4, None, lambda b: [1.0, b, np.zeros(4)], "not a ndarray"),
        ("saxpy", 4, None, lambda b: [1.0, b, b[::2]], "not contiguous"),
        ("saxpy", 4, None, lambda b: [1e300, b, b], "does not fit"),
        ("saxpy", 4, None, lambda b: b, "are a list"),
        ("saxpy", 0, None, lambda b: [1.0, b, b], "global range"),
        ("saxpy", (1, 1, 1, 1), None, lambda b: [1.0, b, b], "1 to 3"),
        ("saxpy", 2**31, None, lambda b: [1.0, b, b], "split the launch"),
        ("saxpy", 6, 4, lambda b: [1.0, b, b], "must divide"),
        ("reduce", 4, 4, lambda b: [b, b, b], "expected local memory"),
        ("reduce", 4, 4, lambda b: [b, b, cotile.LocalMemory(1 << 30)], "this device has"),
        ("matmul", (8, 8), (4, 4), lambda b: [b, b, b, 8], "requires the local range"),
        ("matmul", (8, 8), None, lambda b: [b, b, b, 2**40], "does not fit"),
    ],
)
def test_a_launch_that_does_not_match_the_kernel_is_refused(client, name, wide, local, arguments, words):
    kernel, buffer = client.build(NUMERIC)[name], client.alloc(64)
    with pytest.raises(cotile.InvalidArgument, match=words):
        client.queue().launch(kernel, wide, arguments(buffer), local).wait(30)


def test_a_compile_error_shows_the_diagnostics_and_a_good_source_compiles_once(client, daemon_with):
    with pytest.raises(cotile.CompileError, match=r"(?s)2:\d+: error: .*undeclared identifier 'b'"):
        client.build("kernel void k(global int *a) {\n a[0] = b; }")
    with pytest.raises(cotile.NotFound, match="saxpy"):
        client.build(NUMERIC)["daxpy"]
    compiles = client.status()["totals"]["compiles"]
    with daemon_with().connect("sycl:cpu") as other:
        other.build(NUMERIC)
    assert client.status()["totals"]["compiles"] == compiles


def test_a_device_without_kernels_points_to_one_with(daemon_with):
    with daemon_with().connect("cpu") as other, pytest.raises(cotile.Unsupported, match="sycl device"):
        other.build(NUMERIC)


def test_a_guest_may_not_supply_kernels(start):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    start("--listen", address)
    with cotile.connect(address, "sycl:cpu") as guest, pytest.raises(cotile.PermissionDenied, match="native_code"):
        guest.build(NUMERIC)


def test_a_kernel_that_crashes_costs_the_worker_and_the_next_call_gets_a_new_one(daemon_with):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu") as client, daemon.connect("sycl:cpu", "grpc") as other:
        rigs = [KernelRig(client), KernelRig(other)]
        buffers, worker = [rig.buffer(1) for rig in rigs], daemon.worker("sycl:cpu")
        assert other.build(SOURCE).kernels
        with pytest.raises(cotile.DeviceLost):
            client.queue().launch(rigs[0].program["crash"], 1, [buffers[0]]).wait(30)
        for rig, lost in zip(rigs, buffers, strict=True):
            with pytest.raises(cotile.DeviceLost):
                lost.read()
            lost.free()
            x = rig.buffer(1)
            rig.step(rig.client.queue(), x, x)
            assert value(x) == 2
        assert daemon.worker("sycl:cpu") != worker
        assert daemon.status()["pid"] == daemon.process.pid


def test_the_example_has_twelve_processes_share_the_tile(daemon_with):
    ended = daemon_with("--lts").python(Path(__file__).parents[2] / "examples" / "twelve_ranks.py")
    assert ended.returncode == 0, ended.stderr
    assert ended.stdout.count("right") == 12


@stencil.needs_mpirun
@pytest.mark.slow
def test_the_stencil_example_keeps_its_field_on_the_device_and_agrees_with_numpy(daemon_with):
    stencil.check_example(daemon_with("--lts"), "sycl:cpu")


def test_a_launch_that_follows_an_event_goes_to_the_driver_before_that_event_ends(client):
    rig, queue = KernelRig(client), client.queue(in_order=False, batched=True)
    gated, out = rig.program["gated_write"], client.alloc(4, "uint8")
    target, seen = rig.address(out), client.alloc(4, "uint8")

    def submit(gate):
        first = queue.launch(gated, 1, [gate, target, 4])
        second = queue.copy(seen, out, after=[first])
        queue.flush()
        return second

    with rig.gate() as (flags, gate):
        flags.write([1, 0, 0])
        for _ in range(20):  # Only work that is known to be short goes to the driver together.
            submit(gate).wait(60)
        for buffer in (flags, out, seen):
            queue.fill(buffer, 0).wait(60)
        second = submit(gate)
        until(lambda: flags.read()[1])
        assert not second.done()
        assert not second.cancel()  # It is too late: the driver has it, and keeps the order by itself.
    second.wait(60)
    assert seen.read().tolist() == [0xAB] * 4
