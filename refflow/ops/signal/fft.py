"""Discrete Fourier transforms. Integers become floats, and 16-bit floats are refused."""

from __future__ import annotations

import math
from typing import NamedTuple, Unpack

from refflow.core.dispatch.arguments import Ints, Options
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.ops.creation.options import create
from refflow.ops.creation.ranges import arange
from refflow.ops.rules.dims import as_tuple, wrap_dims
from refflow.ops.rules.operands import FLOATS, as_floating, require, require_real
from refflow.ops.shape.flipping import roll
from refflow.ops.signal.fft_primitives import from_real, resized, to_real, transform


class _Signal(NamedTuple):
    """An input, the dims to transform, and their sizes in the time domain."""

    x: Tensor
    dims: Shape
    sizes: Shape
    norm: str | None

    def scale(self, inverse: bool) -> float:
        """Returns the scale. `norm` names the direction that divides by `n`, or "ortho" by √n."""
        if self.norm not in (None, "backward", "forward", "ortho"):
            raise RuntimeError(f"norm must be 'backward', 'forward' or 'ortho', not {self.norm!r}")
        if self.norm == "ortho":
            return 1 / math.sqrt(math.prod(self.sizes))
        return 1 / math.prod(self.sizes) if inverse != (self.norm == "forward") else 1.0


