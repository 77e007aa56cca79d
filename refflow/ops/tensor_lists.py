"""What gradient clipping does to many tensors, which a backend may do for all in one kernel."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refflow.core.dispatch.primitive import Primitive, Rounding, decomposition, primitive
from refflow.core.state import current_thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.vector_norms import vector_norm
from refflow.ops.rules.kernels import has_kernel
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import stack


def _are_fusable(fused: Primitive, tensors: Sequence[Tensor]) -> bool:
    """Returns whether they are plain, dense and of one real dtype and device."""
    if current_thread().function_modes or any(type(x) is not Tensor for x in tensors):
        return False
    first = tensors[0]
    return (
        first.is_floating_point()
        and has_kernel(fused, first)
        and all(x.dtype is first.dtype and x.device is first.device for x in tensors)
        and all(x._desc.is_dense and x._desc.numel for x in tensors)
    )


def total_norm(tensors: list[Tensor], ord: float) -> Tensor:
    """Returns the norm of the norms of one or more tensors. It must run without grad mode."""
    function = _total_norm if _are_fusable(_total_norm, tensors) else _total_norm.body
    total: Tensor = function(tensors, ord=ord)
    return total


@decomposition(lambda tensors, ord: contiguous_like(tensors[0], ()))
def _total_norm(tensors: list[Tensor], *, ord: float) -> Tensor:
    norms = [vector_norm(x, ord) for x in tensors]
    return vector_norm(stack([norm.to(norms[0].device) for norm in norms]), ord)


def scale_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies each tensor by a number, in place. It must run without grad mode."""
    is_number = type(factor) is Tensor and not factor.ndim and factor.is_floating_point()
    places = {(x._storage, x._offset) for x in tensors if type(x) is Tensor}
    if tensors and is_number and len(places) == len(tensors) and _are_fusable(_scale_all, tensors):
        _scale_all(contiguous_like(tensors[0], ()), factor.to(tensors[0].device), tensors)
        for x in tensors:
            x._counter.version += 1
        return
    for x in tensors:
        x.mul_(factor.to(x.device))


@primitive(Rounding.POINTWISE, mutates=["tensors"])
def _scale_all(factor: Array, tensors: list[Array]) -> Array:
    """The result is one unused number."""
    for x in tensors:
        x *= factor
    return np.zeros(())
