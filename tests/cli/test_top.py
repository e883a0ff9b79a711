"""The arithmetic of `cotile top`."""

from cotile._api.reports import plain
from cotile._cli.top import frame
from cotile_proto.v1.status_pb2 import Status


def report(at, requests, histogram=(), restarts=0, **more):
    usage = {"requests": requests, "device_seconds": requests / 1000, "latency_seconds": requests / 500}
    device = {"name": "tile", "usage": usage, "latency_histogram": histogram, "restarts": restarts}
    return plain(Status(pid=1, uptime_seconds=at, devices=[device], **more))


def device_row(before, now):
    return next(line.split()[3:7] for line in frame(before, now) if line.startswith("tile"))


def test_rates_are_of_the_interval_alone():
    before, now = report(10, 100, [0] * 20 + [100]), report(12, 1100, [0] * 11 + [995, 5] + [0] * 7 + [100])
    assert device_row(before, now) == ["500", "50%", "2.0ms", "<2.0ms"]


def test_a_replaced_worker_gives_no_negative_rate():
    assert device_row(report(10, 900), report(11, 100, restarts=1)) == ["100", "10%", "2.0ms", "-"]


def test_a_crowd_fits_the_screen_with_the_busiest_first():
    crowd = {
        "clients": [{"id": n, "name": f"client-{n}", "usage": {"device_seconds": n}} for n in range(100)],
        "models": [{"id": n, "label": f"model-{n}"} for n in range(30)],
    }
    shown = frame(report(1, 0), report(2, 0, **crowd), 24)
    assert len(shown) == 24 and shown[-1].endswith("more")
    assert next(line for line in shown if line.startswith("client-")).startswith("client-99")


def test_a_device_with_its_own_memory_shows_its_use_and_the_rates_of_its_traffic():
    before, now = report(10, 1), report(12, 2)
    assert not any(line.startswith("tile:") for line in frame(before, now))
    before["devices"][0]["usage"].update(bytes_to_device=1 << 20, bytes_from_device=4096)
    now["devices"][0]["usage"].update(bytes_to_device=7 << 20, bytes_from_device=4096)
    now["devices"][0]["memory"].update(device_used_bytes=1 << 30, device_total_bytes=64 << 30)
    assert "tile: 1 GiB of 64 GiB used; 3 MiB/s to the device, 0 B/s from it" in frame(before, now)


def test_long_names_stay_whole_on_a_screen_that_they_fill():
    crowd = {
        "clients": [{"id": n, "name": f"{n}-" + "a-long-name" * 5, "usage": {"device_seconds": n}} for n in range(50)]
    }
    shown = frame(report(1, 0), report(2, 0, **crowd), 24, 80)
    assert 22 <= len(shown) <= 24 and max(map(len, shown)) <= 80
    assert "49-" + "a-long-name" * 5 in shown


def test_a_narrow_screen_gives_up_other_columns_for_a_clients_job_and_rank():
    rank = {"name": "train.py", "pid": 1234567, "uid": 0, "job": "12345678", "rank": 1023, "device": "sycl:gpu.11"}
    before, now = report(1, 0), report(2, 0, clients=[rank])
    narrow, wide = ([line.split() for line in frame(before, now, width=width)] for width in (80, 120))
    assert ["train.py", "1234567", "root", "12345678", "1023", "sycl:gpu.11", "0", "0", "0%", "0", "B"] in narrow
    assert {"MEAN", "FAILED", "QUEUED"} < set(next(words for words in wide if words[:1] == ["CLIENT"]))
