"""Checks an ONNX model and a compile's options, and fixes the model's dimensions."""
