"""Fourier transforms in the input's own precision: in C, or by SciPy if the signals are long."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from refflow._fast.runtime.message import CKernel
from refflow.core.dispatch.primitive import Primitive, copy
from refflow.core.interop import arrays
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.core.threads import get_num_threads

_WORTH_SHARING = 1 << 15  # SciPy gets several threads for inputs with more elements than this.
_COPY = CKernel("copy")


def _dft(x: Array, inverse: bool, **options: Any) -> Any:
    return (scipy.fft.ifftn if inverse else scipy.fft.fftn)(x, **options)


def _real_dft(x: Array, inverse: bool, **options: Any) -> Any:
    return scipy.fft.rfftn(x, **options)


def _inverse_real_dft(x: Array, inverse: bool, **options: Any) -> Any:
    return scipy.fft.irfftn(x, **options)


_TRANSFORMS: dict[str, Callable[..., Array]] = {
    "dft": _dft,
    "real_dft": _real_dft,
    "inverse_real_dft": _inverse_real_dft,
}


class FourierKernel(CKernel):
    """Runs the transform that is named like the primitive."""

    def __init__(self) -> None:
        super().__init__("by_precision", "fourier", attributes=lambda **given: [*given.values()])

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool = False,
    ) -> bool:
        (result,), (x,), dims = results, operands, attributes["dims"]
        is_wide = dtypes.accumulator(x.dtype) is x.dtype
        if not (is_wide and dims and x.numel()) or x.is_conj() or x.is_neg():
            return False
        if dry_run:
            return True
        scale, inverse = attributes["scale"], attributes.get("inverse", not result.is_complex())
        is_half = primitive.name != "dft"
        given = {"dims": dims, "scale": scale, "inverse": inverse, "is_half": is_half}
        if super().run(primitive, results, operands, given):
            return True
        # SciPy can transform complex numbers in place, which saves an allocation.
        in_place = x.dtype is result.dtype and _COPY.run(copy, results, operands, {})
        # SciPy's output is row-major, so transpose the arrays into the memory order of `result`.
        order = list(reversed(result._desc.memory_order))
        target = arrays.memory_of(result).transpose(order)
        source = target if in_place else arrays.memory_of(x).transpose(order)
        sizes = [attributes.get("size", x.shape[dim]) for dim in dims]
        count = math.prod(sizes)
        unscaled, scaled = ("forward", "backward") if inverse else ("backward", "forward")
        norms = {1 / count: scaled, count**-0.5: "ortho", 1: unscaled}
        found = _TRANSFORMS[primitive.name](
            source,
            inverse,
            s=sizes,
            axes=[order.index(dim) for dim in dims],
            norm=norms.get(scale, unscaled),
            overwrite_x=in_place,
            workers=get_num_threads() if x.numel() > _WORTH_SHARING else 1,
        )
        if scale not in norms:
            with np.errstate(all="ignore"):
                np.multiply(found, scale, out=target)
        elif not np.may_share_memory(found, target):
            target[...] = found
        return True
