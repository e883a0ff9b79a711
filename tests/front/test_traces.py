"""Where the time went: traces, the log of slow requests, and their metrics."""

import io
import json
import os
import signal
import subprocess
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import pairwise

import grpc
import numpy as np
import pytest
from tritonclient.grpc import service_pb2

import cotile
from cotile._cli import trace_events
from cotile._transport.waiting import FOREVER, finish
from cotile_proto.v1.internal_pb2 import UserSpans
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.trace_pb2 import Phase, Span, TraceRequest
from cotiled.config.settings import LiveSettings, Settings
from cotiled.front.monitoring.traces import _Recording
from cotiled.tile.scheduling.recorder import Recorder
from cotiled.tile.scheduling.timeline import Timeline
from tests import kernels, models
from tests.conftest import internal_errors
from tests.daemon import Daemon, until
from tests.front.test_access import ORDINARY, USERS, act
from tests.front.test_visibility import metrics
from tests.ort.test_profiling import runs
from tests.tile.rigs import needs

X = {"x": np.ones(4, np.float32)}


@pytest.fixture(scope="module")
def watched():
    flags = ["--lts", "--slow-request", "30ms", "--metrics-listen", "127.0.0.1:0", "--max-client-memory", "8MiB"]
    users = ["--socket-group", USERS] if os.geteuid() == 0 else []
    with Daemon(*flags, *users, "--max-batch", 2, "--batch-wait", 30) as own:
        own.folder.chmod(0o755)
        yield own
        assert not internal_errors(own)


def requests_in(text):
    """A trace's requests, each with its `client` and `phases`. Every row must nest as a viewer demands."""
    events, rows, requests = json.loads(text)["traceEvents"], defaultdict(list), []
    titles = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    for event in (event for event in events if event["ph"] == "X"):
        event["start"], event["end"] = (start := round(event["ts"] * 1000)), start + round(event["dur"] * 1000)
        assert 0 <= event["start"] <= event["end"]
        if event["cat"] in ("waiting", "copying", "running"):
            requests[-1]["phases"].append(event)
        else:
            rows[event["tid"]].append(event)
            requests += [event | {"client": titles[event["pid"]], "phases": []}] * (event["cat"] == "request")
    assert all(one["end"] <= other["start"] for row in rows.values() for one, other in pairwise(row))
    for request in requests:
        edges = [
            request["start"],
            *(each[edge] for each in request["phases"] for edge in ("start", "end")),
            request["end"],
        ]
        assert edges[::2] == edges[1::2]
    return requests


def phases(request):
    return [phase["name"] for phase in request["phases"]]


@contextmanager
def tracing(daemon):
    """Gives a list, which has the block's requests once that has ended."""
    requests, began, file = [], threading.Event(), io.StringIO()
    with daemon.connect("") as client:
        calls = client._link().calls
        pending = calls.start(Request(trace=TraceRequest(seconds=60)), progress=lambda _: began.set())
        assert began.wait(30)
        yield requests
        calls.post(Request(trace=TraceRequest(end=True)))
        trace_events.write(finish(pending.result(FOREVER)).trace, file)
    requests += requests_in(file.getvalue())


def test_every_run_is_traced_once_and_only_while_the_trace_lasts(daemon, client):
    model = client.load(models.add(17), "traced")
    for _ in range(50):  # By now a lane repeats it.
        model.run(X)
    with tracing(daemon) as requests:
        for _ in range(300):
            assert model.run(X)["y"][0] == 18
    model.run(X)
    with tracing(daemon) as none:
        pass
    client.unload("traced")
    assert not none and [request["name"] for request in requests] == ["run traced"] * 300
    assert all(phases(request)[-3:] == ["copying", "running", "copying"] for request in requests)
    assert any("inline" in request["args"] for request in requests) == (client.transport == "direct")
    assert {request["client"].partition(" (")[2] for request in requests} == {
        f"pid {os.getpid()}, uid {os.geteuid()}, {client.transport})"
    }


