"""The backend object, and the one-line ways to give it a pointwise kernel or a reduction."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from refflow._fast import allocator, lines, native
from refflow._fast.loops import Unsupported
from refflow._fast.pointwise import constants_of, pointwise_kernel
from refflow._fast.reductions import reduction_kernel
from refflow.core import arrays
from refflow.core.backend import Backend, Kernel, KernelMaker
from refflow.core.layout import Layout, Shape
from refflow.core.primitive import Call, Primitive
from refflow.core.tensor import Tensor
from refflow.ops.arithmetic import nonzero_divisor


class Fast(Backend):
    """Its makers may raise `Unsupported` to decline. They never see an empty tensor."""

    keeps_constants = True

    def start(self) -> None:
        native.isa()

    @property
    def panel_width(self) -> int:
        return int(native.ffi.cast("int64_t *", native.find("panel_width").address)[0])

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        return allocator.allocator(layout)

    def find(self, call: Call) -> Kernel | None:
        if not all(layout.numel for layout in call.layouts):
            return None
        try:
            return super().find(call)
        except Unsupported:
            return None

    def prefers(self, primitive: Primitive, special: KernelMaker) -> None:
        """Tries `special` before the maker that the primitive has."""
        general = self.makers[primitive]

        @self.implements(primitive)
        def make(*layouts: Any, **attributes: Any) -> Kernel | None:
            try:
                return special(*layouts, **attributes)
            except Unsupported:
                return general(*layouts, **attributes)

    def pointwise(self, primitive: Primitive, name: str | None = None) -> None:
        """Uses the loop with the primitive's name, or another. Attributes become its constants."""
        self.links[primitive] = name or primitive.name

        @self.implements(primitive)
        def make(*layouts: Layout, **attributes: float) -> Kernel:
            constants = constants_of(primitive, attributes)
            return pointwise_kernel(name or primitive.name, *layouts, constants=constants)

    def division(self, primitive: Primitive) -> None:
        """As `pointwise`, but an integer divisor of 0 raises before anything is written."""

        @self.implements(primitive)
        def make(result: Layout, x: Layout, y: Layout) -> Kernel:
            divide = pointwise_kernel(primitive.name, result, x, y)

            def checked(result: Tensor, x: Tensor, y: Tensor) -> None:
                nonzero_divisor(arrays.read(y))
                divide(result, x, y)

            return divide if y.dtype.is_inexact else checked

    def along_lines(
        self, primitive: Primitive, maker: Callable[..., Kernel] = lines.mapping
    ) -> None:
        """Uses the kernel with the primitive's name, of those that are built on lines.h."""
        self.implements(primitive)(partial(maker, primitive.name))

    def reduction(self, primitive: Primitive, name: str | None = None) -> None:
        """Uses a reduction of reduce_kernels.h, by default the one with the primitive's name."""

        @self.implements(primitive)
        def make(result: Layout, x: Layout, *, dims: Shape) -> Kernel:
            return reduction_kernel(name or primitive.name, result, x, dims)
