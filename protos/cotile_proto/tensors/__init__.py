"""Tensors: their types, their shapes, their encoding, and the checks that both sides make."""
