"""The model that Triton's Python backend runs: an onnxruntime session, over a batch where there is one."""

import json
from typing import Any

import numpy as np
import onnxruntime as ort
import triton_python_backend_utils as backend


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        parameters = json.loads(arguments["model_config"])["parameters"]
        options = ort.SessionOptions()
        options.intra_op_num_threads = int(parameters["threads"]["string_value"])
        self.session = ort.InferenceSession(parameters["path"]["string_value"], options, ["CPUExecutionProvider"])
        self.outputs = [port.name for port in self.session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        feed = feeds[0] if len(feeds) == 1 else {name: np.concatenate([f[name] for f in feeds]) for name in feeds[0]}
        results = self.session.run(self.outputs, feed)
        # Every request has one row.
        return [
            backend.InferenceResponse(
                [backend.Tensor(name, y[row : row + 1]) for name, y in zip(self.outputs, results, strict=True)]
            )
            for row in range(len(requests))
        ]
