"""PyTorch's `backends` namespace of library flags. It is unrelated to `set_backend`."""

from refflow.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
