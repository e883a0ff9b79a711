"""Compiles models for onnxruntime's providers."""
