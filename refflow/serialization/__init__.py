"""Checkpoints: PyTorch's two formats, and safetensors."""

from refflow.serialization import moved
from refflow.serialization.checkpoints import load, save
from refflow.serialization.safetensors import load_safetensors, save_safetensors
from refflow.serialization.source import CheckpointError
from refflow.serialization.vocabulary import (
    add_safe_globals,
    clear_safe_globals,
    get_safe_globals,
    safe_globals,
)

__all__ = [
    "CheckpointError",
    "add_safe_globals",
    "clear_safe_globals",
    "get_safe_globals",
    "load",
    "load_safetensors",
    "safe_globals",
    "save",
    "save_safetensors",
]

moved.install()
