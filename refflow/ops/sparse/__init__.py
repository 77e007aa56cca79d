"""Sparse tensors. They hold dense indices and values, and their ops are composites on those."""
