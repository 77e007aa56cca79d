"""What PyTorch keeps under `utils`."""

from refflow.utils import checkpoint, data, deterministic, dlpack, global_view

__all__ = ["checkpoint", "data", "deterministic", "dlpack", "global_view"]
