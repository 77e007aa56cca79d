"""Neural networks: `Module`, and the layers built on it."""

from typing import TYPE_CHECKING

from refflow.core.lazy_imports import defined_later
from refflow.nn import common_types, functional, grad, init, modules, parallel, utils
from refflow.nn.modules import *  # noqa: F403
from refflow.nn.parallel import DataParallel
from refflow.nn.parameter import (
    Buffer,
    Parameter,
    UninitializedBuffer,
    UninitializedParameter,
    factory_kwargs,
)
from refflow.ops.nn.losses.classification import LinearCrossEntropyOptions

if TYPE_CHECKING:
    from refflow.distributed.batch_norm import SyncBatchNorm
    from refflow.distributed.sharding.partial_fc import DistributedPariticalFCSample
    from refflow.graph.static.graph import Graph
    from refflow.onerec import OneRecReader
else:
    __getattr__ = defined_later(
        __name__,
        DistributedPariticalFCSample="distributed.sharding.partial_fc",
        Graph="graph.static.graph",
        OneRecReader="onerec",
        SyncBatchNorm="distributed.batch_norm",
    )

__all__ = [
    "Buffer",
    "DataParallel",
    "DistributedPariticalFCSample",
    "Graph",
    "LinearCrossEntropyOptions",
    "OneRecReader",
    "Parameter",
    "SyncBatchNorm",
    "UninitializedBuffer",
    "UninitializedParameter",
    "common_types",
    "factory_kwargs",
    "functional",
    "grad",
    "init",
    "parallel",
    "utils",
]
__all__ += modules.__all__
