"""Kernels, matmul and timing."""