def test_a_queue_shows_what_waited_for_what_and_what_is_unfinished(daemon):
    with daemon.connect() as client:
        count, lookup, queue = client.load(models.COUNT), client.load(models.LOOKUP), client.queue()
        with tracing(daemon) as requests:
            buffer = client.alloc(4)
            queue.write(buffer, X["x"])
            with pytest.raises(cotile.InvalidArgument):
                lookup.run({"index": np.array([99])})
            queue.read(buffer).wait()
            queue.run(count, models.count(models.FOREVER))
            queue.fill(buffer, 1)
            until(lambda: sum(each["usage"]["queued"] for each in client.status()["clients"] if each["usage"]))
        with tracing(daemon) as later:
            pass
    allocate, write, failed, read, endless, fill = sorted(requests, key=lambda each: each["args"].get("unfinished", 0))[
        :6
    ]
    assert [allocate["name"], read["name"]] == ["allocate", "read"] and phases(read)[-1] == "copying"
    assert {each["args"].get("error") for each in (write, failed)} == {None, "InvalidArgument"}
    for one, other in ((endless, fill), later):
        one, other = (other, one) if one["name"] == "fill" else (one, other)
        assert one["args"]["unfinished"] and phases(one)[-1] == "running"
        assert other["name"] == "fill" and phases(other) == ["waiting for earlier work"]


@needs("sycl:cpu")
def test_launches_and_command_lists_are_traced_on_a_worker_that_may_start_meanwhile(daemon):
    with tracing(daemon) as requests, daemon.connect("sycl:cpu") as client:
        kernel, x, y = client.build(kernels.EXP)["exp_all"], client.alloc(4), client.alloc(4)
        queue, steps = client.queue(batched=True), client.command_list()
        events = [queue.launch(kernel, 4, [x, y]) for _ in range(5)]
        events[-1].wait()
        steps.launch(kernel, 4, [x, y])
        queue.submit(steps, repeat=2000).wait()
    launches = [request for request in requests if request["name"] == "launch exp_all"]
    running = [phase for launch in launches for phase in launch["phases"] if phase["name"] == "running"]
    assert len(running) == 5 and all(one["end"] <= other["start"] + 1 for one, other in pairwise(running))
    [listed] = [request for request in requests if request["name"].startswith("command list")]
    assert listed["args"]["running_ms"] > 0


def test_a_batch_names_its_members(watched):
    x = {"x": np.ones((1, 16), np.float32)}
    with watched.connect() as one, watched.connect(transport="grpc") as other, ThreadPoolExecutor() as pool:
        both = [client.load(models.matmul(), batching=True) for client in (one, other)]
        both[0].output_shapes({"x": (1, 16)})  # Waits for the analysis.
        with tracing(watched) as requests:
            list(pool.map(lambda model: model.run(x), both))
    first, second = (request for request in requests if request["name"].startswith("run"))
    assert first["args"]["batch"] == second["args"]["batch"] and "running in a batch of 2" in phases(first)
    assert second["client"].startswith(*first["args"]["batched_with"])
    assert first["client"].startswith(*second["args"]["batched_with"]) and first["client"] != second["client"]


def test_a_fence_is_in_the_trace_the_log_and_the_metrics(watched):
    with watched.connect() as busy, watched.connect() as freeing:
        count, buffer = busy.load(models.COUNT), freeing.alloc(4)
        before = metrics(watched)["cotile_fence_seconds_total", "ort:cpu"]
        with tracing(watched) as requests:
            event = busy.queue().run(count, models.count(models.FOREVER), timeout=0.3)
            buffer.free()
            with pytest.raises(cotile.Timeout):
                event.wait()
    [free] = [each for each in requests if each["name"] == "free" and each["client"] != "the daemon"]
    assert phases(free) == ["waiting in a fence"] and free["args"]["waiting_ms"] > 30
    slow = {event["kind"]: event for event in watched.events("a request was slow")}
    assert slow["free"]["waited_for"] == "a fence"
    assert slow["free"]["waiting_ms"] == pytest.approx(free["args"]["waiting_ms"], abs=0.01)
    run = slow["run"]
    assert (run["error"], run["client_pid"], run["device"]) == ("Timeout", os.getpid(), "ort:cpu")
    assert run["waiting_ms"] + run["copying_ms"] + run["running_ms"] == pytest.approx(run["total_ms"], abs=0.01)
    assert run["total_ms"] >= 300 and run["running_ms"] > 0
    waited = free["args"]["waiting_ms"] / 1000
    until(lambda: metrics(watched)["cotile_fence_seconds_total", "ort:cpu"] - before > 0.9 * waited)
    assert metrics(watched)["cotile_fences_total", "ort:cpu"] >= 1


