"""The sparse forms of elementwise ops: those that map zero to zero."""

from __future__ import annotations

from functools import partial
from typing import Any

from refflow.core.dispatch.op import OPS
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.promotion import can_cast
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.shape.joining import cat
from refflow.ops.sparse import entries as parts
from refflow.ops.sparse.nodes import recorded, unchanged
from refflow.ops.sparse.tensor import (
    COO,
    IN_PLACE_RULES,
    RULES,
    SparseTensor,
    assemble,
    implements,
    require_layout,
)

_KEEP_ZEROS = """
    abs angle asin asinh atan atanh ceil deg2rad erf erfinv expm1 floor frac isinf isnan isneginf
    isposinf log1p nan_to_num rad2deg relu nn.functional.relu round sgn sign signbit sin sinh sqrt
    square tan tanh trunc
"""


def _distinct(x: SparseTensor) -> SparseTensor:
    return x if parts.is_distinct(x._pattern) else parts.coalesced(x)


def _map_values(name: str, input: SparseTensor, *args: Any, **kwargs: Any) -> Tensor:
    x = _distinct(input)
    values = OPS[name].forms[name](parts.values_of(x), *args, **kwargs)
    return parts.with_values(x._pattern, values, x.shape)


for _name in _KEEP_ZEROS.split():
    RULES[OPS[_name]] = partial(_map_values, _name)


def _map_additive(name: str, input: SparseTensor) -> Tensor:
    """Applies an op that distributes over sums and is its own adjoint, so it need not coalesce."""
    stored = getattr(input._stored, name)().resolve_conj()
    if stored is input._stored:
        return input
    result = assemble(input._pattern, stored, input.shape)
    return recorded(result, name, (input, lambda grad: getattr(grad, name)()))


for _name in "neg", "positive", "conj", "conj_physical", "resolve_conj", "resolve_neg":
    RULES[OPS[_name]] = partial(_map_additive, _name)


@implements("pow")
def _pow(input: Any, exponent: Any) -> Tensor:
    if isinstance(exponent, Tensor) or not complex(exponent).real > 0:
        raise NotImplementedError("the exponent of a sparse tensor must be a positive number")
    return _map_values("pow", input, exponent)


@implements("div")
def _div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    if isinstance(other, Tensor) and (other.numel() != 1 or other._is_sparse_layout):
        raise NotImplementedError("a sparse tensor can only be divided by one number")
    if isinstance(other, Tensor):
        other = other.reshape(())
    if rounding_mode is not None or getattr(other, "requires_grad", False):
        return _map_values("div", input, other, rounding_mode=rounding_mode)
    x = _distinct(input) if input.dtype is dtypes.bool else input
    result = assemble(x._pattern, x._stored / other, x.shape)
    divisor = other.conj().clone() if isinstance(other, Tensor) else other.conjugate()
    return recorded(result, "div", (x, lambda grad: grad / divisor))


implements("floor_divide")(partial(_div, rounding_mode="floor"))


@implements("mul")
def _mul(input: Any, other: Any) -> Tensor:
    """The product has the entries that all of its sparse factors have."""
    x, y = (input, other) if isinstance(input, SparseTensor) else (other, input)
    x = _distinct(x) if x.dtype is dtypes.bool else x
    if not isinstance(y, Tensor):
        result = assemble(x._pattern, x._stored * y, x.shape)
        return recorded(result, "mul", (x, lambda grad: grad * y.conjugate()))
    shape = broadcast_shapes(x.shape, y.shape)
    x = require_layout(x.broadcast_to(shape))
    if isinstance(y, SparseTensor):
        result = _intersection(x._alias(), require_layout(y._alias().broadcast_to(shape)))
    else:
        factors = y._alias()
        if y.ndim:
            factors = parts.read_at(factors.expand(shape), parts.coordinates(x._pattern))
            factors = factors.view(x._stored.shape)
        result = assemble(x._pattern, x._stored * factors, shape)
    rules = (x, lambda grad, x, y: grad * y.conj()), (y, lambda grad, x, y: grad * x.conj())
    return recorded(result, "mul", *rules, saves=(x, y))


def _intersection(x: SparseTensor, y: SparseTensor) -> SparseTensor:
    indices, values = parts.entries(x)
    other_indices, others = parts.entries(parts.with_sparse_dim(y, len(indices)))
    places = parts.find(parts.ravel(other_indices, x.shape), parts.ravel(indices, x.shape))
    shared = places < len(others)
    products = values[shared] * others[places[shared]]
    return parts.in_layout_of(parts.from_entries(indices[:, shared], products, x.shape, True), x)


@implements("add")
def _add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """The sum is sparse only if both terms are."""
    if not (isinstance(input, Tensor) and isinstance(other, Tensor)):
        raise NotImplementedError("a number cannot be added to a sparse tensor")
    if not (isinstance(input, SparseTensor) and isinstance(other, SparseTensor)):
        return _unmasked_dense(input).add(_unmasked_dense(other), alpha=alpha)
    if input.shape != other.shape:
        shapes = f"{tuple(input.shape)} and {tuple(other.shape)}"
        raise RuntimeError(f"sparse terms do not broadcast, but their shapes are {shapes}")
    x, y = input._alias(), other._alias()
    if x._pattern.indexed_dim != y._pattern.indexed_dim:
        y = parts.with_sparse_dim(y, x._pattern.indexed_dim)
    if x._pattern is y._pattern:
        result = assemble(x._pattern, x._stored.add(y._stored, alpha=alpha), x.shape)
    else:
        (left, values), (right, others) = parts.stored_entries(x), parts.stored_entries(y)
        dtype = values[:0].add(others[:0], alpha=alpha).dtype
        others = others.to(dtype) if alpha == 1 else others.to(dtype) * alpha
        result = parts.from_entries(cat([left, right], 1), cat([values.to(dtype), others]), x.shape)
        # Repeated sums must not grow without bound.
        is_large = len(result._stored) > x.numel()
        if x.layout is COO and (is_large or (x.is_coalesced() and y._pattern.is_coalesced)):
            result = parts.coalesced(result)
        result = parts.in_layout_of(result, x)
    scaled = unchanged if alpha == 1 else lambda grad: grad * alpha.conjugate()
    return recorded(result, "add", (input, unchanged), (other, scaled))


def _unmasked_dense(x: Tensor) -> Tensor:
    if not x._is_sparse_layout:
        return x
    return recorded(x._alias().to_dense(), "to_dense", (x, unchanged))


def _add_in_place(input: Tensor, other: Any, *, alpha: Any = 1) -> Any:
    """Adds a sparse tensor to a dense one in time proportional to the number of entries."""
    if input._is_sparse_layout or other.requires_grad or input.shape != other.shape:
        return NotImplemented
    indices, values = parts.stored_entries(other)
    if not len(indices) or not can_cast(values[:0].add(values[:0], alpha=alpha).dtype, input.dtype):
        return NotImplemented
    values = values.to(input.dtype)
    return input.index_put_(indices.unbind(), values if alpha == 1 else values * alpha, True)


@implements("sub")
def _sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    if dtypes.bool in (getattr(input, "dtype", None), getattr(other, "dtype", None)):
        raise RuntimeError("bool tensors cannot be subtracted")
    return _add(input, other, alpha=-alpha)


IN_PLACE_RULES[OPS["add"]] = _add_in_place
IN_PLACE_RULES[OPS["sub"]] = lambda input, other, alpha=1: _add_in_place(input, other, alpha=-alpha)
