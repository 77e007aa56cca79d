"""Generates cases from one example call, by varying its sizes, strides, masks and values.

Dims of equal size are taken to belong together, and change together.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.elements import rounded
from refflow.oracle.case import Case, Input, View

EDGES = (1, 2, 15, 17, 33, 63, 65, 127, 129, 257)
"""Sizes just below and above those of common tiles and vectors."""

MODEST = 256  # Longer dims are cut to this size while another size, a stride or a value is varied.
_GROWTH = 9  # A dim grows to at most this many times its size in the example, or to 33.
_PADDED = "with padded rows"


def sizes_of(case: Case, fixed: Collection[int]) -> list[int]:
    """Returns the sizes that may vary, the largest first."""
    sizes = {size for x in case.inputs.values() for size in x.values.shape}
    return sorted((size for size in sizes if size > 1 and size not in fixed), reverse=True)


def resized(case: Case, sizes: Mapping[int, int], seed: int = 0) -> Case:
    """Returns the call with each dim whose size is a key of `sizes` cut or extended."""
    random = np.random.default_rng(seed)

    def resize(x: Input) -> Input:
        old = x.values
        shape = tuple(sizes.get(size, size) for size in old.shape)
        new = old[np.ix_(*map(np.mod, map(np.arange, shape), old.shape))] if old.ndim else old
        if new.size > old.size and old.dtype.kind == "f" and np.isfinite(old).all():
            new = random.choice(old.ravel(), shape)  # Repeated rows would hide a wrong index.
        if old.dtype.kind in "iu" and old.itemsize >= 4 and old.size:
            # Integers that all lie below one of the sizes may be indices into that dim.
            bounds = [size for size in sizes_of(case, ()) if size / 2 <= old.max() < size]
            if bounds and bounds[-1] in sizes:
                new = np.where(new >= 0, new % sizes[bounds[-1]], new)
        return Input(np.array(new, order="C"), x.dtype)

    return case.with_inputs({x: resize(x) for x in case.inputs.values() if x.base.size})


def cut(case: Case, size: int, new: int) -> Case:
    """Shortens each dim of length `size` to `new`. Each input keeps its kind of strides."""

    def shortened(x: Input) -> Input:
        values = x.values[(*(slice(new if each == size else None) for each in x.values.shape), ...)]
        plain = Input(np.array(values, order="C"), x.dtype)
        if x.view is None:
            return plain
        is_dense = x.view.method == "__getitem__" and x.view.arguments[0][1].step is None
        kind = "transposed" if x.view.method == "permute" else _PADDED if is_dense else "strided"
        return _layouts(plain)[kind]

    return case.with_inputs({x: shortened(x) for x in case.inputs.values()})


def of_sizes(
    example: Case, base: Mapping[int, int], fixed: Collection[int], seed: int
) -> Iterator[Case]:
    """Varies each size in turn. The other sizes are replaced as `base` maps them."""
    for size in sizes_of(example, fixed):
        edges = [edge for edge in EDGES if edge <= max(_GROWTH * size, 33)]
        for new in dict.fromkeys([*edges, size - 1, size + 1]):
            if new != size:
                yield resized(example, {**base, size: new}, seed).but(rule=f"size {size} as {new}")


def of_strides(case: Case) -> Iterator[Case]:
    for name, x in _named(case):
        for rule, stored in _layouts(x).items():
            yield case.with_inputs({x: stored}).but(rule=f"{name} {rule}")


def _named(case: Case) -> Iterator[tuple[str, Input]]:
    for position, x in enumerate(case.inputs.values()):
        if x.base.size and x.base.ndim:
            yield f"input {position}", x


def _layouts(x: Input) -> dict[str, Input]:
    """Returns the same values with other strides. The gaps hold other values, not zeros."""
    values, last = x.base, x.base.ndim - 1
    padded = np.concatenate([values[..., -1:], values, values[..., :2]], -1)
    doubled = np.stack([values, np.flip(values)], -1).reshape(*values.shape[:-1], -1)
    inner = slice(1, 1 + values.shape[-1])
    found = {
        _PADDED: Input(padded, x.dtype, View("__getitem__", ((..., inner),))),
        "strided": Input(doubled, x.dtype, View("__getitem__", ((..., slice(None, None, 2)),))),
    }
    if values.ndim > 1:
        order = (*range(last - 1), last, last - 1)
        found["transposed"] = Input(
            values.transpose(order).copy(), x.dtype, View("permute", (order,))
        )
    return found


def of_values(case: Case, seed: int) -> Iterator[Case]:
    random = np.random.default_rng(seed)
    for name, x in _named(case):
        if x.dtype == "bool":
            found = _masks(x.base.shape, random)
        elif x.base.dtype.kind != "f":
            continue
        elif (lowest := x.base.min()) <= -1e4 and np.isin(x.base, (0, lowest)).all():
            found = ((rule, np.where(m, 0, lowest)) for rule, m in _masks(x.base.shape, random))
        else:
            found = _extremes(x.base.astype(np.float64), dtypes.finfo(dtypes.BY_NAME[x.dtype]).max)
        for rule, values in found:
            changed = Input(np.array(rounded(values, x.dtype), x.base.dtype, order="C"), x.dtype)
            yield case.with_inputs({x: changed}).but(rule=f"{name} {rule}")


def _masks(shape: tuple[int, ...], random: np.random.Generator) -> Iterator[tuple[str, Array]]:
    """Yields each mask and its negation, since a kernel may mask on either True or False."""
    columns = np.broadcast_to(np.arange(shape[-1]), shape)
    first_row = np.ones(shape, bool)
    first_row[(0,) * (len(shape) - 1)] = False
    for rule, mask in (
        ("everywhere", np.ones(shape, bool)),
        ("at random", random.random(shape) < 0.5),
        ("only in its last column", columns == shape[-1] - 1),
        ("only in its first column", columns == 0),
        ("except in its first row", first_row),
    ):
        yield f"true {rule}", mask
        yield f"false {rule}", ~mask


def _extremes(x: Array, largest: float) -> Iterator[tuple[str, Array]]:
    size = float(np.abs(x[np.isfinite(x)]).mean()) if np.isfinite(x).any() else 1.0
    # An input with no positive values, such as the log of a decay, stays that way.
    sign = -1 if (x <= 0).all() else 1
    outlier, zero_row = x.copy(), x.copy()
    outlier.flat[-1], zero_row[(0,) * (x.ndim - 1)] = sign * 100 * size, 0
    ramp = np.linspace(0.1, 4, x.shape[max(x.ndim - 2, 0)]).reshape(-1, *[1] * (x.ndim > 1))
    for rule, values in (
        ("large", x * 64),
        ("small", x / 1024),
        ("with a large offset", x + sign * 128 * size),
        ("growing", x * ramp),
        ("constant", np.full(x.shape, sign * size)),
        ("with an outlier", outlier),
        ("with a row of zeros", zero_row),
    ):
        yield rule, np.where(np.isfinite(values), np.clip(values, -largest, largest), values)
