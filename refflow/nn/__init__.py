"""Neural networks: `Module`, and the layers built on it."""

from refflow.nn import common_types, functional, init, modules, utils
from refflow.nn.modules import *  # noqa: F403
from refflow.nn.parameter import (
    Buffer,
    Parameter,
    UninitializedBuffer,
    UninitializedParameter,
    factory_kwargs,
)
from refflow.ops.nn.losses import LinearCrossEntropyOptions

__all__ = [
    "Buffer",
    "LinearCrossEntropyOptions",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "common_types",
    "factory_kwargs",
    "functional",
    "init",
    "utils",
]
__all__ += modules.__all__
