"""The kernels of gradient clipping, from `cuda_src/tensor_lists.cu`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.lists import Lists
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.tensor_lists import _scale_all, _total_norm

# For each order, its code in the kernel and the reduction of the blocks' shares.
_ORDERS = {
    1: (1, Reduction("total_norm", "a + b", "0")),
    2: (2, Reduction("total_norm", "a + b", "0", finish="sqrt(a)")),
    math.inf: (0, Reduction("total_norm", "maximum(a, b)", "0")),
}


@backend.implements(_total_norm)
def total_norm(result: TensorMeta, tensors: Sequence[TensorMeta], *, ord: float) -> Kernel | None:
    if ord not in _ORDERS or result.dtype is dtypes.float64:  # Its squares could overflow.
        return None
    code, reduction = _ORDERS[ord]
    lists = Lists("tensor_lists.cu", "norm_shares", {"ORDER": code}, [tensors], written=())
    shares = dense((lists.blocks,), dtypes.float64, result.device)
    new_shares, finish = scratch(shares), reduction(result, shares, dims=(0,))
    assert finish

    def kernel(result: Tensor, *tensors: Tensor) -> None:
        lists.run([found := new_shares()], tensors)
        finish(result, found)

    return kernel


@backend.implements(_scale_all)
def scale_all(result: TensorMeta, factor: TensorMeta, tensors: Sequence[TensorMeta]) -> Kernel:
    lists = Lists("tensor_lists.cu", "scale_all", {"FACTOR": factor.dtype.name}, [tensors], [0])
    return lambda result, factor, *tensors: lists.run([result, factor], tensors)
