"""Matrix products as closures, for the kernels whose plans are still made in Python."""

from __future__ import annotations

from refflow._fast.message import CKernel
from refflow._fast.pointwise import closure
from refflow.core.backend import Kernel
from refflow.core.layout import Layout


def matmul(result: Layout, a: Layout, b: Layout) -> Kernel:
    return closure(CKernel("matmul"), result, a, b)


def linear(result: Layout, x: Layout, weight: Layout, bias: Layout | None) -> Kernel:
    return closure(CKernel("linear"), result, x, weight, *filter(None, [bias]))


def transposed(layout: Layout) -> Layout:
    return layout.restrided(layout.shape[::-1], layout.strides[::-1])
