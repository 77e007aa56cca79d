"""Registers the kernels that are built on sums of products."""

from refflow._cuda import attention, convolution, inverse, matmul, recurrences

__all__ = ["attention", "convolution", "inverse", "matmul", "recurrences"]
