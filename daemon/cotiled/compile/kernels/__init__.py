"""Builds OpenCL C and SPIR-V into checked modules."""
