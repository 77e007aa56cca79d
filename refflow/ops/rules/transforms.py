"""Questions that an op's body must ask differently under `vmap` and forward mode."""

from __future__ import annotations

from refflow.core.dispatch.primitive_modes import function_transforms
from refflow.core.tensor import Tensor

_SMALL = 1 << 14


def any_true(mask: Tensor) -> bool:
    """Whether any element is true, in any sample of a `vmap`. A `meta` tensor has no true ones."""
    for mode in function_transforms():
        mask = mode.all_samples(mask)
    return not mask.is_meta and bool(mask.any())


def all_true(mask: Tensor) -> bool:
    """Whether every element is true, in every sample of a `vmap`. For a `meta` tensor it is."""
    for mode in function_transforms():
        mask = mode.all_samples(mask)
    return mask.is_meta or bool(mask.all())


def may_be_differentiated(x: Tensor) -> bool:
    """Like `requires_grad`, which does not show a tangent or a history outside `vmap`."""
    return x.requires_grad or (x.dtype.is_inexact and bool(function_transforms()))


def all_between(x: Tensor, low: float, high: float) -> bool:
    """Whether `all_true((x >= low) & (x <= high))`. For a large `x` it makes no masks."""
    least, most = x.detach().aminmax() if x._desc.numel > _SMALL else (x, x)
    return all_true((least >= low) & (most <= high))
