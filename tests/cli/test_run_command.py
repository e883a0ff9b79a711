import ml_dtypes
import numpy as np
import pytest

from tests import models

TWO = models.parse("g (float[n] a, float[n] b) => (float[n] sum, float[n] file) { sum = Add(a, b) file = Sub(a, b) }")


@pytest.fixture
def run(daemon, tmp_path):
    (tmp_path / "two.onnx").write_bytes(TWO)
    np.save(tmp_path / "a.npy", np.float32([5, 7]))
    np.save(tmp_path / "b.npy", np.float32([1, 2]))
    np.savez_compressed(tmp_path / "both.npz", b=np.float32([1, 2]), a=np.float32([5, 7]))
    whole = (tmp_path / "both.npz").read_bytes()
    (tmp_path / "damaged.npz").write_bytes(whole[:55] + b"\xff" * 20 + whole[75:])
    (tmp_path / "damaged.npy").write_bytes((tmp_path / "a.npy").read_bytes().replace(b"(2,)", b"(2, "))
    return lambda *arguments: daemon.cli("run", *arguments, cwd=tmp_path)


@pytest.mark.parametrize("inputs", [["both.npz"], ["a.npy", "b.npy"], ["b.npy", "-i", "a=a.npy"]])
def test_inputs_come_from_npy_or_npz_and_outputs_go_to_npz(run, tmp_path, inputs):
    done = run("two.onnx", *inputs, "-o", "out.npz")
    assert "[6. 9.]" in done.stdout, done.stderr
    assert {name: array.tolist() for name, array in np.load(tmp_path / "out.npz").items()} == {
        "sum": [6, 9],
        "file": [4, 5],
    }


def test_a_type_that_numpy_lacks_goes_through_npy_files(run, tmp_path):
    x = np.array([1.5, -2], ml_dtypes.bfloat16)
    np.save(tmp_path / "x.npy", x)
    (tmp_path / "m.onnx").write_bytes(models.parse("g (bfloat16[2] x) => (bfloat16[2] y) { y = Identity(x) }"))
    assert run("m.onnx", "x.npy", "-o", "Y.NPY").returncode == 0
    assert np.load(tmp_path / "Y.NPY").tobytes() == x.tobytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["two.onnx", "a.npy"], "missing: 'b'"),
        (["two.onnx", "two.onnx"], "cannot be read as .npy or .npz"),
        (["two.onnx", "damaged.npz"], "cannot be read as .npy or .npz"),
        (["two.onnx", "damaged.npy"], "cannot be read as .npy or .npz"),
        (["two.onnx", "none.npy"], "no file 'none.npy'"),
        (["none.onnx", "a.npy"], "no file"),
        (["two.onnx", "both.npz", "-o", "out.npy"], "holds one array"),
    ],
)
def test_a_mistake_gets_one_line_and_writes_nothing(run, tmp_path, arguments, message):
    done = run(*arguments)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert message in done.stderr
    assert not list(tmp_path.glob("*out*"))
