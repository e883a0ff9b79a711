"""`enable_profiling` gives onnxruntime's own profile of one session's runs."""

import json
import pickle
import re
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import cotile
from tests import models
from tests.tile.rigs import needs

X = {"x": np.ones((1, 16), np.float32)}
MODEL = models.matmul(seed=41)


@pytest.fixture(autouse=True)
def elsewhere(daemon, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COTILE_ADDRESS", daemon.address)


def profiling(prefix="mine"):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, prefix
    return options


def events(name):
    return json.loads(Path(name).read_text())


def runs(name):
    return sum(event["name"] == "model_run" for event in events(name))


def test_the_profile_is_as_in_process_and_has_this_sessions_runs_alone(transport):
    began = time.time_ns()
    ours = cotile.InferenceSession(MODEL, profiling(), transport=transport, batching=True)
    theirs, other = ort.InferenceSession(MODEL, profiling()), cotile.InferenceSession(MODEL, transport=transport)
    for _ in range(30):
        assert np.array_equal(ours.run(None, X), theirs.run(None, X))
        other.run(None, X)
    assert began < (start := ours.get_profiling_start_time_ns()) < theirs.get_profiling_start_time_ns()
    name, reference = ours.end_profiling(), theirs.end_profiling()
    assert re.sub(r"\d", "0", name) == re.sub(r"\d", "0", reference) and runs(name) == 30

    def outline(name):
        return [(each["cat"], each["name"], each["args"].keys()) for each in events(name)[1:]]

    assert outline(name) == outline(reference)  # The first event says whether the model came from a file.
    assert np.array_equal(ours.run(None, X), theirs.run(None, X))
    assert ours.end_profiling() == other.end_profiling() == theirs.end_profiling() == ""
    assert (ours.get_profiling_start_time_ns(), other.get_profiling_start_time_ns()) == (start, 0)


def test_a_session_that_is_dropped_writes_its_profile_and_a_copy_has_its_own():
    session = cotile.InferenceSession(MODEL, profiling())
    session.run(None, X)
    copy = pickle.loads(pickle.dumps(session))
    for _ in range(2):
        copy.run(None, X)
    del session, copy
    assert sorted(map(runs, Path().glob("mine_*.json"))) == [1, 2]


def test_a_seeded_model_draws_the_same_numbers_and_goes_on_after_the_profile():
    model = models.parse("g (float[1] x) => (float[4] y) { y = RandomUniform <shape = [4]> () }")
    plain, profiled = (cotile.InferenceSession(model, options, seed=7) for options in (None, profiling()))
    for _ in range(2):
        assert np.array_equal(*(each.run(None, {"x": np.ones(1, np.float32)}) for each in (plain, profiled)))
        profiled.end_profiling()


def test_a_named_model_is_profiled_too(daemon):
    with daemon.connect() as client:
        client.load(MODEL, "profiled")
        session = cotile.InferenceSession("cotile://profiled", profiling())
        session.run(None, X)
        client.model("profiled").run(X)
        assert runs(session.end_profiling()) == 1
        client.unload("profiled")


def test_under_exec_the_daemon_runs_it_and_the_file_is_written_at_exit(daemon, transport):
    Path("m.onnx").write_bytes(MODEL)
    program = """
import numpy as np, onnxruntime as ort
options = ort.SessionOptions()
options.enable_profiling = True
session = ort.InferenceSession("m.onnx", options)
session.run(None, {"x": np.ones((1, 16), np.float32)})
"""
    ended = daemon.cli("exec", "--", sys.executable, "-c", program, env={"COTILE_TRANSPORT": transport})
    assert (ended.returncode, ended.stderr) == (0, "")
    [name] = Path().glob("onnxruntime_profile__*.json")
    assert runs(name) == 1 and {event["pid"] for event in events(name)} == {daemon.worker()}


@needs("openvino:cpu")
def test_a_device_without_onnxruntime_warns_or_falls_back():
    with pytest.warns(UserWarning, match="enable_profiling is ignored: openvino:cpu does not run"):
        assert cotile.InferenceSession(MODEL, profiling(), device="openvino:cpu").end_profiling() == ""
    with pytest.warns(UserWarning, match="runs in-process"):
        session = cotile.InferenceSession(MODEL, profiling(), device="openvino:cpu", fallback=True)
    session.run(None, X)
    assert runs(session.end_profiling()) == 1
