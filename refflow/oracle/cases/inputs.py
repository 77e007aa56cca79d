"""The inputs that cases are made of: ordinary values, special ones, and other layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.case import Input, View, carrier
from refflow.oracle.reports import source

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")
COMPLEX = ("complex64", "complex128")
DTYPES = (*FLOATS, *INTEGERS, "bool", *COMPLEX)

LAYOUTS = ("transposed", "strided", "offset", "expanded", "channels_last")

NAN, INF = math.nan, math.inf
NOT_FINITE_OR_ZERO = (NAN, INF, -INF, 0.0, -0.0, 1.0, -1.0)

VECTOR_EDGES = (1, 7, 8, 9, 16, 17, 31, 33, 64, 67, 129)
"""Lengths at and around the width of one SIMD vector, of a few vectors, and of a CUDA warp."""

LONG = 4099  # A prime above 2048, which is where a float16 sum of ones stops growing.
LARGE = 140_003  # Enough elements to be split into blocks and among threads.

Shape = tuple[int, ...]


def given(values: Any, dtype: str = "float32", grad: bool = False, recipe: str = "") -> Input:
    """Returns an input that holds these values, rounded to its dtype."""
    stated = dtypes.BY_NAME[dtype]
    with np.errstate(all="ignore"):
        base = arrays.cast(np.asarray(values), stated).astype(carrier(dtype))
    return Input(base, dtype, None, grad and stated.is_inexact, recipe or None)


def index(*values: Any) -> Input:
    return given(np.array(values, np.int64), "int64")


def cycle(values: Sequence[Any], shape: Shape, dtype: str = "float32") -> Input:
    """Returns an input that repeats these values."""
    recipe = f"np.resize({source.literal(list(values))}, {shape})"
    return given(np.resize(values, shape), dtype, recipe=recipe)


def combinations(values: Sequence[Any], count: int, dtype: str) -> list[Input]:
    """Returns `count` inputs that together hold every combination of the values."""
    grids = np.meshgrid(*[np.array(values)] * count, indexing="ij")
    recipe = f"np.meshgrid(*[np.array({source.literal(list(values))})] * {count}, indexing='ij')"
    return [given(grid, dtype, recipe=f"{recipe}[{i}]") for i, grid in enumerate(grids)]


def extremes(dtype: str) -> list[float]:
    """Returns floats at which formulas tend to fail: tiny ones, ones next to 1, and huge ones."""
    info = dtypes.finfo(dtypes.BY_NAME[dtype])
    small = [info.tiny, math.sqrt(info.tiny) / 4, 1e-6, info.eps, math.sqrt(info.eps), 1e-3]
    huge = [1e4, 1 / info.eps, math.sqrt(info.max) * 4, info.max / 3, info.max]
    sizes = [*small, 1 - info.eps, 1 + info.eps, 3.0, math.log(info.max) - 0.25, *huge]
    return [sign * size for size in sizes for sign in (1, -1)]


def limits(dtype: str) -> list[int]:
    """Returns integers near the limits of the dtype, where arithmetic wraps around."""
    info = dtypes.iinfo(dtypes.BY_NAME[dtype])
    return [1, 2, 7, info.max, *([-2, -7, info.min + 1] if info.min else [])]


class Draw:
    """Makes random inputs of one dtype and layout: `draw(2, 3)`, or `draw.but(dtype=...)(2, 3)`.

    Floats are standard normal. Integers are small and never 0, so that they can be divisors.
    """

    def __init__(
        self,
        seeds: np.random.Generator,
        dtype: str = "float32",
        layout: str | None = None,
        grad: bool = False,
    ) -> None:
        self._seeds, self.dtype, self.layout, self.grad = seeds, dtype, layout, grad

    def but(self, dtype: str = "", layout: str | None = None, grad: bool | None = None) -> Draw:
        grad = self.grad if grad is None else grad
        return Draw(self._seeds, dtype or self.dtype, layout or self.layout, grad)

    def __call__(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Input:
        stated = dtypes.BY_NAME[self.dtype]
        if stated.is_complex:
            return self._drawn(
                shape,
                lambda random, size: random.normal(mean, std, (*size, 2)) @ [1, 1j],
                lambda random, size: f"({random}.normal({mean}, {std}, {(*size, 2)}) @ [1, 1j])",
            )
        if stated.is_floating_point:
            return self._sampled(shape, "normal", mean, std)
        if stated is dtypes.bool:
            return self.integers(shape, 0, 2)
        return self.among(
            [-5, -3, -2, -1, 1, 2, 4, 7] if stated.is_signed else [1, 2, 4, 7], *shape
        )

    def uniform(self, shape: Shape, low: float, high: float) -> Input:
        return self._sampled(shape, "uniform", low, high)

    def integers(self, shape: Shape, low: int, high: int) -> Input:
        return self._sampled(shape, "integers", low, high)

    def among(self, values: Sequence[Any], *shape: int) -> Input:
        return self._sampled(shape, "choice", list(values))

    def indices(self, size: int, *shape: int) -> Input:
        return self.but("int64").integers(shape, 0, size)

    def mask(self, *shape: int) -> Input:
        return self.but("bool")(*shape)

    def _sampled(self, shape: Shape, method: str, *parameters: Any) -> Input:
        listed = ", ".join(map(source.literal, parameters))
        return self._drawn(
            shape,
            lambda random, size: getattr(random, method)(*parameters, size),
            lambda random, size: f"{random}.{method}({listed}, {size})",
        )

    def _drawn(
        self,
        shape: Shape,
        values: Callable[[np.random.Generator, Shape], Array],
        recipe: Callable[[str, Shape], str],
    ) -> Input:
        size, view = _arranged(shape, self.layout)
        seed = int(self._seeds.integers(10_000))
        base = given(values(np.random.default_rng(seed), size), self.dtype, self.grad)
        text = recipe(f"np.random.default_rng({seed})", size)
        return Input(base.base, self.dtype, view, base.requires_grad, text)


def _arranged(shape: Shape, layout: str | None) -> tuple[Shape, View | None]:
    """Returns the shape of a contiguous base, and a view of it that has `shape` and `layout`."""
    rank = len(shape)
    if layout == "conjugated":
        return shape, View("conj", ())
    if layout == "strided" and rank:
        return (*shape[:-1], 2 * shape[-1]), View("__getitem__", ((..., slice(None, None, 2)),))
    if layout == "offset" and rank:  # The view is unaligned, and has a gap after each row.
        return (*shape[:-1], shape[-1] + 2), View("__getitem__", ((..., slice(1, -1)),))
    if layout == "expanded" and rank:
        return (1, *shape[1:]), View("expand", (shape,))
    if layout == "transposed" and rank >= 2:
        order = [*range(rank - 2), rank - 1, rank - 2]
    elif layout == "channels_last" and rank >= 3:
        order = [0, *range(2, rank), 1]
    else:
        return shape, None
    back = tuple(order.index(dim) for dim in range(rank))
    return tuple(shape[dim] for dim in order), View("permute", (back,))
