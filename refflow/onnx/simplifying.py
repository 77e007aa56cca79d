"""Simplifies a finished program, by constant folding and common subexpression elimination."""

from __future__ import annotations

from collections.abc import Callable, Hashable

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.onnx.program import CONSTANT, INPUT, Node, Program, Var

_SMALL = 1 << 12  # So many elements may be stored in place of an operator, or be compared.


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([n if n or allowzero else x.shape[dim] for dim, n in enumerate(shape)])


def _slice(x: Array, starts: Array, ends: Array, axes: Array, steps: Array) -> Array:
    parts = dict(zip(axes.tolist(), map(slice, starts, ends, steps), strict=True))
    return x[tuple(parts.get(axis, slice(None)) for axis in range(x.ndim))]


# Only operators whose results are the same to the last bit in every runtime.
_FOLDS: dict[str, Callable[..., Array]] = {
    "Reshape": _reshape,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Slice": _slice,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Range": lambda start, end, step: np.arange(start, end, step, dtype=start.dtype),
    "Cast": lambda x, to: x.astype(to),
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
}


def simplify(program: Program, folds: bool) -> None:
    replaced: dict[Var | None, Var] = {}
    seen: dict[Hashable, Node] = {}
    for each in program.nodes:
        each.inputs = [replaced.get(var, var) for var in each.inputs]
        if folds:
            _fold(each)
        earlier = seen.setdefault(_key(each), each)
        if earlier is not each:
            replaced.update(zip(each.outputs, earlier.outputs, strict=True))
    program.outputs = [replaced.get(var, var) for var in program.outputs]
    program.prune()


def _fold(each: Node) -> None:
    arrays = [var.array for var in each.inputs if var and var.array is not None]
    if each.kind not in _FOLDS or len(arrays) != len(each.inputs):
        return
    with np.errstate(all="ignore"):
        values = np.asarray(_FOLDS[each.kind](*arrays, **each.attributes))
    if values.size <= max(_SMALL, sum(array.size for array in arrays)):
        each.kind, each.inputs, each.attributes = CONSTANT, [], {}
        each.outputs[0].array = values


def _key(each: Node) -> Hashable:
    var = each.outputs[0]
    if each.kind == INPUT or each.kind.startswith("Random") or var.name or each.name:
        return each
    if (array := var.array) is not None:
        return (array.dtype, array.shape, array.tobytes()) if array.size <= _SMALL else each
    return each.kind, tuple(each.inputs), repr(each.attributes), len(each.outputs)
