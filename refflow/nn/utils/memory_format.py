"""Changes the memory format of convolution weights, and of no other tensors."""

from __future__ import annotations

from typing import TypeVar

from refflow.core.tensor.metadata import memory_format
from refflow.nn.modules.conv import Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d
from refflow.nn.modules.module import Module

Model = TypeVar("Model", bound=Module)


def _convert(module: Model, wanted: memory_format, *kinds: type[Module]) -> Model:
    for layer in module.modules():
        if isinstance(layer, kinds):
            layer.weight.data = layer.weight.detach().clone(memory_format=wanted)
    return module


def convert_conv2d_weight_memory_format(module: Model, memory_format: memory_format) -> Model:
    return _convert(module, memory_format, Conv2d, ConvTranspose2d)


def convert_conv3d_weight_memory_format(module: Model, memory_format: memory_format) -> Model:
    return _convert(module, memory_format, Conv3d, ConvTranspose3d)
