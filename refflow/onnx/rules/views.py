"""View primitives. A rule takes the base's shape and the attributes, and describes each view."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, NoReturn

from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.functionalization import Lens
from refflow.onnx.program import INT64, Var, concat, inverse_order, resolve_slice
from refflow.onnx.sizes.expressions import is_at_least, is_symbol, maximum, minimum
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.strides import Part
from refflow.ops.shape import broadcasting, diagonals, slicing, splitting, transposing, views


class TracedView(NamedTuple):
    shape: Shape
    lens: Lens


def _identity(base: Shape) -> TracedView:
    return TracedView(base, Lens(lambda x: x, lambda _, new: new))


def _reshape(base: Shape, *, shape: Shape, strides: Shape) -> TracedView:
    lens = Lens(lambda x: x.reshape(shape), lambda _, new: new.reshape(base))
    return TracedView(shape, lens)


def _permute(base: Shape, *, dims: Shape) -> TracedView:
    lens = Lens(lambda x: x.transpose(dims), lambda _, new: new.transpose(inverse_order(dims)))
    return TracedView(tuple(base[dim] for dim in dims), lens)


def _expand(base: Shape, *, shape: Shape) -> TracedView:
    return TracedView(shape, Lens(lambda x: x.expand(shape), None, any(map(is_symbol, shape))))


def _index(base: Shape, *, parts: Sequence[Part]) -> TracedView:
    """Slices first, and then removes and inserts the dims of size 1."""
    slices: dict[int, slice] = {}
    shape: list[int] = []
    numbers: list[Any] = []
    for part in parts:
        if part is None:
            shape.append(1)
            continue
        dim = len(slices)
        if isinstance(part, slice):
            slices[dim] = part
            shape.append(resolve_slice(part, base[dim])[1])
            numbers += [part.start, part.stop, part.step]
        else:
            start = part if is_at_least(part, 0) else part % base[dim]
            is_last = not is_symbol(part) and part < 0
            slices[dim] = slice(part, part + 1 or None) if is_last else slice(start, start + 1)
            numbers.append(part)
    shape += base[len(slices) :]
    spans = {dim: resolve_slice(part, base[dim]) for dim, part in slices.items()}
    taken = [part for part in parts if part is not None]
    spans |= {dim: (spans[dim][0], 1) for dim, x in enumerate(taken) if not isinstance(x, slice)}
    box = [spans[dim][1] if dim in spans else size for dim, size in enumerate(base)]

    def get(x: Var) -> Var:
        if "last step" in x.notes and len(parts) == 1 and numbers == [-1]:
            return x.notes["last step"].reshape(shape)  # type: ignore[no-any-return]
        return x.slice(slices, box).reshape(shape)

    def put(x: Var, new: Var) -> Var:
        return _inset(x, new.reshape(box), spans)

    has_steps = any(part.step is not None and part.step != 1 for part in slices.values())
    lens = Lens(get, None if has_steps else put, any(map(is_symbol, numbers)))
    return TracedView(tuple(shape), lens)


def _inset(outer: Var, inner: Var, spans: dict[int, tuple[int, int]]) -> Var:
    """Replaces a box of `outer`, which has a start and a length along some dims, by `inner`."""
    starts = [spans.get(dim, (0, 0))[0] for dim in range(outer.ndim)]
    if outer.source.kind == "Expand" and outer.first._shape == ():  # It holds a single number.
        ends = [
            n - start - own for n, start, own in zip(outer.shape, starts, inner.shape, strict=True)
        ]
        return inner.pad(starts, ends, outer.first)
    remaining = dict(spans)
    while remaining:
        dim, (start, length) = remaining.popitem()
        box = {at: slice(first, first + count) for at, (first, count) in remaining.items()}
        rest = outer.shape[dim] - start - length
        pieces = [
            outer.slice(box | {dim: part}, replace_dim(inner.shape, dim, size))
            for part, size in ((slice(0, start), start), (slice(start + length, None), rest))
        ]
        kept = [x for x in (pieces[0], inner, pieces[1]) if x is inner or x.shape[dim] != 0]
        inner = concat(kept, dim)
    return inner


def _along(dim: int, part: Part) -> tuple[Part, ...]:
    return *[slice(None)] * dim, part


def _split(base: Shape, *, sizes: Shape, dim: int) -> list[TracedView]:
    found = []
    for start, size in zip(accumulate(sizes, initial=0), sizes, strict=False):
        lens = _index(base, parts=_along(dim, slice(start, start + size))).lens
        found.append(TracedView(replace_dim(base, dim, size), lens))
    return found


def _unbind(base: Shape, *, dim: int) -> list[TracedView]:
    return [_index(base, parts=_along(dim, at)) for at in range(base[dim])]


def _unfold(base: Shape, *, dim: int, size: int, step: int) -> TracedView:
    count = (base[dim] - size) // step + 1

    def get(x: Var) -> Var:
        starts = x.program.arange(count).reshape([count, 1]) * step
        windows = x.apply("Gather", starts + x.program.arange(size), axis=dim)
        return windows.shaped(replace_dim(base, dim, count, size)).movedim([dim + 1], len(base))

    shape = (*replace_dim(base, dim, count), size)
    return TracedView(shape, Lens(get, None, any(map(is_symbol, (size, step)))))


def _diagonal(base: Shape, *, offset: int, rows: int, columns: int) -> TracedView:
    row, column = maximum(-offset, 0), maximum(offset, 0)
    length = maximum(minimum(base[rows] - row, base[columns] - column), 0)
    others = [size for dim, size in enumerate(base) if dim not in (rows, columns)]

    def get(x: Var) -> Var:
        flat = x.movedim([rows, columns], len(others))
        flat = flat.reshape([*others, math.prod(flat.shape[-2:])])
        first = x.program.full((), row * base[columns] + column, INT64)
        return flat.apply("Gather", x.program.arange(length) * (base[columns] + 1) + first, axis=-1)

    return TracedView((*others, length), Lens(get, None, is_symbol(offset)))


def reinterpreted(base: TensorMeta, view: TensorMeta) -> TracedView:
    """Describes a view of the same bytes as another dtype, or as parts of complex numbers."""
    if view.dtype is base.dtype and not base.dtype.is_complex:
        return _identity(base.shape)

    def refuse(*variables: Var) -> NoReturn:
        if base.dtype.is_complex or view.dtype.is_complex:
            raise InexpressibleError("ONNX has no arithmetic on complex numbers")
        raise InexpressibleError(f"it reads the bytes of {base.dtype.name} as {view.dtype.name}")

    return TracedView(view.shape, Lens(refuse, refuse))


VIEW_RULES: dict[Primitive, Callable[..., TracedView | list[TracedView]]] = {
    views._detach: _identity,
    views.piecewise_linear: _identity,
    views._reshape: _reshape,
    transposing._permute: _permute,
    broadcasting._expand: _expand,
    slicing.basic_index: _index,
    splitting._split: _split,
    splitting._unbind: _unbind,
    splitting._unfold: _unfold,
    diagonals._diagonal: _diagonal,
}
