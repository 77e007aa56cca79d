"""Copies that the driver makes, without a kernel: to and from the host, and between GPUs."""

from __future__ import annotations

from refflow._cuda.runtime import ordering, residency
from refflow._cuda.runtime.driver import gpu_of
from refflow._cuda.runtime.memo import KernelMaker
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta


def block_copy(result_meta: TensorMeta, x_meta: TensorMeta) -> Kernel:
    """Returns a kernel that copies elements which fill the same span of bytes on both sides."""
    on = residency.gpu_for([result_meta, x_meta])
    result_visits, x_visits = residency.visitors([result_meta, x_meta])

    def kernel(result: Tensor, x: Tensor) -> None:
        if residency.stays_on_host(result, result_visits):
            residency.fetch(residency.to_read(x, x_visits), residency.host_span(result))
            return
        if residency.stays_on_host(x, x_visits):
            target = residency.to_write(result, result_visits)
            target.buffer.write(residency.host_span(x), target.offset, x._storage.owner)
        else:
            source = residency.to_read(x, x_visits)
            target = residency.to_write(result, result_visits)
            if target.address != source.address:
                size = x_meta.nbytes
                on.call("cuMemcpyDtoDAsync", target.address, source.address, size, on.stream)
        residency.written(result, target)

    return kernel


def between_gpus(result_meta: TensorMeta, x_meta: TensorMeta, copier: KernelMaker) -> Kernel | None:
    """Returns a kernel that copies the span of `x` to the other GPU, where `copier` casts or
    restrides it.
    """
    to, origin = gpu_of(result_meta.device), gpu_of(x_meta.device)
    arrived = x_meta.replace(device=result_meta.device)

    def cross(result: Tensor, x: Tensor) -> None:
        source, target = residency.to_read(x), residency.to_write(result)
        ends = target.address, to.context, source.address, origin.context
        # Each stream waits for the other, because either may reuse its memory at once.
        ordering.follow(origin, origin.stream, to, to.stream)
        origin.call("cuMemcpyPeerAsync", *ends, arrived.nbytes, origin.stream)
        ordering.follow(to, to.stream, origin, origin.stream)
        residency.written(result, target)

    if arrived == result_meta and arrived.is_dense:
        return cross
    finish, allocate = copier(result_meta, arrived), residency.allocator(arrived)
    if finish is None:
        return None

    def kernel(result: Tensor, x: Tensor) -> None:
        cross(landed := allocate(), x)
        finish(result, landed)

    return kernel
