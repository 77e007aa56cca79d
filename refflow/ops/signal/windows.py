"""Windows that taper a signal. They are computed in float64, and one of length 1 is [1].

A periodic window is the symmetric one that is one sample longer, without its last sample.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Unpack

from refflow.core.dispatch.arguments import Options, convert
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.creation.options import create
from refflow.ops.creation.ranges import arange
from refflow.ops.pointwise.bessel import i0e
from refflow.ops.rules.operands import FLOATS, require

_Profile = Callable[[Tensor, int], Tensor]
"""Computes a window from the sample indices and the last index of the symmetric window."""

_HANN, _BLACKMAN = (0.5, 0.5), (0.42, 0.5, 0.08)
_NUTTALL = (0.3635819, 0.4891775, 0.1365995, 0.0106411)


def _cosines(weights: Sequence[float]) -> _Profile:
    def profile(k: Tensor, last: int) -> Tensor:
        angle = 2 * math.pi / max(last, 1) * k
        terms = ((-1) ** i * weight * (i * angle).cos() for i, weight in enumerate(weights))
        return sum(terms, k.new_zeros(())).where(k + last > 0, 1)

    return profile


def _triangle(k: Tensor, last: int) -> Tensor:
    return 1 - (2 * k - last).abs() / max(last, 1)


def _kaiser(beta: float) -> _Profile:
    def profile(k: Tensor, last: int) -> Tensor:
        peak = k.new_full((), abs(beta))
        x = (peak * (k * (last - k)).sqrt() * (2 / max(last, 1))).where(k + last > 0, peak)
        return i0e(x) / i0e(peak) * (x - peak).exp()  # I₀ itself would overflow for a large beta.

    return profile


def _sampled(profile: _Profile, length: int, symmetric: bool, options: Options) -> Tensor:
    def fill(layout: TensorMeta) -> Tensor:
        k = arange(length, dtype=dtypes.float64, device=layout.device)
        is_single = 1 // max(length, 1)  # This is no branch, so an exported length can vary.
        return copy(layout, profile(k, length - (1 if symmetric else is_single)))

    return create(options, [length], fill)


def _spectral(profile: _Profile, window_length: int, periodic: bool, options: Options) -> Tensor:
    """Builds one of the top-level windows, which are periodic by default."""
    dtype = options.get("dtype") or get_default_dtype()
    if not dtype.is_inexact:
        raise RuntimeError(f"dtype must be a floating-point one, not {dtype.name}")
    if window_length < 0:
        raise RuntimeError(f"window_length must not be negative, but is {window_length}")
    require(dtype, FLOATS, "a window")
    return _sampled(profile, window_length, not periodic, options)


@op()
def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """Returns the Hann window `0.5 - 0.5 cos θ`, for θ from 0 to 2π."""
    return _spectral(_cosines(_HANN), window_length, periodic, options)


@op()
def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """Returns the Hamming window `alpha - beta · cos θ`, for θ from 0 to 2π."""
    return _spectral(_cosines([alpha, beta]), window_length, periodic, options)


@op()
def blackman_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """Returns the Blackman window `0.42 - 0.5 cos θ + 0.08 cos 2θ`, for θ from 0 to 2π."""
    return _spectral(_cosines(_BLACKMAN), window_length, periodic, options)


@op()
def bartlett_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """Returns the Bartlett window, a triangle from 0 to 1 and back."""
    return _spectral(_triangle, window_length, periodic, options)


@op()
def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]
) -> Tensor:
    """Returns the Kaiser window `I₀(beta · √(1 - r²)) / I₀(beta)`, for r from -1 to 1."""
    return _spectral(_kaiser(beta), window_length, periodic, options)


def _window(
    profile: _Profile,
    M: int,
    sym: bool,
    dtype: dtypes.dtype | None,
    layout: Any,
    device: Device | None,
    requires_grad: bool,
) -> Tensor:
    """Builds one of `signal.windows`, which are symmetric by default."""
    if M < 0:
        raise ValueError(f"M must not be negative, but is {M}")
    if (dtype := dtype or get_default_dtype()) not in (dtypes.float32, dtypes.float64):
        raise ValueError(f"dtype must be float32 or float64, not {dtype.name}")
    layout = convert("layout", layout, "layout | None")
    options = Options(dtype=dtype, layout=layout, device=device, requires_grad=requires_grad)
    return _sampled(profile, M, sym, options)


@op("signal.windows.")
def hann(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Hann window `0.5 - 0.5 cos θ`, for θ from 0 to 2π."""
    return _window(_cosines(_HANN), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def hamming(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Hamming window `0.54 - 0.46 cos θ`, for θ from 0 to 2π."""
    return _window(_cosines([0.54, 0.46]), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def general_hamming(
    M: int,
    *,
    alpha: float = 0.54,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the window `alpha - (1 - alpha) cos θ`, for θ from 0 to 2π."""
    return _window(_cosines([alpha, 1 - alpha]), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def blackman(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Blackman window `0.42 - 0.5 cos θ + 0.08 cos 2θ`, for θ from 0 to 2π."""
    return _window(_cosines(_BLACKMAN), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def nuttall(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Nuttall window, the sum of four cosines with the lowest side lobes."""
    return _window(_cosines(_NUTTALL), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def general_cosine(
    M: int,
    *,
    a: Any,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the window `a[0] - a[1] cos θ + a[2] cos 2θ - ...`, for θ from 0 to 2π."""
    weights = convert("a", list(a) if isinstance(a, Iterable) else a, "Sequence[float]")
    if not weights and M > 1:
        raise ValueError("a must hold at least one coefficient")
    return _window(_cosines(weights), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def bartlett(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Bartlett window, a triangle from 0 to 1 and back."""
    return _window(_triangle, M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def kaiser(
    M: int,
    *,
    beta: float = 12.0,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the Kaiser window `I₀(beta · √(1 - r²)) / I₀(beta)`, for r from -1 to 1."""
    if beta < 0:
        raise ValueError(f"beta must not be negative, but is {beta}")
    return _window(_kaiser(beta), M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def cosine(
    M: int,
    *,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the sine window `sin(π (k + ½) / M)`."""

    def profile(k: Tensor, last: int) -> Tensor:
        return (math.pi / max(last + 1, 1) * (k + 0.5)).sin()

    return _window(profile, M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def gaussian(
    M: int,
    *,
    std: float = 1.0,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns a Gaussian window with a peak of 1 and a standard deviation of `std` samples."""
    if std <= 0:
        raise ValueError(f"std must be positive, not {std}")

    def profile(k: Tensor, last: int) -> Tensor:
        return (-((k - last / 2) / std).square() / 2).exp()

    return _window(profile, M, sym, dtype, layout, device, requires_grad)


@op("signal.windows.")
def exponential(
    M: int,
    *,
    center: float | None = None,
    tau: float = 1.0,
    sym: bool = True,
    dtype: dtypes.dtype | None = None,
    layout: Any = None,
    device: Device | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """Returns the window `exp(-|k - center| / tau)`. `center` may be set only with `sym=False`."""
    if tau <= 0:
        raise ValueError(f"tau must be positive, not {tau}")
    if sym and center is not None:
        raise ValueError(f"center must be None for a symmetric window, not {center}")

    def profile(k: Tensor, last: int) -> Tensor:
        return (-(k - (last / 2 if center is None else center)).abs() / tau).exp()

    return _window(profile, M, sym, dtype, layout, device, requires_grad)
