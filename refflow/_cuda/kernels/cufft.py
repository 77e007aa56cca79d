"""Fourier transforms over up to three dims, through cuFFT."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.procedures import Procedure
from refflow._cuda.runtime import driver, libraries
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.signal.fft_primitives import _dft, _inverse_real_dft, _real_dft, resized

MOST_DIMS, PLANS_KEPT = 3, 256
FORWARD, INVERSE = -1, 1
# `cudaDataType`
DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.complex64: 4, dtypes.complex128: 5}


class Cufft(libraries.Library):
    title, module = "cuFFT", "nvmath.bindings.cufft"


library = Cufft()


class Transform(libraries.Plan):
    """A batch of transforms of contiguous arrays. `sizes` are those of the signal."""

    def __init__(
        self, sizes: Shape, batch: int, source: dtypes.dtype, target: dtypes.dtype, direction: int
    ) -> None:
        super().__init__()
        self.library, self.sizes, self.batch, self.direction = library, sizes, batch, direction
        self.types = [DATA_TYPES[each] for each in (source, target, source.to_complex())]

    def prepare(self, pointers: list[int]) -> int:
        api, (source, target, computed) = self.library.api, self.types
        self.plan = api.create()
        weakref.finalize(self, api.destroy, self.plan).atexit = False
        api.set_auto_allocation(self.plan, 0)
        unpadded = 0, 1, 0  # Without a list of padded sizes, the stride and distance are ignored.
        signal = len(self.sizes), list(self.sizes), *unpadded, source, *unpadded, target
        return int(api.xt_make_plan_many(self.plan, *signal, self.batch, computed))

    def execute(self, pointers: list[int], workspace: int) -> None:
        api = self.library.api
        api.set_stream(self.plan, driver.gpu().stream)
        if workspace:
            api.set_work_area(self.plan, workspace)
        api.xt_exec(self.plan, pointers[1], pointers[0], self.direction)


@lru_cache(PLANS_KEPT)
def _plan(owner: Cufft, on: driver.Gpu, *description: Any) -> Transform:
    """Making a plan takes milliseconds, and each holds memory on its GPU."""
    return Transform(*description)


def _transformed(
    x: Tensor, dims: Shape, scale: float, dtype: dtypes.dtype, last: int, direction: int
) -> Tensor:
    """Returns a transform that has `dtype`, and the size `last` in the last of `dims`."""
    ends = tuple(range(x.ndim - len(dims), x.ndim))
    moved = x.movedim(dims, ends)
    # cuFFT needs an aligned start, and may overwrite the input of a transform to real numbers.
    if not dtype.is_complex or not moved.is_contiguous() or x.is_conj() or x.storage_offset():
        moved = x.new_empty(moved.shape).copy_(moved)
    y = x.new_empty(*moved.shape[:-1], last, dtype=dtype)
    if not dtype.is_complex:  # These are ignored by the reference, and must be 0 for cuFFT.
        moved.imag[..., :: last // 2 if last % 2 == 0 else last] = 0
    sizes = tuple((moved if dtype.is_complex else y).shape[ends[0] :])
    batch, on = y.shape[: ends[0]].numel(), driver.gpu_of(x.device)
    _plan(library, on, sizes, batch, x.dtype, dtype, direction)(y, moved)
    if scale != 1:
        y.view(dtype.to_real()).mul_(scale)
    return y.movedim(ends, dims)


def dft(x: Tensor, *, dims: Shape, scale: float, inverse: bool) -> Tensor:
    x = x.to(x.dtype.to_complex())
    return _transformed(x, dims, scale, x.dtype, x.shape[dims[-1]], INVERSE if inverse else FORWARD)


def real_dft(x: Tensor, *, dims: Shape, scale: float) -> Tensor:
    return _transformed(x, dims, scale, x.dtype.to_complex(), x.shape[dims[-1]] // 2 + 1, FORWARD)


def inverse_real_dft(x: Tensor, *, dims: Shape, size: int, scale: float) -> Tensor:
    x = resized(x.to(x.dtype.to_complex()), dims[0], size // 2 + 1)
    return _transformed(x, dims, scale, x.dtype.to_real(), size, INVERSE)


def _takes(call: Call) -> bool:
    (x,), dims = call.inputs, call.attributes["dims"]
    is_supported = x.dtype in DATA_TYPES and 0 < len(dims) <= MOST_DIMS and x.numel > 0
    return is_supported and all(x.shape[dim] > 1 for dim in dims)


def _examples(dtype: dtypes.dtype) -> list[Array]:
    real, imag = np.random.default_rng(0).integers(-9, 9, (2, 3, 6, 5))
    return [real + 1j * imag if dtype.is_complex else real.astype(float)]


def _register(primitive: Primitive, compute: Callable[..., Tensor], **attributes: Any) -> None:
    procedure = Procedure(lambda: library, primitive, compute, _takes, _examples, attributes)
    backend.implements(primitive)(procedure)


_register(_dft, dft, dims=(1, 2), scale=0.5, inverse=True)
_register(_real_dft, real_dft, dims=(1, 2), scale=0.5)
_register(_inverse_real_dft, inverse_real_dft, dims=(2,), size=8, scale=0.5)
