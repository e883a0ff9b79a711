"""A custom operator of onnxruntime-extensions tokenizes a sentence, and a second session embeds it."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime_extensions import BertTokenizer, OrtPyFunction

NAME = "Xenova/all-MiniLM-L6-v2"
vocabulary = json.loads(Path(hf_hub_download(NAME, "tokenizer.json")).read_bytes())["model"]["vocab"]
tokenize = OrtPyFunction.from_customop(BertTokenizer, vocab="\n".join(sorted(vocabulary, key=vocabulary.get)))
ids, types, mask, _offsets = tokenize(["A cat sits on the mat."])
session = onnxruntime.InferenceSession(hf_hub_download(NAME, "onnx/model.onnx"))
[features] = session.run(None, {"input_ids": ids[None], "token_type_ids": types[None], "attention_mask": mask[None]})
np.savez("results.npz", ids=ids, features=features)
