"""optimum translates by beam search, with the exported encoder and merged decoder in the folder given."""

import sys

import numpy as np
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

model = ORTModelForSeq2SeqLM.from_pretrained(sys.argv[1], use_merged=True, use_io_binding="--io-binding" in sys.argv)
texts = ["translate English to German: The house is wonderful.", "translate English to French: I like to read books."]
inputs = AutoTokenizer.from_pretrained(sys.argv[1])(texts, padding=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=24, num_beams=4, return_dict_in_generate=True, output_logits=True)
np.savez("results.npz", tokens=output.sequences, logits=np.stack(output.logits))
