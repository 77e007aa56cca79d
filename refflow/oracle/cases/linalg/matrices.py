"""Matrices for the linear algebra cases: positive definite, triangular, and hard in other ways."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.case import Input, call
from refflow.oracle.cases.inputs import Draw, Shape, given
from refflow.oracle.cases.rules import Cases, invalid, rule, varied, with_gradients

LAPACK_DTYPES = ("float32", "float64", "complex64", "complex128", "int64")

Make = Callable[..., Input]
"""Takes a source of inputs and then a shape."""


def made(draw: Draw, shape: Shape, change: Callable[[Array], Array]) -> Input:
    """Returns a random input with changed values, in the same dtype and, if possible, layout."""
    drawn = draw(*shape)
    values = change(drawn.values.astype(np.promote_types(drawn.base.dtype, np.float64)))
    values = given(values, draw.dtype).base
    base = drawn.base.copy()
    if drawn.view is None or drawn.view.method == "expand":
        return Input(values, draw.dtype, None, drawn.requires_grad)
    if drawn.view.method == "conj":
        return Input(values.conj(), draw.dtype, drawn.view, drawn.requires_grad)
    drawn.view.of_array(base)[...] = values
    return Input(base, draw.dtype, drawn.view, drawn.requires_grad)


def general(draw: Draw, *shape: int) -> Input:
    """Returns a random matrix that has full rank in every layout."""
    return made(draw, shape, lambda a: a + np.eye(shape[-2], shape[-1]))


def dominant(draw: Draw, *shape: int) -> Input:
    """Returns a matrix near the identity, so that it and its triangles are well conditioned."""
    return made(draw, shape, lambda a: a / (2 * max(*shape[-2:], 1)) + np.eye(shape[-2], shape[-1]))


def definite(draw: Draw, *shape: int) -> Input:
    return made(draw, shape, lambda a: a @ a.conj().mT + np.eye(shape[-1]))


def hermitian(draw: Draw, *shape: int) -> Input:
    return made(draw, shape, lambda a: a + a.conj().mT + np.eye(shape[-1]))


def cholesky_factor(draw: Draw, *shape: int, upper: bool = False) -> Input:
    def factor(a: Array) -> Array:
        return np.linalg.cholesky(a @ a.conj().mT + np.eye(shape[-1]), upper=upper)

    return made(draw, shape, factor)


def hilbert(n: int, dtype: str) -> Input:
    """Returns a Hilbert matrix, which is positive definite and ill conditioned."""
    return given(1 / (np.arange(n) + np.arange(n)[:, None] + 1), dtype)


def of_rank(draw: Draw, rank: int, m: int, n: int) -> Input:
    """Returns a matrix of small whole numbers, so that its rank is exact."""
    whole = draw.but("int64")
    return given(whole(m, rank).values @ whole(rank, n).values, draw.dtype, draw.grad)


def scaled(x: Input, factor: float) -> Input:
    return given(x.values * factor, x.dtype)


def each_matrix(draw: Draw, make: Make, square: bool = True, **kwargs: Any) -> Cases:
    """Yields the cases that all ops on one matrix share: dtypes, layouts, shapes and errors."""
    yield from varied(draw, lambda draw: call(make(draw, 2, 3, 3), **kwargs), LAPACK_DTYPES)
    shapes = [(1, 1), (2, 2), (7, 7)] + [(2, 4, 2), (2, 4), (1, 3)] * (not square)
    yield from with_gradients(
        "shapes", draw, lambda d: [call(make(d, *s), **kwargs) for s in shapes]
    )
    empty = [(0, 0), (0, 2, 2), (2, 0, 0)] + [(0, 2), (2, 3, 0)] * (not square)
    yield from rule("0-size", *(call(draw(*shape), **kwargs) for shape in empty))
    for dtype in ("float32", "float64"):
        yield from rule("ill conditioned", call(hilbert(4, dtype), **kwargs))
        yield from rule("large", call(make(draw.but(dtype), 35, 35), **kwargs))
    for factor in (1e-10, 1e10):
        yield from rule("tiny and huge", call(scaled(make(draw, 3, 3), factor), **kwargs))
    wrong = [draw(3), draw.but("float16")(2, 2)] + [draw(2, 3)] * square
    yield from invalid(*(call(each, **kwargs) for each in wrong))
