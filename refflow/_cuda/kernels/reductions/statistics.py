"""Kernels for variances, norms and distances, built on `cuda_src/reductions/totals.cuh`."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.reduction import Fold, Reduction
from refflow._cuda.kernels.templates.teams import Teams, per_row_meta
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.linalg import distances, vector_norms
from refflow.ops.reductions import variance

_MEAN = Fold("centre", "x", "0", "result = a / n")


def moments(
    name: str,
    finish: str,
    outputs: Mapping[str, TensorMeta],
    x: TensorMeta,
    dims: Shape,
    **options: Any,
) -> Kernel:
    """Returns a kernel of `outputs` and `x`, whose `finish` gets each row's `Moments`.

    The moments are taken about the cell `centre`. For float64 that is the mean, from an earlier
    launch. The squares of narrower types fit float64 with digits to spare, so the row's first
    element is good enough, and `x` is read only once.
    """
    fold = Fold(name, "Moments::of(x, centre)", "{}", finish)
    shape = tuple(min(n, 1) if dim in dims else n for dim, n in enumerate(x.shape))
    arrays = {key: per_row_meta(meta, x.shape, dims) for key, meta in outputs.items()} | {"x": x}
    if x.dtype is not dtypes.float64 or not x.numel:
        about_first = fold.reducing(
            Teams(arrays | {"centre": x.restrided(shape, x.strides)}, dims, **options)
        )
        return lambda *tensors: about_first(*tensors, tensors[-1])
    centre = dense(shape, x.dtype, x.device)
    average = _MEAN.reducing(Teams({"result": centre, "x": x}, dims))
    about_mean = fold.reducing(Teams(arrays | {"centre": centre}, dims, **options))
    new_centre = scratch(centre)

    def kernel(*tensors: Tensor) -> None:
        mean = new_centre()
        average(mean, tensors[-1])
        about_mean(*tensors, mean)

    return kernel


def _spread(
    root: str, result: TensorMeta, x: TensorMeta, *, dims: Shape, freedom: float
) -> Kernel | None:
    if x.dtype.is_complex:
        return None
    finish = f"result = {root}(a.spread(n) / freedom)"
    return moments("spread", finish, {"result": result}, x, dims, constants={"freedom": freedom})


backend.implements(variance._var)(partial(_spread, ""))
backend.implements(variance._std)(partial(_spread, "sqrt"))

_COUNT = Reduction("norm0", "a + b", "0", term="int64(x != 0)")
_MAGNITUDES = Reduction("norm1", "a + b", "0", term="fabs(x)")
_SQUARES = Reduction("norm2", "a + b", "0", term="float64(x) * x", finish="sqrt(a)")
_POWERS = Reduction(
    "norm", "a.plus(b, ord)", "Powers::none(ord)", "Powers::of(x, ord)", "a.root(ord)"
)
_LARGEST = Reduction("norm_inf", "maximum(a, b)", "0", term="fabs(x)")


def _norm(x: TensorMeta, ord: float) -> Reduction:
    if ord == 2 and x.dtype is not dtypes.float64:  # Then no square overflows float64.
        return _SQUARES
    return {0: _COUNT, 1: _MAGNITUDES, math.inf: _LARGEST}.get(ord, _POWERS)


@backend.implements(vector_norms._vector_norm)
def vector_norm(result: TensorMeta, x: TensorMeta, *, dims: Shape, ord: float) -> Kernel | None:
    return _norm(x, ord)(result, x, dims=dims, ord=ord)


@backend.implements(distances._cdist)
def cdist(result: TensorMeta, x: TensorMeta, y: TensorMeta, *, p: float, **_: object) -> Kernel:
    """Reduces the differences over the shape (..., rows of `x`, rows of `y`, columns)."""
    shape = (*result.shape, x.shape[-1])
    ours = loops.reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))
    ours = x.restrided(shape, [step // x.dtype.itemsize for step in loops.steps(ours, shape)])
    theirs = loops.reshaped(y, (*y.shape[:-2], 1, *y.shape[-2:]))
    arrays = {"result": loops.reshaped(result, (*result.shape, 1)), "ours": ours, "theirs": theirs}
    fold = _norm(x, p).fold
    of_gaps = fold._replace(term=re.sub(r"\bx\b", "(ours - theirs)", fold.term))
    return of_gaps.reducing(Teams(arrays, [result.ndim], leader="ours", constants={"ord": p}))
