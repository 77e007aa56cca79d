"""The kernel of `copy`, which also casts, fills, and carries tensors between devices."""

from __future__ import annotations

from refflow._cuda.kernels.templates.loop_nests import loops_of
from refflow._cuda.kernels.templates.loops import as_bits
from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.runtime.transfers import between_gpus, block_copy
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta

COPY = Pointwise("copy", ["x"], "x", takes_complex=True)


def copy_kernel(result: TensorMeta, x: TensorMeta) -> Kernel | None:
    if result.device is not x.device and CPU not in (result.device, x.device):
        return between_gpus(result, x, copy_kernel)
    if result.dtype is not x.dtype or x.conj:
        return COPY(result, x)
    every_dim = loops_of(result.shape, [result, x])
    if result.is_dense and all(loop.strides[0] == loop.strides[1] for loop in every_dim):
        return block_copy(result, x)
    # Elements are copied as bits, so that one kernel serves every dtype of a size, complex ones
    # too.
    return COPY.launcher([result, x], [as_bits(x)] * 2, {})


vars(copy_kernel)["reads_conjugates"] = True