def test_a_run_that_is_seldom_slow_is_logged_once_and_counted_under_its_name(watched):
    with watched.connect() as client:
        model, before = client.load(models.COUNT, "count"), len(watched.events("a request was slow"))
        with tracing(watched) as requests:
            for steps in [1] * 30 + [150_000]:  # The last begins inline, and becomes a task.
                assert model.run(models.count(steps))["y"] == steps
        runs = [request for request in requests if request["name"] == "run count"]
        slow = [event for event in watched.events("a request was slow")[before:] if event["kind"] == "run"]
        assert len(runs) == 31 and len(slow) == sum(run["dur"] > 30_000 for run in runs) >= 1
        assert slow[-1]["model"] == "count"
        assert slow[-1]["running_ms"] == pytest.approx(runs[-1]["args"]["running_ms"], abs=0.01)
        until(lambda: metrics(watched).get(("cotile_model_latency_seconds_count", "count", "ort:cpu"), 0) >= 31)
        now = metrics(watched)
        assert 0 < now["cotile_model_latency_seconds_bucket", "0.016384", "count", "ort:cpu"] < 31


def test_the_open_inference_protocol_is_traced(watched):
    request = service_pb2.ModelInferRequest(model_name="served", raw_input_contents=[X["x"].tobytes()])
    request.inputs.add(name="x", datatype="FP32", shape=[4])
    with watched.connect() as client, grpc.insecure_channel(watched.address) as channel:
        client.load(models.add(3), "served")
        with tracing(watched) as requests:
            for _ in range(20):
                channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")(request.SerializeToString())
    assert sum(each["name"] == "run served" and "inference" in each["client"] for each in requests) == 20


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
def test_a_user_sees_only_their_own_and_an_administrator_all(watched):
    deed = """
import threading, time
from cotile._transport.waiting import FOREVER, finish
began, calls = threading.Event(), client._link().calls
pending = calls.start(Request(trace={"seconds": 60}), progress=lambda _: began.set())
assert began.wait(30)
model = client.load(mine)
def total(): return sum(each["usage"]["requests"] for each in client.status()["devices"] if each["usage"])
before, runs = total(), 0
while not runs or total() < before + runs + 3:  # Until another user has run too.
    runs += bool(model.run({"x": np.zeros(1, np.float32)})); time.sleep(0.02)
calls.post(Request(trace={"end": True}))
trace = finish(pending.result(FOREVER)).trace
assert [each.uid for each in trace.clients] == [uid] and len(trace.models) == 1 and not trace.all_users, trace
assert [span.client for piece in trace.pieces for span in piece.spans] == [trace.clients[0].id] * runs
"""
    with watched.connect() as client, tracing(watched) as requests, ThreadPoolExecutor() as pool:
        model, acting = client.load(models.add(4)), pool.submit(act, watched, ORDINARY, [USERS], deed)
        until(lambda: model.run(X) and acting.done())
    assert acting.result() == ["done", "done"]
    assert all(any(f"uid {uid}," in request["client"] for request in requests) for uid in (0, ORDINARY))
    with grpc.insecure_channel(watched.address) as channel:  # On a socket that others may use, this is a guest.
        asked = [Request(id=1, hello={}), Request(id=2, trace={"seconds": 1})]
        replies = channel.stream_stream("/cotile.v1.Cotile/Attach")(each.SerializeToString() for each in asked)
        assert b"a guest is no user" in list(replies)[1]


