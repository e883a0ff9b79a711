"""onnxruntime's own tools prepare and quantize a model, and a session runs the result."""

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quant_pre_process, quantize_dynamic

quant_pre_process(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), "prepared.onnx", auto_merge=True)
quantize_dynamic("prepared.onnx", "int8.onnx")
ids = np.array([[101, 1037, 4937, 7719, 2006, 1996, 13523, 1012, 102]])
inputs = {"input_ids": ids, "token_type_ids": np.zeros_like(ids), "attention_mask": np.ones_like(ids)}
[features] = onnxruntime.InferenceSession("int8.onnx").run(None, inputs)
# quant_pre_process goes on if its optimiser fails. The operators show whether it did.
operators = sorted(node.op_type for node in onnx.load("prepared.onnx").graph.node)
np.savez("results.npz", operators=operators, features=features)
