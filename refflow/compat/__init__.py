"""Runs code that says `import torch` on refflow.

`importing` makes each `torch.x` the module `refflow.x`. `supplied/` has what libraries need beyond
refflow's own API. Every other name in the `catalog` of PyTorch is found by `lookup`, either as a
second name of something that exists or as a placeholder from `absent`.
"""

from refflow.compat.children import environment
from refflow.compat.importing import install, is_installed

__all__ = ["environment", "install", "is_installed"]
