"""Neural networks: `Module`, and the layers built on it."""

from refflow.nn import common_types, functional, init, modules, parallel, utils
from refflow.nn.modules import *  # noqa: F403
from refflow.nn.parallel import DataParallel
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
    "DataParallel",
    "LinearCrossEntropyOptions",
    "Parameter",
    "UninitializedBuffer",
    "UninitializedParameter",
    "common_types",
    "factory_kwargs",
    "functional",
    "init",
    "parallel",
    "utils",
]
__all__ += modules.__all__
