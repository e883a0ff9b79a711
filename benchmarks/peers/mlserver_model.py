"""The runtime that MLServer runs: an onnxruntime session."""

from typing import Any

import onnxruntime as ort
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class OnnxModel(MLModel):  # type: ignore[misc]
    async def load(self) -> bool:
        self.session = ort.InferenceSession(self.settings.parameters.uri, providers=["CPUExecutionProvider"])
        self.names = [port.name for port in self.session.get_outputs()]
        return True

    async def predict(self, payload: Any) -> Any:
        results = self.session.run(
            self.names, {tensor.name: NumpyCodec.decode_input(tensor) for tensor in payload.inputs}
        )
        outputs = [NumpyCodec.encode_output(name, y) for name, y in zip(self.names, results, strict=True)]
        return InferenceResponse(model_name=self.name, outputs=outputs)
