"""optimum extracts features from a padded batch."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForFeatureExtraction
from transformers import AutoTokenizer

NAME = "Xenova/all-MiniLM-L6-v2"
model = ORTModelForFeatureExtraction.from_pretrained(
    NAME, subfolder="onnx", file_name="model.onnx", use_io_binding="--io-binding" in sys.argv
)
texts = ["A cat sits on the mat.", "Many light processes share one accelerator."]
inputs = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
np.savez("results.npz", features=model(**inputs).last_hidden_state)
