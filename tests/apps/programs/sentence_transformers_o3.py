"""sentence-transformers exports a model, optimises it at level O3, and embeds with both."""

import numpy as np
from sentence_transformers import SentenceTransformer, export_optimized_onnx_model

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx", model_kwargs={"export": True})
model.save_pretrained("minilm")
export_optimized_onnx_model(model, "O3", "minilm")
optimised = SentenceTransformer("minilm", backend="onnx", model_kwargs={"file_name": "onnx/model_O3.onnx"})
texts = ["A cat sits on the mat.", "Many light processes share one accelerator."]
np.savez("results.npz", exported=model.encode(texts), optimised=optimised.encode(texts))
