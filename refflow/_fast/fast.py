"""The backend object, and the one-line ways to give it a pointwise kernel or a reduction."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow._fast import allocator, native
from refflow._fast.loops import Unsupported
from refflow._fast.pointwise import pointwise_kernel
from refflow._fast.reductions import reduction_kernel
from refflow.core.backend import Backend, Kernel
from refflow.core.layout import Layout, Shape
from refflow.core.primitive import Call, Primitive
from refflow.core.tensor import Tensor


class Fast(Backend):
    """Its makers may raise `Unsupported` to decline. They never see an empty tensor."""

    def start(self) -> None:
        native.isa()

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        return allocator.allocator(layout)

    def find(self, call: Call) -> Kernel | None:
        if not all(layout.numel for layout in call.layouts):
            return None
        try:
            return super().find(call)
        except Unsupported:
            return None

    def pointwise(self, primitive: Primitive, name: str | None = None) -> None:
        """Uses a loop of pointwise_kernels.h, by default the one with the primitive's name.

        The operands become its `x`, `y` and `z`. The attributes become its `a` and `b`, in the
        order in which the primitive's body declares them.
        """
        code = primitive.body.__code__
        declared = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]

        @self.implements(primitive)
        def make(*layouts: Layout, **attributes: Any) -> Kernel:
            numbers = [attributes[each] for each in declared]
            return pointwise_kernel(name or primitive.name, layouts, numbers)

    def reduction(self, primitive: Primitive, name: str | None = None) -> None:
        """Uses a reduction of reduce_kernels.h, by default the one with the primitive's name."""

        @self.implements(primitive)
        def make(result: Layout, x: Layout, *, dims: Shape) -> Kernel:
            return reduction_kernel(name or primitive.name, result, x, dims)
