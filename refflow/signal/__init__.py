"""PyTorch's `signal` namespace."""

from refflow.signal import windows

__all__ = ["windows"]
