"""The kernel of `copy`, which also casts, fills, and carries tensors between devices."""

from __future__ import annotations

from refflow._cuda import residency
from refflow._cuda.driver import gpu
from refflow._cuda.pointwise import Launch, Pointwise
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.loops import loops_of
from refflow.core.tensor import Tensor

COPY = Pointwise("copy", ["x"], "x")


def copy_kernel(result: Layout, x: Layout) -> Kernel | None:
    if result.dtype is not x.dtype:
        return COPY(result, x)
    every_dim = loops_of(result.shape, [result, x])
    if result.is_dense and all(loop.strides[0] == loop.strides[1] for loop in every_dim):
        return _block_copy(result, x)
    # As bits, so that one kernel serves every dtype of a size, the complex ones too.
    return Launch(COPY, [result, x], [f"uint{8 * x.dtype.itemsize}"] * 2)


def _block_copy(result_layout: Layout, x_layout: Layout) -> Kernel:
    """For elements that fill the same span on both sides, which the driver can copy."""
    result_visits, x_visits = residency.visitors([result_layout, x_layout])

    def kernel(result: Tensor, x: Tensor) -> None:
        if residency.stays_on_host(result, result_visits):
            residency.fetch(residency.to_read(x, x_visits), residency.host_span(result))
            return
        if residency.stays_on_host(x, x_visits):
            target = residency.to_write(result)
            target.buffer.write(residency.host_span(x), target.offset)
        else:
            source, target = residency.to_read(x), residency.to_write(result)
            if target.address != source.address:
                gpu().call("cuMemcpyDtoD", target.address, source.address, x_layout.nbytes)
        residency.written(result, target)

    return kernel
