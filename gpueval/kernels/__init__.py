"""Triton kernels and their launchers. Only `gpueval.ops` imports these, and only on first use."""