def _signal(
    input: Tensor, s: Ints | None, dim: Ints | None, norm: str | None, is_half: bool = False
) -> _Signal:
    """Truncates or pads `input`. With `is_half`, its last transformed dim holds half a spectrum."""
    x = as_floating(input)
    if dtypes.accumulator(x.dtype) is not x.dtype:
        raise RuntimeError(f"the dtype {x.dtype.name} is not supported; use a wider one")
    dims = _dims(x, s, dim)
    own = [x.shape[dim] for dim in dims]
    if is_half and dims:
        own[-1] = 2 * (own[-1] - 1)
    asked = own if s is None else as_tuple(s)
    sizes = tuple(size if n == -1 else n for n, size in zip(asked, own, strict=True))
    if any(size < 1 for size in sizes):
        raise RuntimeError(f"each dim needs at least 1 data point, but the sizes are {sizes}")
    for each, size in zip(dims, sizes, strict=True):
        x = resized(x, each, size // 2 + 1 if is_half and each == dims[-1] else size)
    return _Signal(x, dims, sizes, norm)


def _dims(x: Tensor, s: Ints | None, dim: Ints | None) -> Shape:
    if dim is None:
        wanted = x.ndim if s is None else len(as_tuple(s))
        if wanted > x.ndim:
            raise RuntimeError(f"s has {wanted} sizes, but input has only {x.ndim} dims")
        return tuple(range(x.ndim - wanted, x.ndim))
    if as_tuple(dim) and not x.ndim:
        raise IndexError(f"dim {dim} is out of range for a 0-d input")
    dims = wrap_dims(dim, x)
    if s is not None and len(as_tuple(s)) != len(dims):
        raise RuntimeError(f"s {s} and dim {dim} must have the same length")
    return dims


def _row(
    input: Tensor, n: int | None, dim: int, norm: str | None, is_half: bool = False
) -> _Signal:
    if n is not None and n < 1:
        raise RuntimeError(f"needs at least 1 data point, but n is {n}")
    return _signal(input, n, dim, norm, is_half)


def _complex(signal: _Signal, inverse: bool) -> Tensor:
    scale = signal.scale(inverse)
    if not signal.dims:
        return signal.x.to(signal.x.dtype.to_complex(), copy=True)
    # The cast decides the result's strides for an expanded input, and only with several dims.
    x = signal.x.to(signal.x.dtype.to_complex()) if len(signal.dims) > 1 else signal.x
    return transform(x, signal.dims, scale, inverse)


def _halved_dim(signal: _Signal) -> int:
    if not signal.dims:
        raise RuntimeError("must transform at least one dim")
    return signal.dims[-1]


def _from_real(signal: _Signal, inverse: bool) -> Tensor:
    x, last, scale = signal.x, _halved_dim(signal), signal.scale(inverse)
    require_real(x)
    if not inverse:
        return from_real(x, signal.dims, scale)
    # For real input, the conjugate is the inverse transform.
    half = from_real(x, (last,), scale).conj()
    return transform(half, signal.dims[:-1], 1.0, inverse) if signal.dims[:-1] else half


def _to_real(signal: _Signal, inverse: bool) -> Tensor:
    x, last = signal.x.to(signal.x.dtype.to_complex()), _halved_dim(signal)
    if signal.dims[:-1]:
        x = transform(x, signal.dims[:-1], 1.0, inverse)
    return to_real(x if inverse else x.conj(), last, signal.sizes[-1], signal.scale(inverse))


@op("fft.", out=True)
def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the discrete Fourier transform `Σ x[j] · exp(-2πi · jk / n)` along `dim`.

    The input is first truncated or padded with zeros to `n` elements.
    """
    return _complex(_row(input, n, dim, norm), inverse=False)


@op("fft.", out=True)
def fft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `fftn`, by default over the last two dims."""
    return fftn(input, s, dim, norm)


@op("fft.", out=True)
def fftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `fft` over several dims: by default all, or the last `len(s)`."""
    return _complex(_signal(input, s, dim, norm), inverse=False)


@op("fft.", out=True)
def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the inverse of `fft`. By default this is the direction that divides by `n`."""
    return _complex(_row(input, n, dim, norm), inverse=True)


@op("fft.", out=True)
def ifft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `ifftn`, by default over the last two dims."""
    return ifftn(input, s, dim, norm)


@op("fft.", out=True)
def ifftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `ifft` over several dims: by default all, or the last `len(s)`."""
    return _complex(_signal(input, s, dim, norm), inverse=True)


@op("fft.", out=True)
def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the first `n // 2 + 1` frequencies of a real signal.

    The others are their conjugates.
    """
    return _from_real(_row(input, n, dim, norm), inverse=False)


@op("fft.", out=True)
def rfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `rfftn`, by default over the last two dims."""
    return rfftn(input, s, dim, norm)


@op("fft.", out=True)
def rfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `rfft` over several dims: by default all, or the last `len(s)`.

    Only the last is halved.
    """
    return _from_real(_signal(input, s, dim, norm), inverse=False)


@op("fft.", out=True)
def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the inverse of `rfft`. `n` is even by default, so an odd length must be given."""
    return _to_real(_row(input, n, dim, norm, is_half=True), inverse=True)


@op("fft.", out=True)
def irfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `irfftn`, by default over the last two dims."""
    return irfftn(input, s, dim, norm)


@op("fft.", out=True)
def irfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `irfft` over several dims: by default all, or the last `len(s)`.

    Only the last is halved.
    """
    return _to_real(_signal(input, s, dim, norm, is_half=True), inverse=True)


@op("fft.", out=True)
def hfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the real `fft` of a Hermitian-symmetric signal, from its first half."""
    return _to_real(_row(input, n, dim, norm, is_half=True), inverse=False)


@op("fft.", out=True)
def hfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `hfftn`, by default over the last two dims."""
    return hfftn(input, s, dim, norm)


@op("fft.", out=True)
def hfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `hfft` over several dims: by default all, or the last `len(s)`.

    Only the last is halved.
    """
    return _to_real(_signal(input, s, dim, norm, is_half=True), inverse=False)


@op("fft.", out=True)
def ihfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """Computes the inverse of `hfft`, which is the first half of `ifft` of a real signal."""
    return _from_real(_row(input, n, dim, norm), inverse=True)


@op("fft.", out=True)
def ihfft2(
    input: Tensor, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None
) -> Tensor:
    """Computes `ihfftn`, by default over the last two dims."""
    return ihfftn(input, s, dim, norm)


@op("fft.", out=True)
def ihfftn(
    input: Tensor, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None
) -> Tensor:
    """Computes `ihfft` over several dims: by default all, or the last `len(s)`.

    Only the last is halved.
    """
    return _from_real(_signal(input, s, dim, norm), inverse=True)


def _frequencies(n: int, d: float, options: Options, is_half: bool) -> Tensor:
    if n < 0:
        raise RuntimeError(f"n must not be negative, but is {n}")
    size = n // 2 + 1 if is_half else n

    def fill(meta: TensorMeta) -> Tensor:
        if not meta.dtype.is_inexact:
            raise RuntimeError(f"dtype must be a floating-point one, not {meta.dtype.name}")
        require(meta.dtype, FLOATS, "a result")
        k = arange(size, dtype=dtypes.float64, device=meta.device)
        cycles = k if is_half else k.where(2 * k < n, k - n)
        return copy(meta, cycles / (n * d))

    return create(options, [size], fill)


@op("fft.", out=True)
def fftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """Returns the frequency of each result of `fft`, for `n` samples `d` apart.

    The negative frequencies come last.
    """
    return _frequencies(n, d, options, is_half=False)


@op("fft.", out=True)
def rfftfreq(n: int, d: float = 1.0, **options: Unpack[Options]) -> Tensor:
    """Returns the frequency of each result of `rfft`. None is negative."""
    return _frequencies(n, d, options, is_half=True)


def _rolled_by_half(x: Tensor, dim: Ints | None, direction: int) -> Tensor:
    dims = tuple(range(x.ndim)) if dim is None else as_tuple(dim)
    if not dims:
        raise RuntimeError(f"there is no dim to shift: dim is {dim} and the shape {tuple(x.shape)}")
    return roll(x, [direction * (x.size(each) // 2) for each in dims], dims)


@op("fft.")
def fftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Puts the frequencies in ascending order, with 0 in the middle."""
    return _rolled_by_half(input, dim, 1)


@op("fft.")
def ifftshift(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Undoes `fftshift`, from which it differs for odd sizes."""
    return _rolled_by_half(input, dim, -1)
