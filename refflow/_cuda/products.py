"""Registers the kernels that are built on sums of products."""

from refflow._cuda import convolution, matmul, recurrences

__all__ = ["convolution", "matmul", "recurrences"]
