"""What the daemon may use of the host, read from a made-up /proc and /sys."""

import os
import platform
import subprocess
import sys

import psutil
import pytest

from cotiled import host


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    return write


def test_hardware_threads_of_one_core_count_once_and_cores_are_grouped_by_node(root):
    files = {}
    for cpu in range(8):
        files[f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"] = f"{cpu % 4},{cpu % 4 + 4}"
        files[f"sys/devices/system/cpu/cpu{cpu}/node{cpu % 2}"] = ""
    assert host.core_groups(root(files)) == [[0, 4], [2, 6], [1, 5], [3, 7]]
    assert host.usable_cores(root({})) == 4


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 8),
        ("0::/a/b", {"a/b/cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/b/cpu.max": "400000 100000", "a/cpu.max": "10000 100000"}, 1),
        ("0::/a/b", {"a/b/cpu.max": "6400000 100000"}, 8),
        ("0::/docker/hidden", {"cpu.max": "200000 100000"}, 2),
        ("3:cpu,cpuacct:/a", {"cpu,cpuacct/a/cpu.cfs_quota_us": 200000, "cpu,cpuacct/a/cpu.cfs_period_us": 100000}, 2),
        ("3:cpu:/a", {"cpu/a/cpu.cfs_quota_us": -1, "cpu/a/cpu.cfs_period_us": 100000}, 8),
    ],
)
def test_cores_follow_the_tightest_quota(root, membership, files, cores):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert host.usable_cores(root({"proc/self/cgroup": membership, **files})) == cores


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/b/memory.current": 1, "a/memory.max": 1000, "a/memory.current": 999}),
        ("0::/", {"memory.max": 1000, "memory.current": 1099, "memory.stat": "anon 999\ninactive_file 100"}),
        (
            "4:memory:/a",
            {
                "memory/a/memory.limit_in_bytes": 1000,
                "memory/a/memory.usage_in_bytes": 1099,
                "memory/a/memory.stat": "inactive_file 0\ntotal_inactive_file 100",
            },
        ),
    ],
)
def test_memory_is_as_full_as_the_fullest_limit_less_what_can_be_dropped(root, membership, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert host.memory(root({"proc/self/cgroup": membership, **files})) == (1000, 99.9)


def test_without_a_limit_memory_is_the_hosts(root):
    assert host.memory(root({}))[0] == psutil.virtual_memory().total


FREEING_THREADS = """
import sys, threading, psutil
from cotiled import host
if sys.argv[1] == "bound":
    host.bound_heap(8 << 20)
together, before = threading.Barrier(6), psutil.Process().memory_info().rss
def work():
    for _ in range(3):
        together.wait()
        len(b"x" * (int(sys.argv[2]) << 20))
threads = [threading.Thread(target=work) for _ in range(6)]
[thread.start() for thread in threads], [thread.join() for thread in threads]
host.trim_heap()
print(psutil.Process().memory_info().rss - before >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="this host has another C library")
def test_a_bounded_heap_gives_back_what_its_threads_have_freed():
    def kept(how):
        return int(subprocess.check_output([sys.executable, "-c", FREEING_THREADS, how, "20"]))

    assert kept("bound") < 8 < 60 < kept("as it comes")
