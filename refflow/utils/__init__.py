"""What PyTorch keeps under `utils`."""

from refflow.utils import checkpoint

__all__ = ["checkpoint"]
