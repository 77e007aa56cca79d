"""Private helpers of `torch.nn.functional`, which libraries call in their own layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import refflow
from refflow.core.tensor import Tensor, dtypes
from refflow.nn.functional import linear

_REDUCTIONS = "none", "mean", "sum"


def _canonical_mask(
    mask: Tensor | None,
    mask_name: str,
    other_type: Any,
    other_name: str,
    target_type: dtypes.dtype,
    check_other: bool = True,
) -> Tensor | None:
    """Converts a boolean attention mask to one that is added to the scores."""
    if mask is None or mask.is_floating_point():
        return mask
    if mask.dtype is not dtypes.bool:
        raise AssertionError(f"{mask_name} must hold bools or floats, not {mask.dtype}")
    return refflow.zeros_like(mask, dtype=target_type).masked_fill(mask, -math.inf)


def _none_or_dtype(input: Tensor | None) -> dtypes.dtype | None:
    return None if input is None else input.dtype


def _in_projection_packed(
    q: Tensor, k: Tensor, v: Tensor, w: Tensor, b: Tensor | None = None
) -> tuple[Tensor, ...]:
    return tuple(map(linear, (q, k, v), w.chunk(3), [None] * 3 if b is None else b.chunk(3)))


def _verify_batch_size(size: Sequence[int]) -> None:
    if math.prod([size[0], *size[2:]]) == 1:
        raise ValueError(f"training needs more than 1 value for each channel, but got {size}")


def get_enum(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, not {reduction!r}")
    return _REDUCTIONS.index(reduction)


def legacy_get_string(size_average: Any, reduce: Any, emit_warning: bool = True) -> str:
    """Converts the two old flags of a loss, for which None means True, to a reduction."""
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def names() -> dict[str, Any]:
    helpers = _canonical_mask, _in_projection_packed, _none_or_dtype, _verify_batch_size
    found = {f"nn.functional.{each.__name__}": each for each in helpers}
    return found | {f"nn._reduction.{x.__name__}": x for x in (get_enum, legacy_get_string)}
