"""`cotile compile` for sycl devices, and the checks between a shipped graph and its first answer."""

import numpy as np
import pytest

import cotile
from cotiled.drivers.sycl import graph
from cotiled.drivers.sycl.verification import agrees
from tests.sycl_models.support import NET, assert_right, generator_of, rows
from tests.tile.rigs import needs

pytestmark = needs("sycl:cpu")


def test_what_is_shipped_runs(client, shipped):
    assert_right(client.load(shipped / "model.onnx").run({"x": rows(3)}), NET, {"x": rows(3)})


def test_lts_refuses_a_graph_that_was_made_without_it(lts_daemon, shipped):
    assert generator_of(shipped / "model.spv") == 43
    with lts_daemon.connect("sycl:cpu") as client, pytest.raises(cotile.PolicyError, match="--lts"):
        client.load(shipped / "model.onnx")


def test_a_graph_that_computes_wrongly_is_not_served(client, shipped):
    stored = graph.read(shipped / "model.graph")
    first, second = stored.graph.weights
    for step in stored.graph.steps:
        step.arguments[:] = [({first: second, second: first}.get(block, block), at) for block, at in step.arguments]
    graph.write(shipped / "model.graph", stored)
    with pytest.raises(cotile.Unsupported, match=r"does not give onnxruntime's answer .* output 'y' differs in \d+ of"):
        client.load(shipped / "model.onnx")


@pytest.mark.parametrize("mask", [-np.inf, np.finfo(np.float32).min, -1e9])
def test_a_mask_in_an_output_hides_no_error_beside_it(mask):
    right = np.array([mask, mask, 1, 2], np.float32)
    assert agrees(right + np.float32([0, 0, 1e-4, 0.1]), right, 1e-3).tolist() == [True, True, True, False]
