"""From buffers and strides, which a capture speaks of, to values, which ONNX speaks of.

For each buffer one wire holds what is in it now. Reading a view slices, reshapes and transposes
that wire. Writing to a view makes the buffer's next wire.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from refflow.core.interop import arrays
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.graph.ir import Buffer, Value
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
        self.held[place.buffer] = _Held(wire.shaped(place.meta.shape), place)

    def read(self, view: Value) -> Wire:
        meta = view.meta
        _require_real(meta)
        if not meta.numel:
            return self.program.full(meta.shape, 0, meta.dtype.numpy)
        wire, whole, start = self._around(view)
        shape = [n if stride else 1 for n, stride in zip(meta.shape, meta.strides, strict=True)]
        once = meta.restrided(shape, meta.strides)
        for grid in _grids(whole, once):
            if box := _box(grid, once, start):
                part = (wire if grid is whole else _regridded(wire, whole, grid)).slice(box.parts)
                part = part.reshape(shape[dim] for dim in box.order)
                return part.transpose(_inverse(box.order)).expand(meta.shape)
        flat = _regridded(wire, whole, _flat(whole))
        return flat.apply("Gather", self._positions(once, start)).shaped(shape).expand(meta.shape)

    def write(self, view: Value, values: Wire) -> None:
        meta = view.meta
        values.shaped(meta.shape)
        if not meta.numel:
            return
        if view.is_whole:
            self.hold(view, values)
            return
        _require_real(meta)
        wire, whole, start = self._around(view)
        for grid in () if meta.may_overlap else _grids(whole, meta):
            box = _box(grid, meta, start)
            if box and all(part.step == 1 for part in box.parts.values()):
                inner = values.transpose(box.order).reshape(map(len, box.parts.values()))
                outer = wire if grid is whole else _regridded(wire, whole, grid)
                made = _inset(outer, inner, box.parts)
                break
        else:
            grid, count = _flat(whole), [meta.numel]
            positions = self._positions(meta, start).reshape(count)
            flat = _regridded(wire, whole, grid)
            made = flat.apply("ScatterElements", positions, values.reshape(count))
        if grid is not whole:  # back to the shape that most readers will ask for
            order = _outermost_first(whole)
            made = made.reshape(whole.shape[dim] for dim in order).transpose(_inverse(order))
        self.hold(self.held[view.buffer].place, made)

    def _around(self, view: Value) -> tuple[Wire, TensorMeta, int]:
        """The wire that a view lies in, its layout, and the element at which the view starts."""
        if view.buffer not in self.held:
            self._start(view)
        wire, place = self.held[view.buffer]
        if place.meta.dtype is not view.meta.dtype:
            _require_real(place.meta)
            raise InexpressibleError(
                f"it reads the bytes of {place.meta.dtype.name} as {view.meta.dtype.name}"
            )
        start = view.offset - place.offset
        if start < 0 or start + view.meta.nbytes > place.meta.nbytes:
            raise InexpressibleError(f"ONNX's {wire.source.kind} yields only its last step's state")
        return wire, place.meta, start // view.meta.dtype.itemsize

    def _start(self, view: Value) -> None:
        """Gives a wire to a buffer that nothing has written: a constant, or else zeros."""
        buffer, dtype = self.copies.get(view.buffer, view.buffer), view.meta.dtype
        name, place = self.parameters.get(buffer, ("", view))
        if not place.is_whole or place.meta.dtype is not dtype:
            name, place = "", Value(buffer, 0, dense([buffer.nbytes // dtype.itemsize], dtype))
        if buffer.constant is None:
            wire = self.program.full(place.meta.shape, 0, dtype.numpy)
        else:
            array = arrays.laid_over(buffer.constant.lend(), 0, place.meta)
            wire = self.program.constant(array, name)
        self.hold(place._replace(buffer=view.buffer), wire)

    def _positions(self, meta: TensorMeta, start: int) -> Wire:
        """Where each element lies. It is for the views that are no slices, such as `unfold`."""
        total = self.program.full((), start, INT64)
        for dim, (size, stride) in enumerate(zip(meta.shape, meta.strides, strict=True)):
            along = [size if each == dim else 1 for each in range(meta.ndim)]
            total += self.program.arange(size).reshape(along) * stride
        return total.shaped(meta.shape)


def _require_real(meta: TensorMeta) -> None:
    if meta.dtype.is_complex or meta.neg:
        raise InexpressibleError("ONNX has no arithmetic on complex numbers")


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _arranged(ndim: int, dims: Sequence[int]) -> list[int]:
    """An order of all dims in which these come as given, and the others stay where they are."""
    given = iter(dims)
    return [next(given) if dim in dims else dim for dim in range(ndim)]


def _long_dims(meta: TensorMeta) -> list[int]:
    """Those whose stride means something, from the largest stride to the smallest."""
    return [dim for dim in reversed(meta.memory_order) if meta.shape[dim] > 1]


def _outermost_first(meta: TensorMeta) -> list[int]:
    return _arranged(meta.ndim, _long_dims(meta))


def _flat(whole: TensorMeta) -> TensorMeta:
    return dense([whole.numel], whole.dtype)


def _regridded(wire: Wire, whole: TensorMeta, grid: TensorMeta) -> Wire:
    return wire.transpose(_outermost_first(whole)).reshape(grid.shape)


def _grids(whole: TensorMeta, view: TensorMeta) -> Iterator[TensorMeta]:
    """Shapes of the same memory of which the view may be a slice: its own, then reshaped ones."""
    yield whole
    strides = [view.strides[dim] for dim in _long_dims(view)]
    for inner in (strides[:-1], strides):  # the innermost dim may take steps, or have an axis
        edges = [*accumulate([whole.numel, *inner], math.gcd), 1]
        yield dense([outer // each for outer, each in pairwise(edges)], whole.dtype)


def _box(grid: TensorMeta, view: TensorMeta, start: int) -> _Box | None:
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
