"""Calls a named model with Triton's own client, which knows nothing of cotile.

cotile load model.onnx --name demo
python examples/triton_client.py unix:$XDG_RUNTIME_DIR/cotile/cotile.sock demo
"""

import queue
import sys
from typing import Any

import numpy as np
import tritonclient.grpc as triton
from tritonclient.utils import triton_to_np_dtype


def inputs_of_ones(metadata: Any) -> list[Any]:
    inputs = []
    for port in metadata.inputs:
        shape = [1 if size < 0 else size for size in port.shape]
        inputs.append(triton.InferInput(port.name, shape, port.datatype))
        inputs[-1].set_data_from_numpy(np.ones(shape, triton_to_np_dtype(port.datatype)))
    return inputs


def main(address: str, model: str) -> None:
    with triton.InferenceServerClient(address) as client:
        metadata = client.get_model_metadata(model)
        inputs = inputs_of_ones(metadata)

        result = client.infer(model, inputs, priority=1, timeout=10_000_000)
        for port in metadata.outputs:
            output = result.as_numpy(port.name)
            print(port.name, output.shape, output.ravel()[:4])

        answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        client.start_stream(lambda result, error: answers.put(error or result.get_response().id))
        for number in range(3):
            client.async_stream_infer(model, inputs, request_id=f"request-{number}")
        print("streamed:", *(answers.get() for _ in range(3)))
        client.stop_stream()


if __name__ == "__main__":
    main(*sys.argv[1:])
