"""C entry points as closures, for the kernels whose plans are still made in Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from refflow._fast import loops
from refflow._fast.fast import stand_in
from refflow._fast.loops import Unsupported
from refflow._fast.message import CKernel
from refflow._fast.native import ffi
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.primitive import Primitive, copy
from refflow.core.tensor import Tensor, wrap

_kernel = cache(CKernel)


def closure(kernel: CKernel, *layouts: Layout) -> Kernel:
    """The tensors are read with these layouts, whichever they have."""
    result, *operands = (stand_in(1, 0, layout) for layout in layouts)
    if not kernel.run(copy, [result], tuple(operands), {}, True):
        raise Unsupported

    def run(*tensors: Tensor) -> None:
        seen = [wrap(x._storage, x._offset, own) for x, own in zip(tensors, layouts, strict=True)]
        kernel.run(copy, seen[:1], tuple(seen[1:]), {})

    return run


def pointwise_kernel(name: str, *layouts: Layout) -> Kernel:
    return closure(_kernel("pointwise", f"pointwise_{name}"), *layouts)


def copy_kernel(result: Layout, x: Layout) -> Kernel:
    return closure(_kernel("copy"), result, x)


def find_loop(name: str, wide: Sequence[dtypes.dtype]) -> Any:
    return ffi.cast("PointwiseLoop", loops.export(f"pointwise_{name}", wide[0]).address)


def constants_of(primitive: Primitive, attributes: Mapping[str, float]) -> list[float]:
    return [attributes[name] for name in primitive.attribute_names]
