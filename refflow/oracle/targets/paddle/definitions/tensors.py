"""Definitions of Paddle's functions that scale, reduce, slice and scatter tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import refflow
from refflow.core.tensor import Tensor
from refflow.oracle.case import Input
from refflow.oracle.cases.inputs import Draw, given
from refflow.oracle.targets.paddle.definitions.registry import below, defines, ints, require


@defines("scale Tensor.scale_", "mul")
def scale(
    x: Tensor,
    scale: Tensor | float = 1.0,
    bias: float = 0.0,
    bias_after_scale: bool = True,
    act: str | None = None,
) -> Tensor:
    require(act is None, "act")
    return (x * scale + bias if bias_after_scale else (x + bias) * scale).to(x.dtype)


@defines("Tensor.add_", "add")
def add(x: Tensor, y: Tensor) -> Tensor:
    return x.clone().add_(y)


@defines("Tensor.subtract_", "sub")
def subtract(x: Tensor, y: Tensor) -> Tensor:
    return x.clone().sub_(y)


@defines("Tensor.multiply_", "mul")
def multiply(x: Tensor, y: Tensor) -> Tensor:
    return x.clone().mul_(y)


@defines("stanh", "tanh")
def stanh(x: Tensor, scale_a: float = 0.67, scale_b: float = 1.7159) -> Tensor:
    return (x * scale_a).tanh() * scale_b


@defines("add_n", "add")
def add_n(inputs: Tensor | Sequence[Tensor]) -> Tensor:
    terms = refflow.stack([inputs] if isinstance(inputs, Tensor) else list(inputs))
    return terms.sum(0, dtype=terms.dtype)


@defines("assign", "clone")
def assign(x: Tensor) -> Tensor:
    return x.clone()


@defines("trace")
def trace(x: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return x.diagonal(offset, axis1, axis2).sum(-1, dtype=x.dtype)


@defines("cumsum")
def cumsum(x: Tensor, axis: int | None = None) -> Tensor:
    """Without an axis, the input is flattened."""
    require(axis is None, "an axis")
    return x.flatten().cumsum(0)


@defines("sort")
def sort(x: Tensor, axis: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    return x.sort(dim=axis, descending=descending, stable=stable).values


@defines("median")
def median(x: Tensor, axis: int | None = None, keepdim: bool = False, mode: str = "avg") -> Tensor:
    """Of an even number of elements, this is the mean of the middle two."""
    require(mode == "avg" and x.dtype in (refflow.float32, refflow.float64), "this mode or dtype")
    return x.quantile(0.5, axis, keepdim, interpolation="midpoint")


@defines("numel", "reshape")
def numel(x: Tensor) -> Tensor:
    return refflow.tensor(x.numel())


@defines("shape", "reshape")
def sizes_of(input: Tensor) -> Tensor:
    return refflow.tensor(input.shape, dtype=refflow.int64)


@defines("meshgrid", "broadcast_tensors")
def meshgrid(*args: Any) -> Sequence[Tensor]:
    return refflow.meshgrid(*args, indexing="ij")


@defines("linalg.norm norm", "linalg.vector_norm")
def norm(x: Tensor, p: Any = None, axis: Any = None, keepdim: bool = False) -> Tensor:
    """Two axes give a matrix norm. Without an axis, the input is one vector."""
    axes = None if axis is None else ints(axis)
    if axes and len(axes) == 2:
        return refflow.linalg.matrix_norm(x, "fro" if p is None else p, axes, keepdim)
    return refflow.linalg.vector_norm(x, 2 if p in (None, "fro") else p, axes, keepdim)


@defines("reshape view", "reshape")
def reshape(x: Tensor, shape: Any) -> Tensor:
    """A size of 0 means the input's size in that dim."""
    require(x.numel(), "empty tensors")
    return x.reshape([size or x.shape[dim] for dim, size in enumerate(ints(shape))])


@defines("squeeze")
def squeeze(x: Tensor, axis: Any = None) -> Tensor:
    return x.squeeze() if axis in (None, [], ()) else x.squeeze(ints(axis))


@defines("unsqueeze")
def unsqueeze(x: Tensor, axis: Any) -> Tensor:
    for each in ints(axis):
        x = x.unsqueeze(each)
    return x


@defines("split")
def split(x: Tensor, num_or_sections: Any, axis: int = 0) -> Sequence[Tensor]:
    """One section may be -1, which stands for the rest."""
    require(not isinstance(num_or_sections, int), "a number of sections")
    sizes = ints(num_or_sections)
    return x.split([x.shape[axis] - sum(sizes) - 1 if n < 0 else n for n in sizes], axis)


