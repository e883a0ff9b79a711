"""What the daemon cannot serve runs in-process, where that is allowed, with one warning."""

import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import cotile
from tests import models

X = {"x": np.float32([1, 2])}
TEN = ort.OrtValue.ortvalue_from_numpy(np.array(10, np.float32))
PROGRAM = """
import sys, warnings, numpy as np, onnxruntime as ort
warnings.simplefilter("error")
options = ort.SessionOptions()
options.optimized_model_filepath = sys.argv[1]
for path in sys.argv[2:]:
    session = ort.InferenceSession(path, options)
    binding = ort.IOBinding(session)
    binding.bind_cpu_input("x", np.float32([1]))
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    print(binding.copy_outputs_to_cpu()[0], "in-process" if hasattr(session, "_sess") else "served")
"""


@pytest.fixture(autouse=True)
def address(daemon, monkeypatch):
    monkeypatch.setenv("COTILE_ADDRESS", daemon.address)


@pytest.fixture
def paths(tmp_path):
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.onnx").write_bytes(models.add())
    return [tmp_path / name / "model.onnx" for name in ("first", "second")]


def with_initializer():
    (options := ort.SessionOptions()).add_initializer("amount", TEN)
    return options


def test_an_added_initializer_runs_in_process_with_one_warning():
    with pytest.warns(UserWarning, match="runs in-process, on the CPU: SessionOptions.add_initializer") as said:
        session = cotile.InferenceSession(models.add(), with_initializer(), fallback=True)
        assert session.run(None, X, cotile.RunOptions())[0].tolist() == [11, 12]
        assert [port.name for port in session.get_inputs()] == ["x"]
    assert len(said) == 1


def test_an_option_off_the_allow_list_and_a_missing_daemon_fall_back(tmp_path):
    (options := cotile.SessionOptions()).add_session_config_entry("session.from_the_future", "1")
    for arguments, why in (({"sess_options": options}, "from_the_future"), ({"address": f"{tmp_path}/s"}, "no daemon")):
        with pytest.warns(UserWarning, match=why):
            session = cotile.InferenceSession(models.add(), fallback=True, **arguments)
        assert session.run(None, X)[0].tolist() == [2, 3]


def test_leaving_an_accelerator_is_said_in_so_many_words():
    with pytest.warns(UserWarning, match="on the CPU and not on ort:qnn"):
        cotile.InferenceSession(models.add(), with_initializer(), device="ort:qnn", fallback=True)


def test_a_session_falls_back_at_the_first_call_that_needs_it_and_takes_its_bindings_along():
    session = cotile.InferenceSession(models.add(), fallback=True)
    binding = session.io_binding()
    binding.bind_cpu_input("x", X["x"])
    binding.bind_output("y")
    with pytest.warns(UserWarning, match="get_tuning_results needs an engine in this process"):
        assert session.get_tuning_results() == []
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].numpy().tolist() == [2, 3]


def test_the_programs_own_mistakes_raise_as_in_onnxruntime_and_move_nothing(recwarn):
    with pytest.raises(ort.capi.onnxruntime_pybind11_state.InvalidProtobuf):
        cotile.InferenceSession(b"no model", fallback=True)
    session = cotile.InferenceSession(models.LOOKUP, fallback=True)
    with pytest.raises(cotile.InvalidArgument):
        session.run(None, {"index": np.int64([99])})
    assert not hasattr(session, "_sess") and not recwarn


def test_nothing_falls_back_out_of_a_safety_policy(start, paths, tmp_path):
    with pytest.raises(cotile.Unsupported, match="sync-each-submission policy forbids running it in-process"):
        cotile.InferenceSession(models.add(), with_initializer(), fallback=True, sync_each_submission=True)
    with pytest.raises(cotile.PolicyError):
        cotile.InferenceSession(models.add(), fallback=True, lts=True)
    guarded = start("--lts")
    with pytest.raises(cotile.Unsupported, match="the lts policy forbids"):
        cotile.InferenceSession(models.add(), with_initializer(), fallback=True, address=guarded.address)
    done = guarded.cli("exec", sys.executable, "-c", PROGRAM, tmp_path / "saved.onnx", paths[0])
    assert done.returncode == 1 and "the lts policy forbids" in done.stderr


def test_exec_runs_what_it_cannot_serve_in_process_unless_it_is_strict(daemon, paths, tmp_path):
    command = ("--", sys.executable, "-c", PROGRAM, saved := tmp_path / "saved.onnx", paths[0], paths[0])
    done = daemon.cli("exec", "--strict", *command)
    assert done.returncode == 1 and "--strict forbids running it in-process" in done.stderr and not saved.exists()
    done = daemon.cli("exec", *command)
    assert done.stdout == "[2.] in-process\n" * 2 and saved.exists()
    [warning] = [line for line in done.stderr.splitlines() if "cotile" in line]
    assert warning.startswith("cotile: warning: 'model.onnx' runs in-process") and "optimized_model_filepath" in warning


@pytest.mark.parametrize("flags", [("--only", "first/*"), ("--strict", "--only", "*.onnx", "--skip", "*/second/*")])
def test_only_and_skip_choose_models_by_path(daemon, paths, flags):
    done = daemon.cli("exec", *flags, sys.executable, "-c", PROGRAM, "", *paths)
    assert (done.stdout, done.stderr) == ("[2.] served\n[2.] in-process\n", "")


def test_a_command_that_was_served_nothing_is_warned_of_and_leaves_nothing(daemon, tmp_path):
    done = daemon.cli("exec", "--", "sh", "-c", "exit 3", env={"TMPDIR": str(tmp_path)})
    assert done.returncode == 3 and "had served it nothing" in done.stderr and not list(tmp_path.iterdir())


@pytest.mark.parametrize("python", [(), ("env", "-u", "PYTHONPATH")], ids=["at exit", "from outside"])
def test_onnxruntimes_c_library_is_noticed_once(daemon, python):
    library = next(Path(find_spec("onnxruntime").origin).parent.glob("capi/libonnxruntime.so*"))
    code = f"import ctypes, sys; ctypes.CDLL({str(library)!r}); sys.stdin.readline()"
    command = [sys.executable, "-m", "cotile", "exec", "--", *python, sys.executable, "-c", code]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        said = process.stderr.readline() if python else ""
        process.stdin.close()
        assert (said + process.stderr.read()).count("loaded onnxruntime's C library") == 1
