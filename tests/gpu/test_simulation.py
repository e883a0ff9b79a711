"""What a simulation uses, on Intel's Level Zero driver."""

import numpy as np
import pytest

import cotile
from tests import stencil
from tests.daemon import until
from tests.gpu.daemon import GpuDaemon
from tests.gpu.standins import LevelZero, OpenVino, WebGpu
from tests.tile import test_kernel_arguments as arguments
from tests.tile import test_transfers as transfers


@pytest.fixture(params=["v1", "v2"])
def client(daemon_on, request):
    with daemon_on(LevelZero(request.param), "--lts").connect() as connected:
        yield connected


@stencil.needs_mpirun
def test_the_stencil_example_keeps_its_field_on_the_device_and_agrees_with_numpy(daemon_on):
    stencil.check_example(daemon_on(LevelZero("v2"), "--lts"), "sycl:gpu.0")


def test_kernels_take_views_vectors_none_and_an_offset(client):
    source = "kernel void k(global float *out, float3 v, global float *p) { *out = v.z + (p ? *p : 100); }"
    kernel, queue, out = client.build(source)["k"], client.queue(), client.alloc(3)
    queue.launch(kernel, 1, [out[1:], (0, 0, 1), None])
    queue.launch(kernel, 1, [out[2:], (0, 0, 2), out[1:]])
    assert out.read().tolist() == [0, 101, 103]
    arguments.test_an_offset_moves_the_global_ids_and_not_the_groups(client)


@pytest.mark.parametrize("stack", [LevelZero("v1"), LevelZero("v2"), OpenVino(), WebGpu()], ids=str)
def test_queued_transfers_agree_with_numpy(daemon_on, stack):
    with daemon_on(stack, "--lts").connect() as client:
        for dtype in ("uint8", "complex128"):
            transfers.test_random_transfers_between_views_agree_with_numpy(client, dtype)
        transfers.test_a_write_takes_the_array_as_it_was_and_events_order_transfers(client)
        transfers.test_empty_views_and_scalars_are_transferred_too(client)


def test_a_column_moves_only_its_own_bytes(daemon_on):
    daemon = daemon_on(LevelZero("v2"), "--lts", stand_in=True)
    with daemon.connect() as client:
        field, column = client.alloc((2048, 512), "float64"), np.arange(2048.0)
        before = daemon.gpu.counters()
        field[:, 7].write(column)
        np.testing.assert_array_equal(field[::-1, 7].read(), column[::-1])
        moved = daemon.gpu.counters(before)
        assert (moved["bytes_to_device"], moved["bytes_from_device"]) == (column.nbytes, column.nbytes)


@pytest.mark.parametrize("adapter", ["v1", "v2"])
def test_a_closed_program_leaves_the_device(adapter):
    with (
        GpuDaemon(LevelZero(adapter), "--lts", "--model-idle", "0", stand_in=True) as daemon,
        daemon.connect() as client,
    ):
        out, queue = client.alloc(1, "int32"), client.queue()
        for number in (1, 2):
            program = client.build(f"kernel void k(global int *a) {{ *a = {number}; }} kernel void unused() {{}}")
            queue.launch(program["k"], 1, [out])
            program.close()
            assert out.read() == number
            until(lambda number=number: daemon.gpu.modules_destroyed >= number, 15)
        assert (daemon.gpu.modules_destroyed, daemon.gpu.kernels_destroyed) == (2, 4)


def test_a_failed_build_has_the_drivers_log(client):
    source = "kernel void k(global int *a) { volatile local int b[1 << 22]; a[0] = b[a[0]]; }"
    with pytest.raises(cotile.CompileError, match="Its driver says:\nzeModuleCreate: out of device memory"):
        client.build(source)
    with pytest.raises(cotile.CompileError, match=r"(?s)Its driver says:.*kernel 'k'"):
        client.build("int nowhere(void); kernel void k(global int *a) { a[0] = nowhere(); }")
