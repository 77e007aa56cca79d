"""The three discrete Fourier transforms that all of `refflow.fft` is built on.

Each multiplies its sum by `scale`. They are linear, but their weights cancel, so the error of a
result depends on the size of the whole signal. That is why their rounding class is `REDUCTION` and
not `SUM`.
"""

from __future__ import annotations

from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.ops.rules.dims import replace_dim


def _result(x: Tensor, shape: Shape, dtype: dtypes.dtype, dims: Shape, is_half: bool) -> TensorMeta:
    """Describes a result with the transformed dims innermost, and a halved one last of all."""
    others = [dim for dim in range(x.ndim) if dim not in dims]
    whole, halved = (dims[:-1], dims[-1:]) if is_half else (dims, ())
    nested = [sorted(each, key=lambda dim: -x.stride(dim)) for each in (others, whole)]
    return dense(shape, dtype, x.device, [*nested[0], *nested[1], *halved][::-1])


def resized(x: Tensor, dim: int, size: int) -> Tensor:
    """Truncates `x`, or pads it with zeros, at the end of `dim`."""
    if size <= x.shape[dim]:
        return x.narrow(dim, 0, size)
    padded = x.new_zeros(replace_dim(x.shape, dim, size))
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    return padded


def transform(x: Tensor, dims: Shape, scale: float, inverse: bool) -> Tensor:
    """Computes `Σ x[j] · exp(∓2πi · jk / n)` along each of `dims`, with + for the inverse."""
    meta = _result(x, x.shape, x.dtype.to_complex(), dims, is_half=False)
    return _dft(meta, x, dims=dims, scale=scale, inverse=inverse)


@primitive(
    Rounding.REDUCTION,
    x=lambda grad, dims, scale, inverse: transform(grad, dims, scale, not inverse),
)
def _dft(x: Array, *, dims: Shape, scale: float, inverse: bool) -> Array:
    if inverse:
        return scale * scipy.fft.ifftn(x, axes=dims, norm="forward")
    return scale * scipy.fft.fftn(x, axes=dims)


def from_real(x: Tensor, dims: Shape, scale: float) -> Tensor:
    """Transforms real input, and drops the redundant half of the last dim."""
    shape = replace_dim(x.shape, dims[-1], x.shape[dims[-1]] // 2 + 1)
    meta = _result(x, shape, x.dtype.to_complex(), dims, is_half=True)
    return _real_dft(meta, x, dims=dims, scale=scale)


def _real_dft_gradient(grad: Tensor, x_meta: TensorMeta, dims: Shape, scale: float) -> Tensor:
    whole = resized(grad, dims[-1], x_meta.shape[dims[-1]])
    return transform(whole, dims, scale, inverse=True).real


@primitive(Rounding.REDUCTION, x=_real_dft_gradient)
def _real_dft(x: Array, *, dims: Shape, scale: float) -> Array:
    return scale * scipy.fft.rfftn(x, axes=dims)


def to_real(x: Tensor, dim: int, size: int, scale: float) -> Tensor:
    """Computes `size` real numbers from the first half of their spectrum."""
    meta = _result(x, replace_dim(x.shape, dim, size), x.dtype.to_real(), (dim,), is_half=True)
    return _inverse_real_dft(meta, x, dims=(dim,), size=size, scale=scale)


def _inverse_real_dft_gradient(grad: Tensor, dims: Shape, size: int, scale: float) -> Tensor:
    spectrum = from_real(grad, dims, scale)
    if size > 2:  # Each bin except the first and the middle one also stands for its mirror image.
        spectrum.narrow(dims[0], 1, (size - 1) // 2).mul_(2)
    return spectrum


@primitive(Rounding.REDUCTION, x=_inverse_real_dft_gradient)
def _inverse_real_dft(x: Array, *, dims: Shape, size: int, scale: float) -> Array:
    return scale * scipy.fft.irfft(x, size, dims[0], norm="forward")
