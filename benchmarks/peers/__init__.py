"""`make bench-peers`: cotile beside Triton, MLServer and in-process onnxruntime."""
