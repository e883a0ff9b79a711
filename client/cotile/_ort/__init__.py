"""The drop-in replacement for onnxruntime's Python interface, and the patch that `cotile exec` applies."""
