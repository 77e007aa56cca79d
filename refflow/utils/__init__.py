"""PyTorch's `utils` namespace."""

from refflow.utils import checkpoint, data, deterministic, dlpack, flop_counter, global_view

__all__ = ["checkpoint", "data", "deterministic", "dlpack", "flop_counter", "global_view"]
