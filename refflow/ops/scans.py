"""Running sums and products along a dim. Integers and bools run as int64."""

from __future__ import annotations

from refflow.core import dtypes
from refflow.core.layout import Shape
from refflow.core.op import op
from refflow.core.primitive import Kind, Primitive, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.reductions import accumulated
from refflow.ops.rules.dims import (
    wrap_dims,
)
from refflow.ops.rules.layouts import (
    fresh,
)
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    require,
)


def _scan(scan: Primitive, input: Tensor, dim: int, dtype: dtypes.dtype | None) -> Tensor:
    x = accumulated(input, dtype)
    require(x.dtype, INTEGERS + FLOATS + COMPLEX)
    dims = wrap_dims(dim, x)
    return scan(fresh(x, x.shape), x, dims=dims) if dims else x.clone()


@op(method=True, inplace=True, out=True)
def cumsum(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Element `i` is the sum of the inputs up to and including `i`."""
    return _scan(_cumsum, input, dim, dtype)


@primitive(Kind.SUMS, x=lambda grad, dims: grad.flip(dims).cumsum(*dims).flip(dims))
def _cumsum(x: Array, *, dims: Shape) -> Array:
    return x.cumsum(dims[0])


@op(method=True, inplace=True, out=True)
def cumprod(input: Tensor, dim: int, *, dtype: dtypes.dtype | None = None) -> Tensor:
    """Element `i` is the product of the inputs up to and including `i`."""
    return _scan(_cumprod, input, dim, dtype)


def _cumprod_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape) -> Tensor:
    """`result[i-1] · tail[i]`, where `tail[i] = grad[i] + x[i+1] · tail[i+1]`.

    Nothing is divided, so this holds at zeros. The recurrence takes log n steps: each doubles
    the number of terms in `tail`, and `link[i]` is the product that leads to the next ones.
    """
    (dim,) = dims
    tail, link, reach = grad, _shifted(x.conj(), dim, -1, fill=0), 1
    while reach < x.shape[dim]:
        tail = tail + link * _shifted(tail, dim, -reach, fill=0)
        link = link * _shifted(link, dim, -reach, fill=0)
        reach *= 2
    return _shifted(result.conj(), dim, 1, fill=1) * tail


def _shifted(x: Tensor, dim: int, by: int, fill: int) -> Tensor:
    """Element `i` is `x[i - by]`, or `fill` if there is no such element."""
    moved = x.new_full(x.shape, fill)
    if (length := x.shape[dim] - abs(by)) > 0:
        moved.narrow(dim, max(by, 0), length).copy_(x.narrow(dim, max(-by, 0), length))
    return moved


@primitive(Kind.REDUCES, x=_cumprod_gradient)
def _cumprod(x: Array, *, dims: Shape) -> Array:
    return x.cumprod(dims[0])
