"""What a kernel can be given, how it is built, and what it can say."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cotile
from tests import kernels
from tests.tile.rigs import KernelRig, needs

pytestmark = needs("sycl:cpu")

HEADERS = {
    "physics/cell.h": '\ufeff#include "index.h"\r\n'
    "typedef struct { char tag; double mass; float3 at; short n[3]; } Cell;",
    "physics/index.h": "typedef int index_t;",
}
SOURCE = """
#include <physics/cell.h>
typedef struct __attribute__((packed)) { char a; int b; } Packed;
kernel void values(global double *out, Cell cell, Packed packed, float4 v, uchar3 w, global const float *maybe) {
    double all[] = {cell.tag, cell.mass, cell.at.z, cell.n[2], packed.b, v.x, v.w, w.z, maybe ? *maybe : MISSING};
    for (int i = 0; i < 9; i++) out[i] = all[i];
}
kernel void integers(global long *out, index_t i, uint u, int2 pair) { out[0] = i; out[1] = u; out[2] = pair.y; }
kernel void wide(global float4 *v) { *v += 1; }
__attribute__((noinline)) size_t column(void) { return get_global_id(0); }
kernel void place(global int *out) {
    out[get_global_id(1) * 8 + column()] = 100 * get_global_offset(1) + 10 * get_group_id(0) + get_local_id(0) + 1;
}
void say(int n) { printf("cell %d\\n", n); }
kernel void talk(int n) { say(n); }
"""
CELL = np.dtype(
    {
        "names": ["tag", "mass", "at", "n"],
        "formats": ["i1", "f8", "3f4", "3i2"],
        "offsets": [0, 8, 16, 32],
        "itemsize": 48,
    }
)


class Packed(ctypes.Structure):
    _pack_, _layout_, _fields_ = 1, "ms", [("a", ctypes.c_char), ("b", ctypes.c_int)]


def build(client):
    return client.build(SOURCE, ["-D", "MISSING=(0 - 1)"], HEADERS)


@pytest.fixture(params=[((), "direct"), (("--lts",), "grpc")], ids=["llvm", "translator"])
def client(daemon_with, request):
    flags, transport = request.param
    with daemon_with(*flags).connect("sycl:cpu", transport) as connected:
        yield connected


#: For what the generator does not bear on.
one_generator = pytest.mark.parametrize("client", [((), "direct")], indirect=True, ids=["llvm"])


def test_views_vectors_structures_and_none_arrive(client):
    queue, values, out, extra = (
        client.queue(),
        build(client)["values"],
        client.alloc((3, 9), "float64"),
        client.alloc(2),
    )
    cell, packed = np.array((3, 0.25, (0, 0, 7), (0, 0, -2)), CELL), Packed(b"x", 99)
    extra.write([5, 6])
    queue.launch(values, 1, [out[0], cell, packed, (1, 0, 0, 4.5), [0, 0, 255], None])
    queue.launch(values, 1, [out[1], cell, packed, np.arange(4, dtype=np.float32), (0, 0, 1), extra[1:]])
    cell["mass"], packed.b = 8, 11
    queue.launch(values, 1, [out[2], cell[()], packed, np.arange(4, dtype=np.float32), (0, 0, 1), extra[1:]])
    assert out.read().tolist() == [
        [3, 0.25, 7, -2, 99, 1, 4.5, 255, -1],
        [3, 0.25, 7, -2, 99, 0, 3, 1, 6],
        [3, 8, 7, -2, 11, 0, 3, 1, 6],
    ]


def test_a_negative_number_for_an_unsigned_parameter_wraps_round_as_in_c(client):
    integers, out = build(client)["integers"], client.alloc(3, "int64")
    for given in (-1, np.int32(-2)):
        client.queue().launch(integers, 1, [out, given, given, (0, 0)])
        assert out.read().tolist() == [given, 2**32 + int(given), 0]


def test_what_would_be_misread_is_refused(client):
    queue, program, out = client.queue(), build(client), client.alloc(16, "int64")
    cell, rest = np.zeros((), CELL), [bytes(5), (0, 0, 0, 0), (0, 0, 0), None]
    for name, arguments, words in [
        ("integers", [out, 3_000_000_000, 0, (0, 0)], r"does not fit argument 1 \(i\) .*an int32"),
        ("integers", [out, np.uint32(3_000_000_000), 0, (0, 0)], "does not fit"),
        ("integers", [out, 0, -(2**31) - 1, (0, 0)], "a uint32"),
        ("integers", [out, 0, 0, (0, 2**31)], "does not fit"),
        ("integers", [out, 0, 0, (0, 0.5)], "must be a vector of 2"),
        ("integers", [out, 0, 0, (0, 0, 0)], "must be a vector of 2"),
        ("integers", [out, 0, 0, np.zeros(2, np.int64)], "each an int32"),
        ("integers", [out, None, 0, (0, 0)], "is None, expected an int32"),
        ("values", [out, np.zeros((), "i1,f8"), *rest], "is 9 bytes, expected a structure of 48"),
        ("values", [out.view(8, dtype="float64")[::2], cell, *rest], "not contiguous"),
        ("wide", [out[1:]], "a multiple of 16"),
    ]:
        with pytest.raises(cotile.InvalidArgument, match=words):
            queue.launch(program[name], 1, arguments)
    queue.launch(program["integers"], 1, [out, -(2**31), 2**32 - 1, (0, -7)])
    assert out[:3].read().tolist() == [-(2**31), 2**32 - 1, -7]
    for options, headers in [(5, None), ([1], None), ("", {"a.h": b""}), ("", {"../a.h": ""}), ("", {"a.h": "\0"})]:
        with pytest.raises(cotile.InvalidArgument, match=r"option|header"):
            client.build(kernels.STEP, options, headers)


def test_an_offset_moves_the_global_ids_and_not_the_groups(client):
    queue, place, out = client.queue(), build(client)["place"], client.alloc((3, 8), "int32")
    queue.launch(place, (4, 1), [out], (2, 1), offset=(3, 2))
    queue.launch(place, (2, 1), [out], (1, 1))
    assert out.read().tolist() == [[1, 11, *[0] * 6], [0] * 8, [0, 0, 0, 201, 202, 211, 212, 0]]
    for offset, words in [(1, "a number for each"), ((-1, 0), "the offset"), ((2**31, 0), "would pass")]:
        with pytest.raises(cotile.InvalidArgument, match=words):
            queue.launch(place, (1, 1), [out], offset=offset).wait()


def test_a_read_only_buffer_goes_only_to_a_parameter_that_is_const(client):
    step, table = client.build(kernels.STEP)["step_all"], client.alloc(4)
    table.share("for kernels")
    opened, queue = client.open_buffer("for kernels"), client.queue()
    queue.launch(step, 4, [opened, table]).wait()
    for _ in ("by the SDK", "by the worker"):
        with pytest.raises(cotile.PermissionDenied, match="make the parameter `const`"):
            queue.launch(step, 4, [table, opened]).wait()
        opened._allocation.writable = True
    assert opened.read().tolist() == [1] * 4


def test_printf_reaches_its_own_caller_before_the_event_ends(client, daemon_with, capsys):
    daemon, code = daemon_with(*["--lts"] * client.policy()["lts"]), f"SOURCE, HEADERS = {SOURCE!r}, {HEADERS!r}\n"
    code += """import cotile
