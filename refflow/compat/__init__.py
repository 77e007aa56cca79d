"""Runs code that says `import torch` on refflow: see `install`, and `refflow run`."""

from refflow.compat.children import environment
from refflow.compat.importing import install, is_installed

__all__ = ["environment", "install", "is_installed"]
