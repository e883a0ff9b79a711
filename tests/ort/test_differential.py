"""Random small graphs with odd declarations. Whatever onnxruntime answers, the daemon answers too."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import cotile
from cotile._ort import options
from tests import models

GRAPHS = 60
#: Each makes `@`, of rank 2, from the earlier values `$` and `~`.
STEPS = [
    "@ = Relu($)",
    "@ = Identity($)",
    "@ = Add($, k)",
    "@ = Mul($, ~)",
    "@ = Transpose($)",
    "@ = Softmax<axis = {axis}>($)",
    "@ = Concat<axis = {axis}>($, ~)",
    "@t = Transpose(~) @ = MatMul($, @t)",
    "@a = Constant<value_ints = [{axis}]>() @ = ReduceSum($, @a)",
    "@a = Constant<value_ints = [-1, 1]>() @ = Reshape($, @a)",
    "@s = Shape(~) @ = Expand($, @s)",
    "@s = Shape($) @ = ConstantOfShape(@s)",
    "@p = Greater($, k) @n = NonZero(@p) @ = Cast<to = 1>(@n)",
    "@r = RandomUniformLike($) @ = Add($, @r)",
    "@r = RandomNormalLike<seed = 3.0>($) @ = Add($, @r)",
]


def declaration(rng, choices):
    return "[]" if rng.random() < 0.1 else f"[{rng.choice(choices)}, {rng.choice(choices)}]"


def graph(rng):
    values, body = ["p", "q"], []
    for index in range(rng.randint(1, 4)):
        step = rng.choice(STEPS).format(axis=rng.randint(0, 1)).replace("@", f"v{index}")
        body.append(step.replace("$", values[-1]).replace("~", rng.choice(values)))
        values.append(f"v{index}")
    inputs = [f"float{declaration(rng, ['n', 'n', 'm', '?'])} {name}" for name in "pq"]
    inputs += ["float[1] k"] * (overridable := rng.random() < 0.4)
    names = [values[-1], *rng.choices(values, k=rng.randint(0, 2))]
    wrong = {name: f"float{declaration(rng, ['n', 'm', '?', 'other', '1', '3'])} {name}" for name in values}
    outputs = [inputs["pq".index(name)] if name in "pq" else wrong[name] for name in names]
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(body)} }}"
    return text, overridable


def feeds(rng, overridable):
    for index in range(8):
        rows, columns = rng.randint(1, 3), rng.randint(1, 3)
        shapes = [[rng.choice([size, size, 1, rng.randint(0, 3)]) for size in (rows, columns)] for _ in "pq"]
        feed = {name: models.weights(*shape, seed=index) for name, shape in zip("pq", shapes, strict=True)}
        yield feed | ({"k": np.float32([index])} if overridable and index % 2 else {})


def answer(session, feed):
    try:
        return session.run(None, feed)
    except Exception:
        return None


def is_defined(text, feed):
    """onnxruntime lets an empty tensor of any shape into a Concat, and leaves part of the result unwritten."""
    return "Concat" not in text or ("NonZero" not in text and all(array.size for array in feed.values()))


def check(got, expected, text):
    assert got is not None and [each.shape for each in got] == [each.shape for each in expected], text
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-6, err_msg=text)


@pytest.mark.parametrize("batching", [False, True])
def test_the_daemon_answers_what_onnxruntime_answers(daemon, transport, batching, monkeypatch):
    monkeypatch.setattr(options, "seed", None)
    quiet, compared = ort.SessionOptions(), 0
    quiet.log_severity_level, quiet.intra_op_num_threads = 4, 1
    for seed in range(transport == "grpc", GRAPHS, 2):
        text, overridable = graph(rng := random.Random(seed))
        model, requests = models.parse(text, k=np.float32([0.5])), list(feeds(rng, overridable))
        ort.set_seed(seed)
        try:
            theirs = ort.InferenceSession(model, quiet)
        except Exception:
            continue
        ours = cotile.InferenceSession(model, address=daemon.address, transport=transport, batching=batching)
        for analysed in (False, True):
            expected = [answer(theirs, feed) for feed in requests]
            with ThreadPoolExecutor(1 if "Random" in text else 4) as pool:
                results = list(pool.map(answer, [ours] * len(requests), requests))
            for feed, got, wanted in zip(requests, results, expected, strict=True):
                if wanted is not None and is_defined(text, feed):
                    check(got, wanted, f"seed {seed}: {text}")
                    compared += 1
            if not analysed:
                ours._InferenceSession__model.output_shapes({"p": (1, 1), "q": (1, 1)})
    assert compared > 4 * GRAPHS
