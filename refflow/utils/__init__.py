"""PyTorch's `utils` namespace."""

from refflow.utils import checkpoint, data, deterministic, dlpack, global_view

__all__ = ["checkpoint", "data", "deterministic", "dlpack", "global_view"]
