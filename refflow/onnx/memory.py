"""From buffers and strides, which a capture speaks of, to values, which ONNX speaks of.

For each buffer one wire holds what is in it now. Reading a view slices, reshapes and transposes
that wire. Writing to a view makes the buffer's next wire.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from refflow.core import arrays
from refflow.core.layout import Layout, dense
from refflow.graph.nodes import Buffer, Value
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import INT64, Program, Wire, concat


class _Held(NamedTuple):
    wire: Wire
    place: Value  # dense. It is all of its buffer, unless the rest cannot be computed


class _Box(NamedTuple):
    """A view as a slice of a dense tensor."""

    parts: dict[int, range]  # for each axis of that tensor, the positions that the view has
    order: list[int]  # the view's dims, in the order of the axes that they run along


class Memory:
    def __init__(self, program: Program, parameters: Mapping[Buffer, tuple[str, Value]]) -> None:
        self.program, self.parameters = program, parameters
        self.held: dict[Buffer, _Held] = {}
        self.copies: dict[Buffer, Buffer] = {}  # those that start out as a constant does

    def hold(self, place: Value, wire: Wire) -> None:
        self.held[place.buffer] = _Held(wire.shaped(place.layout.shape), place)

    def read(self, view: Value) -> Wire:
        layout = view.layout
        _require_real(layout)
        if not layout.numel:
            return self.program.full(layout.shape, 0, layout.dtype.numpy)
        wire, whole, start = self._around(view)
        shape = [n if stride else 1 for n, stride in zip(layout.shape, layout.strides, strict=True)]
        once = layout.restrided(shape, layout.strides)
        for grid in _grids(whole, once):
            if box := _box(grid, once, start):
                part = (wire if grid is whole else _regridded(wire, whole, grid)).slice(box.parts)
                part = part.reshape(shape[dim] for dim in box.order)
                return part.transpose(_inverse(box.order)).expand(layout.shape)
        flat = _regridded(wire, whole, _flat(whole))
        return flat.apply("Gather", self._positions(once, start)).shaped(shape).expand(layout.shape)

    def write(self, view: Value, values: Wire) -> None:
        layout = view.layout
        values.shaped(layout.shape)
        if not layout.numel:
            return
        if view.is_whole:
            self.hold(view, values)
            return
        _require_real(layout)
        wire, whole, start = self._around(view)
        for grid in () if layout.may_overlap else _grids(whole, layout):
            box = _box(grid, layout, start)
            if box and all(part.step == 1 for part in box.parts.values()):
                inner = values.transpose(box.order).reshape(map(len, box.parts.values()))
                outer = wire if grid is whole else _regridded(wire, whole, grid)
                made = _inset(outer, inner, box.parts)
                break
        else:
            grid, count = _flat(whole), [layout.numel]
            positions = self._positions(layout, start).reshape(count)
            flat = _regridded(wire, whole, grid)
            made = flat.apply("ScatterElements", positions, values.reshape(count))
        if grid is not whole:  # back to the shape that most readers will ask for
            order = _outermost_first(whole)
            made = made.reshape(whole.shape[dim] for dim in order).transpose(_inverse(order))
        self.hold(self.held[view.buffer].place, made)

    def _around(self, view: Value) -> tuple[Wire, Layout, int]:
        """The wire that a view lies in, its layout, and the element at which the view starts."""
        if view.buffer not in self.held:
            self._start(view)
        wire, place = self.held[view.buffer]
        if place.layout.dtype is not view.layout.dtype:
            _require_real(place.layout)
            raise InexpressibleError(
                f"it reads the bytes of {place.layout.dtype.name} as {view.layout.dtype.name}"
            )
        start = view.offset - place.offset
        if start < 0 or start + view.layout.nbytes > place.layout.nbytes:
            raise InexpressibleError(f"ONNX's {wire.source.kind} yields only its last step's state")
        return wire, place.layout, start // view.layout.dtype.itemsize

    def _start(self, view: Value) -> None:
        """Gives a wire to a buffer that nothing has written: a constant, or else zeros."""
        buffer, dtype = self.copies.get(view.buffer, view.buffer), view.layout.dtype
        name, place = self.parameters.get(buffer, ("", view))
        if not place.is_whole or place.layout.dtype is not dtype:
            name, place = "", Value(buffer, 0, dense([buffer.nbytes // dtype.itemsize], dtype))
        if buffer.constant is None:
            wire = self.program.full(place.layout.shape, 0, dtype.numpy)
        else:
            array = arrays.laid_over(buffer.constant.lend(), 0, place.layout)
            wire = self.program.constant(array, name)
        self.hold(place._replace(buffer=view.buffer), wire)

    def _positions(self, layout: Layout, start: int) -> Wire:
        """Where each element lies. It is for the views that are no slices, such as `unfold`."""
        total = self.program.full((), start, INT64)
        for dim, (size, stride) in enumerate(zip(layout.shape, layout.strides, strict=True)):
            along = [size if each == dim else 1 for each in range(layout.ndim)]
            total += self.program.arange(size).reshape(along) * stride
        return total.shaped(layout.shape)


def _require_real(layout: Layout) -> None:
    if layout.dtype.is_complex or layout.neg:
        raise InexpressibleError("ONNX has no arithmetic on complex numbers")


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _arranged(ndim: int, dims: Sequence[int]) -> list[int]:
    """An order of all dims in which these come as given, and the others stay where they are."""
    given = iter(dims)
    return [next(given) if dim in dims else dim for dim in range(ndim)]


def _long_dims(layout: Layout) -> list[int]:
    """Those whose stride means something, from the largest stride to the smallest."""
    return [dim for dim in reversed(layout.memory_order) if layout.shape[dim] > 1]


def _outermost_first(layout: Layout) -> list[int]:
    return _arranged(layout.ndim, _long_dims(layout))


def _flat(whole: Layout) -> Layout:
    return dense([whole.numel], whole.dtype)


def _regridded(wire: Wire, whole: Layout, grid: Layout) -> Wire:
    return wire.transpose(_outermost_first(whole)).reshape(grid.shape)


def _grids(whole: Layout, view: Layout) -> Iterator[Layout]:
    """Shapes of the same memory of which the view may be a slice: its own, then reshaped ones."""
    yield whole
    strides = [view.strides[dim] for dim in _long_dims(view)]
    for inner in (strides[:-1], strides):  # the innermost dim may take steps, or have an axis
        edges = [*accumulate([whole.numel, *inner], math.gcd), 1]
        yield dense([outer // each for outer, each in pairwise(edges)], whole.dtype)


def _box(grid: Layout, view: Layout, start: int) -> _Box | None:
    axes = _long_dims(grid)
    firsts = [
        start // stride % n if n > 1 else 0
        for n, stride in zip(grid.shape, grid.strides, strict=True)
    ]
    parts = {axis: range(first, first + 1) for axis, first in enumerate(firsts)}
    runs_along: dict[int, int] = {}
    for dim in _long_dims(view):
        axis = next(axis for axis in axes if grid.strides[axis] <= view.strides[dim])
        step, rest = divmod(view.strides[dim], grid.strides[axis])
        last = firsts[axis] + (view.shape[dim] - 1) * step
        if rest or axis in runs_along or last >= grid.shape[axis]:
            return None
        runs_along[axis], parts[axis] = dim, range(firsts[axis], last + 1, step)
    return _Box(parts, _arranged(view.ndim, [runs_along[axis] for axis in sorted(runs_along)]))


def _inset(outer: Wire, inner: Wire, parts: dict[int, range]) -> Wire:
    """`outer`, with `inner` in place of a slice."""
    if outer.source.kind == "Expand" and not outer.first.ndim:  # it is filled with one number
        after = [outer.shape[axis] - part.stop for axis, part in parts.items()]
        return inner.pad([part.start for part in parts.values()], after, outer.first)
    while parts:
        *others, (axis, part) = parts.items()
        parts = dict(others)
        before, behind = range(part.start), range(part.stop, outer.shape[axis])
        left, right = (
            [outer.slice(parts | {axis: side})] if side else [] for side in (before, behind)
        )
        inner = concat([*left, inner, *right], axis)
    return inner
