"""Neural networks: `Module`, and the layers built on it."""

from refflow.nn import functional, init
from refflow.nn.modules.batchnorm import BatchNorm1d, BatchNorm2d, BatchNorm3d
from refflow.nn.modules.containers import ModuleList, Sequential
from refflow.nn.modules.convolution import Conv1d, Conv2d, Conv3d
from refflow.nn.modules.linear import Linear
from refflow.nn.modules.loss import CrossEntropyLoss
from refflow.nn.modules.module import Module
from refflow.nn.modules.stateless import (
    AdaptiveAvgPool2d,
    Flatten,
    Identity,
    MaxPool2d,
    PairwiseDistance,
    ReLU,
)
from refflow.nn.parameter import Parameter
from refflow.ops.nn.losses import LinearCrossEntropyOptions

__all__ = [
    "AdaptiveAvgPool2d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "CrossEntropyLoss",
    "Flatten",
    "Identity",
    "Linear",
    "LinearCrossEntropyOptions",
    "MaxPool2d",
    "Module",
    "ModuleList",
    "PairwiseDistance",
    "Parameter",
    "ReLU",
    "Sequential",
    "functional",
    "init",
]
