"""What PyTorch keeps under `utils`."""

from refflow.utils import checkpoint, data

__all__ = ["checkpoint", "data"]
