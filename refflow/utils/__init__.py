"""What PyTorch keeps under `utils`."""

from refflow.utils import checkpoint, data, dlpack, global_view

__all__ = ["checkpoint", "data", "dlpack", "global_view"]
