"""`matmul` and `linear`, as contractions."""

from __future__ import annotations

from refflow._cuda.kernels.linalg import cublas
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.contraction import (
    BIAS,
    RESULT,
    A,
    B,
    Contraction,
    contract,
    count,
    dim,
)
from refflow._cuda.kernels.templates.loop_nests import Loop, loops_of
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.linalg.matmul import _matmul
from refflow.ops.nn.linear import _linear


@backend.implements(_matmul)
def matmul(
    result: TensorMeta, a: TensorMeta, b: TensorMeta, bias: TensorMeta | None = None
) -> Kernel | None:
    return None if result.dtype.is_complex else product(result, a, b, bias)


@backend.implements(_linear)
def linear(
    result: TensorMeta, x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None
) -> Kernel | None:
    if x.ndim == 1:
        result, x = (each.restrided((1, *each.shape), (0, *each.strides)) for each in (result, x))
    return matmul(result, x, transposed(weight), bias)


def transposed(matrix: TensorMeta) -> TensorMeta:
    return matrix.restrided(matrix.shape[::-1], matrix.strides[::-1])


def product(
    result: TensorMeta, a: TensorMeta, b: TensorMeta, bias: TensorMeta | None = None
) -> Kernel:
    """Returns a kernel for `a @ b + bias`, where the bias has one element per column."""
    return cublas.preferred(_own_product, _as_contraction, result, a, b, bias)


def _own_product(
    result: TensorMeta, a: TensorMeta, b: TensorMeta, bias: TensorMeta | None
) -> Kernel:
    work = _as_contraction(result, a, b, bias)
    if count(work.rows) <= 2 < count(work.columns):  # The direct kernel needs few columns.
        batches, rows, columns, terms = ([*map(_swapped, axis)] for axis in work[:4])
        turned = contract([Contraction(batches, columns, rows, terms)], result, b, a, bias)
        return lambda result, a, b, *bias: turned(result, b, a, *bias)
    return contract([work], result, a, b, bias)


def _as_contraction(
    result: TensorMeta, a: TensorMeta, b: TensorMeta, bias: TensorMeta | None
) -> Contraction:
    """Describes the product as a contraction. Batch dims that share their `b` count as rows."""
    stacks = [each.restrided(each.shape[:-2], each.strides[:-2]) for each in (result, a, b)]
    outer = [
        dim(each.size, *(stride // result.dtype.itemsize for stride in each.strides))
        for each in loops_of(result.shape[:-2], stacks)
    ]
    rows = dim(result.shape[-2], result.strides[-2], a.strides[-2])
    in_bias = bias.strides[0] if bias else 0
    return Contraction(
        [each for each in outer if each.strides[B]],
        [rows, *(each for each in outer if not each.strides[B])],
        [dim(result.shape[-1], result.strides[-1], b=b.strides[-1], bias=in_bias)],
        [dim(a.shape[-1], a=a.strides[-1], b=b.strides[-2])],
    )


def _swapped(each: Loop) -> Loop:
    return dim(each.size, *(each.strides[role] for role in (RESULT, B, A, BIAS)))