@defines("slice", "narrow")
def sliced(input: Tensor, axes: Any, starts: Any, ends: Any) -> Tensor:
    return strided_slice(input, axes, starts, ends, [1] * len(axes))


@defines("strided_slice", "narrow")
def strided_slice(x: Tensor, axes: Any, starts: Any, ends: Any, strides: Any) -> Tensor:
    key = [slice(None)] * x.ndim
    for axis, *span in zip(*map(ints, (axes, starts, ends, strides)), strict=True):
        key[axis] = slice(*span)
    return x[tuple(key)]


@defines("gather", "index_select", index=below(lambda given: given["x"].shape[given["axis"] or 0]))
def gather(x: Tensor, index: Tensor, axis: int | None = None) -> Tensor:
    """The index may be a column, or 0-d, which removes the axis."""
    rows = x.index_select(axis or 0, index.squeeze(1) if index.ndim == 2 else index)
    return rows if index.ndim else rows.squeeze(axis or 0)


@defines("index_sample", "gather", index=below(lambda given: given["x"].shape[1]))
def index_sample(x: Tensor, index: Tensor) -> Tensor:
    return x.gather(1, index.long())


def _along_the_axis(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    """No index is repeated along the axis, unless there are more indices than places."""
    axis = arguments["axis"]
    order = draw.but("float64")(*shape).base.argsort(axis)
    return given(order % max(arguments["arr"].shape[axis], 1), draw.dtype)


def _broadcast_indices(arr: Tensor, indices: Tensor, axis: int) -> Tensor:
    sizes = list(arr.shape)
    sizes[axis] = indices.shape[axis]
    return indices.long().expand(sizes)


@defines("take_along_axis", "take_along_dim", indices=_along_the_axis)
def take_along_axis(arr: Tensor, indices: Tensor, axis: int, broadcast: bool = True) -> Tensor:
    return arr.gather(axis, _broadcast_indices(arr, indices, axis) if broadcast else indices.long())


@defines("put_along_axis", "scatter", indices=_along_the_axis)
def put_along_axis(
    arr: Tensor,
    indices: Tensor,
    values: Any,
    axis: int,
    reduce: str = "assign",
    include_self: bool = True,
    broadcast: bool = True,
) -> Tensor:
    require(indices.shape[axis] <= arr.shape[axis], "places that are written twice")
    index = _broadcast_indices(arr, indices, axis) if broadcast else indices.long()
    source = values if isinstance(values, Tensor) else arr.new_full((), values)
    source = source.expand(index.shape) if broadcast else source
    if reduce == "assign":
        return arr.scatter(axis, index, source)
    reduce = {"add": "sum", "mul": "prod", "multiply": "prod"}.get(reduce, reduce)
    return arr.scatter_reduce(axis, index, source, reduce, include_self=include_self)


def _distinct_rows(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    """Which of two writes to one row wins is not defined, so no row is named twice."""
    order = draw.but("float64")(arguments["x"].shape[0]).base.argsort()
    return given(np.resize(order, shape), draw.dtype)


@defines("scatter", index=_distinct_rows)
def scatter(x: Tensor, index: Tensor, updates: Tensor, overwrite: bool = True) -> Tensor:
    """Replaces whole rows. Without `overwrite`, a row becomes the sum of its updates."""
    rows = index.flatten().long()
    require(not overwrite or len(rows) <= len(x), "rows that are overwritten twice")
    return x.index_fill(0, rows, 0).index_add(0, rows, updates.reshape(-1, *x.shape[1:]))


def _coordinates(draw: Draw, shape: tuple[int, ...], arguments: Mapping[str, Any]) -> Input:
    sizes = arguments["x"].shape if "x" in arguments else arguments["shape"]
    shares = draw.but("float64").uniform(shape, 0, 1).base
    return given(np.floor(shares * sizes[: shape[-1]]), draw.dtype)


@defines("scatter_nd_add", "index_put", index=_coordinates)
def scatter_nd_add(x: Tensor, index: Tensor, updates: Tensor) -> Tensor:
    return x.index_put(index.long().unbind(-1), updates, accumulate=True)


@defines("scatter_nd", "index_put", index=_coordinates)
def scatter_nd(index: Tensor, updates: Tensor, shape: Any) -> Tensor:
    return scatter_nd_add(updates.new_zeros(ints(shape)), index, updates)
