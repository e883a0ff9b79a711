"""A program written against the first release. It runs with any later client, on any daemon.

program.py TRANSPORT use FOLDER       uses the SDK
program.py TRANSPORT pickle FOLDER    writes FOLDER/pickle
"""

import asyncio
import pickle
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np

import cotile
import cotile.aio

X = np.arange(3, dtype=np.float32)
KERNEL = "kernel void twice(global float *x) { x[get_global_id(0)] *= 2; }"


class Subclass(cotile.InferenceSession):
    note = ""


def use(transport, folder):
    with cotile.connect(transport=transport) as client:
        model = client.load(folder / "add.onnx", name=f"add-{transport}", batching=True, bounds={"n": (1, 1 << 20)})
        assert model.run({"x": X})["y"].tolist() == [1, 2, 3]
        assert model.output_shapes({"x": [7]}) == {"y": (7,)}
        large = np.arange(1 << 19, dtype=np.float32)
        assert np.array_equal(client.model(f"add-{transport}").run({"x": large})["y"], large + 1)
        kept = model.run({"x": X}, keep=["y"])["y"]
        with client.queue(batched=True) as queue, client.alloc(6) as target:
            first = queue.run(model, {"x": kept}, {"y": target[::2]})
            assert queue.run(model, {"x": target}, after=[first]).result(30)["y"].tolist() == [3, 1, 4, 1, 5, 1]
        try:
            model.run({"x": X.astype(np.int64)})
            raise AssertionError("a wrong type was accepted")
        except cotile.InvalidArgument:
            pass
        assert client.compile(folder / "add.onnx", folder / f"compiled-{transport}").path.exists()
        assert "ort:cpu" in [device["name"] for device in client.devices()]
        assert client.status()["models"] and client.policy() == {"lts": False, "sync_each_submission": False}
        client.unload(f"add-{transport}")
    assert cotile.InferenceSession(folder / "add.onnx", transport=transport).run(None, {"x": X})[0][2] == 3
    if find_spec("dpctl"):
        with cotile.connect(device="sycl:cpu", transport=transport) as client, client.queue() as queue:
            (buffer := client.alloc(3)).write(X)
            queue.launch(client.build(KERNEL)["twice"], 3, [buffer])
            assert buffer.read().tolist() == [0, 2, 4]

    async def awaited():
        async with cotile.aio.connect(transport=transport) as client:
            return await (await client.load(folder / "add.onnx")).run({"x": X})

    assert asyncio.run(awaited())["y"].tolist() == [1, 2, 3]


def write_pickle(transport, folder):
    client, path = cotile.connect(transport=transport), folder / "add.onnx"
    options = cotile.SessionOptions(graph_optimization_level=cotile.GraphOptimizationLevel.ORT_ENABLE_BASIC)
    subclass = Subclass(path.read_bytes(), options, transport=transport)
    subclass.note = "mine"

    async def awaited():
        own = await cotile.aio.connect(transport=transport)
        return own, await own.load(path)

    objects = {
        "client": client,
        "model": client.load(path, name=f"pickled-{transport}"),
        "named": client.model(f"pickled-{transport}"),
        "session": cotile.InferenceSession(path, transport=transport),
        "subclass": subclass,
        "aio": asyncio.run(awaited()),
        "plain": [cotile.connect, cotile.LocalMemory(4), client.load(path).metadata, cotile.NotFound("gone")],
    }
    if find_spec("dpctl"):
        kernels = cotile.connect(device="sycl:cpu", transport=transport)
        program = kernels.build(KERNEL)
        objects["kernels"] = kernels, program, program["twice"]
    (folder / "pickle").write_bytes(pickle.dumps(objects))


if __name__ == "__main__":
    {"use": use, "pickle": write_pickle}[sys.argv[2]](sys.argv[1], Path(sys.argv[3]))
    print(cotile.__file__)
