"""What scripts ask of PyTorch's kernel libraries. Not to be confused with `set_backend`."""

from refflow.backends import cuda, cudnn, mps

__all__ = ["cuda", "cudnn", "mps"]
