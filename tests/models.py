"""Small models for the tests, as bytes."""

import numpy as np
import onnx
from onnx import numpy_helper


def parse(text, opset=21, **weights):
    """A model from ONNX's text syntax, with the arrays given as its initializers."""
    header = f'<ir_version: 11, opset_import: ["" : {opset}, "ai.onnx.ml" : 3]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items())
    return model.SerializeToString()


def weights(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def add(amount=1.0):
    """y = x + amount, for x of shape [n]."""
    return parse("g (float[n] x) => (float[n] y) { y = Add(x, amount) }", amount=np.float32(amount))


def growing(caches, width, kind="float"):
    """Each of the inputs `past0`, `past1` and so on gains the row `x`, and is the output `present0` and so on."""
    ports = [f"{kind}[{{rows}},{width}] {{name}}{index}" for index in range(caches)]
    pasts, presents = (", ".join(ports).format(name=name, rows=f"{name}s") for name in ("past", "present"))
    nodes = " ".join(f"present{index} = Concat<axis=0>(past{index}, x)" for index in range(caches))
    return parse(f"g ({kind}[1,{width}] x, {pasts}) => ({presents}) {{ {nodes} }}")


def matmul(size=16, seed=0, batch="batch"):
    """y = relu(x @ weights(size, size, seed=seed))."""
    text = f"g (float[{batch},{size}] x) => (float[{batch},{size}] y) {{ h = MatMul(x, w) y = Relu(h) }}"
    return parse(text, w=weights(size, size, seed=seed))


def matmul_of(x, seed=0):
    return np.maximum(x @ weights(x.shape[1], x.shape[1], seed=seed), 0)


def save_external(model, path, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx.load_from_string(model), path, save_as_external_data=True, location=location, size_threshold=0)
    return path


#: y = x + steps, a step at a time: about a microsecond each, and FOREVER lasts until it is stopped.
COUNT = parse(
    """g (int64 steps, float[1] x) => (float[1] y) {
        y = Loop(steps, yes, x) <body = step (int64 i, bool go, float[1] a) => (bool on, float[1] b) {
            on = Identity(go)
            b = Add(a, one)
        }>
    }""",
    yes=np.array(True),
    one=np.ones(1, np.float32),
)
FOREVER = 2**60


def count(steps, start=0.0):
    return {"steps": np.array(steps, np.int64), "x": np.array([start], np.float32)}


#: y = table[index], where table[i] = 10 * i for i below 8. Any other index fails at run time.
LOOKUP = parse(
    "g (int64[batch] index) => (float[batch] y) { y = Gather(table, index) }",
    table=np.arange(0, 80, 10, dtype=np.float32),
)


def minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def tokens(batch, length, seed=0):
    ids = np.random.default_rng(seed).integers(1000, 20000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
