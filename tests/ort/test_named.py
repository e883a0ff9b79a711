"""`InferenceSession("cotile://NAME")`."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import cotile
from tests import models

X = np.arange(3, dtype=np.float32)


@pytest.fixture
def giver(daemon):
    with daemon.connect() as client:
        client.load(models.add(1), "followed")
        yield client
        client.unload("followed")


@pytest.mark.filterwarnings("ignore:.*other inputs or outputs")
def test_a_session_and_its_pickle_follow_replacements_with_their_metadata(daemon, giver, transport):
    session = cotile.InferenceSession("cotile://followed", address=daemon.address, transport=transport)
    pickled = pickle.dumps(session)
    assert session.get_providers() == ["CPUExecutionProvider"]
    for amount in (1, 2):
        giver.load(models.add(amount), "followed")
        for _ in range(3):  # A repeated run takes another way.
            assert session.run(None, {"x": X})[0].tolist() == (X + amount).tolist()

    giver.load(models.parse("two (float[n] x) => (float[n] a, float[n] b) { a = Neg(x) b = Abs(x) }"), "followed")
    assert [each.tolist() for each in session.run(None, {"x": X})] == [(-X).tolist(), X.tolist()]

    giver.load(models.parse("texts (string[n] s) => (string[n] t) { t = Identity(s) }"), "followed")
    assert session.run(["t"], {"s": np.array(["a"])})[0].tolist() == ["a"]
    assert session.get_modelmeta().graph_name == "texts"
    for each in (session, pickle.loads(pickled)):
        assert (each.get_inputs()[0].name, each.get_outputs()[0].type) == ("s", "tensor(string)")
        assert each.run(None, {"s": np.array(["é"])})[0].tolist() == ["é"]

    giver.rollback("followed")
    assert [port.name for port in session.get_outputs()] == ["a", "b"]
    assert pickle.loads(pickled).run(["b"], {"x": -X})[0].tolist() == X.tolist()


def test_options_are_warned_of_and_a_missing_name_never_falls_back(daemon, giver):
    with pytest.warns(UserWarning, match="'batching', 'optimization'"):
        options = cotile.SessionOptions(graph_optimization_level=0)
        cotile.InferenceSession(Path("cotile://followed"), options, address=daemon.address, batching=True)
    with pytest.warns(UserWarning, match="is on ort:cpu"):
        cotile.InferenceSession("cotile://followed", providers=["CUDAExecutionProvider"], address=daemon.address)
    with pytest.raises(cotile.NotFound, match="no model named 'missing'"):
        cotile.InferenceSession("cotile://missing", address=daemon.address, fallback=True)


def test_it_works_under_exec_whatever_that_chooses(daemon, giver):
    code = (
        "import numpy, onnxruntime\n"
        "session = onnxruntime.InferenceSession('cotile://followed', providers=['CPUExecutionProvider'])\n"
        "print(session.run(None, {session.get_inputs()[0].name: numpy.ones(1, 'f4')}))"
    )
    ran = daemon.cli("exec", "--only", "*.onnx", "--", sys.executable, "-c", code)
    assert (ran.stdout, ran.stderr) == ("[array([2.], dtype=float32)]\n", "")
