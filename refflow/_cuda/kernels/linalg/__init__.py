"""Kernels for matrix products and inverses."""