client = cotile.connect(device="sycl:cpu")
talk, steps = client.build(SOURCE, "-DMISSING=0", HEADERS)["talk"], client.command_list()
steps.launch(talk, 1, [-1])
client.queue().submit(steps, repeat=300).wait()
"""
    queue, talk = client.queue(), build(client)["talk"]
    with ThreadPoolExecutor() as threads:
        other, number = threads.submit(daemon.python, "-c", code), 0
        while not (other.done() and number):
            queue.launch(talk, 2, [number := number + 1]).wait()
            assert capsys.readouterr().out == f"cell {number}\n" * 2
    assert other.result().stdout == "cell -1\n" * 300


@one_generator
def test_options_reach_the_devices_compiler(client):
    source = "kernel void k(global atomic_int *p, global float *x) { atomic_fetch_add(p, 1); x[1] = x[0] * x[2]; }"
    count, x, queue = client.alloc(1, "int32"), client.alloc(3), client.queue()
    x.write([1e-30, 1, 1e-10])
    queue.launch(client.build(source, "-cl-std=CL2.0")["k"], 8, [count, x])
    assert count.read() == 8 and 0 < x.read()[1] < 1e-38
    flushing = client.build(source, "-cl-std=CL2.0 -cl-denorms-are-zero")
    for program in (flushing, client.build(flushing.spirv)):
        queue.fill(x[1], 1)
        queue.launch(program["k"], 1, [count, x])
        assert x.read()[1] == 0


@one_generator
def test_division_and_square_roots_are_rounded_correctly_when_asked(client):
    source = (
        "kernel void k(global float *x, global float *y) { size_t i = get_global_id(0); y[i] = sqrt(x[i]) / y[i]; }"
    )
    a, b = np.random.default_rng(0).random((2, 4096), np.float32) + np.float32(0.1)
    queue, x, y = client.queue(), client.alloc(4096), client.alloc(4096)
    queue.write(x, a)
    queue.write(y, b)
    queue.launch(client.build(source, "-cl-fp32-correctly-rounded-divide-sqrt")["k"], 4096, [x, y])
    np.testing.assert_array_equal(y.read(), np.sqrt(a) / b)


@pytest.mark.slow
def test_auto_falls_back_to_the_translator_and_a_failed_build_has_the_drivers_log(daemon_with):
    with daemon_with().connect("sycl:cpu") as client:
        out = client.alloc(2, "int64")
        program = client.build("kernel void k(global long *p, long n) { for (long j = 0; j < n; j++) p[1] += j; }")
        client.queue().launch(program["k"], 1, [out, 100_000])
        assert out.read()[1] == 4_999_950_000 and int.from_bytes(program.spirv[10:12], "little") == 6
        refused_by_the_driver = "kernel void k(global ulong *p) { p[0] = p[1] && p[1] * p[1] / p[1] != p[1]; }"
        client.queue().launch(client.build(refused_by_the_driver)["k"], 1, [out])
        assert out.read()[0] == 1
        with pytest.raises(cotile.CompileError, match=r"(?s)Its driver says:.*nowhere"):
            client.build("int nowhere(void); kernel void k(global int *a) { a[0] = nowhere(); }")


def test_the_command_writes_spirv_that_lts_takes_with_no_device(daemon_with, tmp_path):
    for name, text in {"cells.cl": SOURCE, **HEADERS}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    daemon = daemon_with("--only-device", "ort:cpu")
    ended = daemon.cli("compile", "cells.cl", "--build-options=-DMISSING=0", cwd=tmp_path)
    assert re.match(r"cells.spv: .* with 'values'", ended.stdout), ended.stderr
    assert [device["name"] for device in daemon.status()["devices"]] == ["ort:cpu"]
    with daemon_with("--lts").connect("sycl:cpu") as client:
        integers, out = client.build((tmp_path / "cells.spv").read_bytes())["integers"], client.alloc(3, "int64")
        client.queue().launch(integers, 1, [out, 1, 2, (0, 3)])
        assert out.read().tolist() == [1, 2, 3]
        with pytest.raises(cotile.InvalidArgument, match="does not fit"):
            client.queue().launch(integers, 1, [out, 2**31, 2, (0, 3)])
    ended = daemon.cli("compile", "cells.cl", "-o", "out/bad.spv", cwd=tmp_path)
    assert ended.returncode and "undeclared identifier 'MISSING'" in ended.stderr and not (tmp_path / "out").exists()


def test_a_crash_is_laid_to_the_kernels_that_were_running(daemon_with, transport):
    daemon = daemon_with()
    with daemon.connect("sycl:cpu", transport) as culprit, daemon.connect("sycl:cpu", transport) as bystander:
        rig, idle, steps = KernelRig(culprit), bystander.queue(batched=True), bystander.command_list()
        waiting = idle.fill(bystander.alloc(1), 1)
        rig.address(buffer := rig.buffer(1))
        with pytest.raises(cotile.DeviceLost, match=r"SIG\w+ while it ran this client's kernel 'crash';"):
            culprit.queue().launch(rig.program["crash"], 1, [buffer]).wait(60)
        with pytest.raises(cotile.DeviceLost, match="another client's kernel, and none of this client's") as lost:
            waiting.wait(60)
        assert "crash" not in str(lost.value)
        with pytest.raises(cotile.DeviceLost):
            bystander.queue().submit(steps)
        with culprit.command_list() as again:  # Its program comes back by itself.
            again.launch(rig.program["step_all"], 1, [x := culprit.alloc(1), x])
            culprit.queue().submit(again, repeat=2)
            assert x.read() == 2
    assert daemon.events("a worker was lost")[-1]["kernels"][0].startswith("crash of client")
