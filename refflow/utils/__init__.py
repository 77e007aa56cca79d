"""What PyTorch keeps under `utils`."""

from refflow.utils import checkpoint, data, dlpack

__all__ = ["checkpoint", "data", "dlpack"]
