"""Reading tensors from files."""

from refflow.serialization.safetensors import load_safetensors

__all__ = ["load_safetensors"]
