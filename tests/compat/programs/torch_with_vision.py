"""A target for the oracle: PyTorch, with torchvision's compiled ops as its `vision`."""

import cuda_stubs
import torch

cuda_stubs.load()

from torchvision import ops as vision  # noqa: E402, F401


def __getattr__(name):
    return getattr(torch, name)
