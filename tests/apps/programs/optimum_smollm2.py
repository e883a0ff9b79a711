"""optimum generates text with the exported decoder in the folder given, and its cache."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

model = ORTModelForCausalLM.from_pretrained(sys.argv[1], use_cache=True, use_io_binding="--io-binding" in sys.argv)
inputs = AutoTokenizer.from_pretrained(sys.argv[1])("Once upon a time", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24, do_sample=False, return_dict_in_generate=True, output_logits=True)
np.savez("results.npz", tokens=output.sequences, logits=np.stack(output.logits))