def test_the_command_writes_what_it_has_at_ctrl_c(daemon, tmp_path):
    command = [sys.executable, "-m", "cotile", "trace", "-o", tmp_path / "t.json", "--seconds", "60"]
    environment = os.environ | {"COTILE_ADDRESS": daemon.address, "COTILE_TRANSPORT": "grpc"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with daemon.connect() as client, subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            assert "recording for 60 s" in process.stderr.readline()
            with pytest.raises(cotile.LimitExceeded, match="making a trace already"):
                client._ask(Request(trace=TraceRequest(seconds=1)))
            client.load(models.add(5)).run(X)
        finally:
            process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 0 and "RUNNING" in printed and "t.json: 1 request of all users" in printed
    assert len(requests_in((tmp_path / "t.json").read_text())) == 1


def test_a_trace_ends_by_itself_and_has_a_longest_length(daemon):
    with daemon.connect("") as client:
        trace = client._ask(Request(trace=TraceRequest(seconds=0.01))).trace
        assert trace.end >= trace.start + 0.009 and not trace.cut_short
        for seconds in (0, -1, 61, float("nan")):
            with pytest.raises(cotile.InvalidArgument, match="at most 60 seconds"):
                client._ask(Request(trace=TraceRequest(seconds=seconds)))


def test_a_full_trace_takes_no_more():
    recording, piece = _Recording(None, all_users=True), UserSpans(spans=[Span(kind="run")] * 30_000)
    for _ in range(5):
        recording.add("tile", piece)
    assert sum(len(each.spans) for each in recording.reply.trace.pieces) == 100_000
    assert recording.stop.is_set() and "100000 requests" in recording.reply.trace.cut_short


def test_a_request_with_endless_phases_keeps_their_seconds_and_only_the_first_of_them():
    timeline = Timeline(1, "uid-0", "command list", 0, Phase.WAITING_FOR_THE_TILE, 0.0)
    for second in range(1, 2001):
        timeline.enter(Phase.RUNNING if second % 2 else Phase.WAITING_FOR_THE_TILE, second)
    span = timeline.span(2000.0)
    assert len(span.phases) == 513 and (span.phases[-1].kind, span.phases[-1].start) == (Phase.OMITTED, 512)
    assert timeline.seconds[Phase.RUNNING] == timeline.seconds[Phase.WAITING_FOR_THE_TILE] == 1000


def test_slow_requests_beyond_a_hundred_a_second_are_only_counted(monkeypatch):
    reports, now = [], 10.0
    monkeypatch.setattr("cotiled.tile.scheduling.recorder.clock", lambda: now)
    recorder = Recorder(None, LiveSettings(Settings(slow_request=1)), reports.append)
    for now, seconds in [(10.0, 2)] * 130 + [(12.0, 0.5), (12.0, 3)]:
        recorder.close(recorder.open(1, "run", 0, Phase.RUNNING, now - seconds))
    assert [each.slow.skipped for each in reports] == [0] * 100 + [30]
    assert reports[-1].slow.seconds[Phase.RUNNING] == 3


@pytest.fixture
def profiled(watched, tmp_path):
    options = cotile.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "p"))
    return lambda: cotile.InferenceSession(models.add(6), options, address=watched.address)


def test_a_full_profile_ends_and_the_runs_go_on(profiled):
    session = profiled()
    for _ in range(600):
        assert session.run(None, X)[0][0] == 7
    with pytest.warns(RuntimeWarning, match="lacks the later runs"):
        assert 50 < runs(session.end_profiling()) < 600


def test_profiles_count_against_their_client_until_they_end(profiled):
    def one_more():
        with suppress(cotile.LimitExceeded):
            sessions.append(profiled())
            return True

    sessions = [profiled() for _ in range(3)]
    until(one_more)
    assert not one_more()
    sessions.pop().end_profiling()
    until(one_more)


def test_after_a_lost_worker_a_profile_starts_again(watched, profiled):
    session = profiled()
    session.run(None, X)
    os.kill(watched.worker(), signal.SIGKILL)
    with pytest.warns(RuntimeWarning, match="the profile lacks the runs until now"):
        session.run(None, X)
    assert runs(session.end_profiling()) == 1
