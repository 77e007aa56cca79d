"""Ops that conjugate complex numbers, take them apart, and build them from parts."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Rounding, copy, primitive, view
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import as_floating, same_dtype
from refflow.ops.rules.result_meta import CONTIGUOUS, elementwise
from refflow.ops.shape.views import piecewise_linear


@op(method=True)
def conj(input: Tensor) -> Tensor:
    """Returns the complex conjugate as a view.

    The view only sets the `conj` bit, and the ops that read it negate the imaginary parts.
    """
    return _conj(input) if input.is_complex() else input


@view(x=lambda grad: grad.conj())
def _conj(x: TensorMeta) -> TensorMeta:
    return x.replace(conj=not x.conj)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["conj_physical_"])
def conj_physical(input: Tensor) -> Tensor:
    """Computes the complex conjugate in new memory. A real tensor is returned as it is."""
    return copy(elementwise(input), input.conj()) if input.is_complex() else input


@op(method=True)
def resolve_conj(input: Tensor) -> Tensor:
    """Returns a copy without the `conj` bit if that bit is set, and otherwise `input` itself."""
    return input.clone() if input.is_conj() else input


@op(method=True)
def resolve_neg(input: Tensor) -> Tensor:
    """Returns a copy without the `neg` bit if that bit is set, and otherwise `input` itself.

    The imaginary part of a conjugate view has this bit.
    """
    return input.clone() if input.is_neg() else input


@op(attribute=True)
def real(input: Tensor) -> Tensor:
    """Returns the real part as a view. A real tensor is returned as it is."""
    return _real(input) if input.is_complex() else input


def _real_meta(x: TensorMeta, **changes: Any) -> TensorMeta:
    """Returns a complex tensor's metadata with the dtype and strides of its real parts."""
    strides = tuple(2 * stride for stride in x.strides)
    return x.replace(dtype=x.dtype.to_real(), strides=strides, conj=False, **changes)


@view(x=lambda grad: grad)
def _real(x: TensorMeta) -> TensorMeta:
    return _real_meta(x)


@op(attribute=True)
def imag(input: Tensor) -> Tensor:
    """Returns the imaginary part as a view. Real input raises an error."""
    return _imag(_require_complex(input))


def _imag_gradient(grad: Tensor, x_meta: TensorMeta) -> Tensor:
    whole = grad.new_zeros(x_meta.shape, dtype=x_meta.dtype)
    whole.imag.copy_(grad)
    return whole


@view(x=_imag_gradient)
def _imag(x: TensorMeta) -> tuple[TensorMeta, int]:
    return _real_meta(x, neg=x.neg != x.conj), 1


def _require_complex(x: Tensor) -> Tensor:
    if not x.is_complex():
        raise RuntimeError(f"input must be complex, not {x.dtype.name}")
    return x


@op()
def view_as_real(input: Tensor) -> Tensor:
    """Views a complex tensor as real, with the two parts of each number in a new last dim."""
    if input.is_conj():
        raise RuntimeError("input has its conj bit set; call resolve_conj() first")
    return _as_real(_require_complex(input))


def _as_real_gradient(grad: Tensor) -> Tensor:
    return view_as_complex(grad.clone(memory_format=CONTIGUOUS))


@view(x=_as_real_gradient)
def _as_real(x: TensorMeta) -> TensorMeta:
    return _real_meta(x).restrided((*x.shape, 2), (*_real_meta(x).strides, 1))


@op()
def view_as_complex(input: Tensor) -> Tensor:
    """Views pairs of floats in the last dim as complex numbers, which undoes `view_as_real`."""
    if input.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
        raise RuntimeError(f"input must be float16, float32 or float64, not {input.dtype.name}")
    outer = zip(input.shape[:-1], input.stride(), strict=False)
    steps = [input.storage_offset(), *(stride for size, stride in outer if size != 1)]
    if input.shape[-1:] != (2,) or input.stride(-1) != 1 or any(step % 2 for step in steps):
        raise RuntimeError(
            "input needs a last dim of size 2 and stride 1, and otherwise even strides and offset; "
            f"it has shape {tuple(input.shape)}, strides {input.stride()} and offset {steps[0]}"
        )
    return _as_complex(input)


@view(x=lambda grad: view_as_real(grad.resolve_conj()))
def _as_complex(x: TensorMeta) -> TensorMeta:
    strides = tuple(stride // 2 for stride in x.strides[:-1])
    return x.replace(dtype=x.dtype.to_complex(), shape=x.shape[:-1], strides=strides)


@op(method=True, out=True)
def angle(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the phase angle, from -π to π.

    It is π for a negative real number, and 0 for any other.
    """
    x = as_floating(input)
    return _angle(elementwise(x, dtype=x.dtype.to_real(), out=out), x)


def _angle_gradient(grad: Tensor, x: Tensor) -> Tensor:
    if not x.is_complex():
        return grad.new_zeros(grad.shape)
    return (grad * 1j / x.where(x != 0, 1).conj()).where(x != 0, 0)


@primitive(Rounding.POINTWISE, x=_angle_gradient)
def _angle(x: Array) -> Array:
    return np.angle(x if x.dtype.kind == "c" else x + 0.0)  # Adding 0.0 turns -0 into +0.


@op(out=True)
def complex(real: Tensor, imag: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Builds `real + imag · i` from two float tensors of the same dtype.

    An infinite part does not affect the other part.
    """
    dtype = _dtype_of_pair(real=real, imag=imag)
    return _from_parts(elementwise(real, imag, dtype=dtype, out=out), real, imag)


def _dtype_of_pair(**parts: Tensor) -> dtypes.dtype:
    for name, part in parts.items():
        if part.dtype not in (dtypes.float16, dtypes.float32, dtypes.float64):
            raise RuntimeError(f"{name} must be float16, float32 or float64, not {part.dtype.name}")
    same_dtype(**parts)
    return part.dtype.to_complex()


@primitive(Rounding.SELECTION, real=lambda grad: grad.real, imag=lambda grad: grad.imag)
def _from_parts(real: Array, imag: Array) -> Array:
    pairs = np.stack(np.broadcast_arrays(real, imag), -1)
    return np.ascontiguousarray(pairs).view(np.result_type(pairs, np.complex64))[..., 0]


@op(out=True)
def polar(abs: Tensor, angle: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Builds `abs · (cos(angle) + sin(angle) · i)` from two float tensors of the same dtype."""
    dtype = _dtype_of_pair(abs=abs, angle=angle)
    if dtype is dtypes.complex32:
        raise NotImplementedError("not implemented for abs and angle of dtype float16")
    abs = piecewise_linear(abs)
    return _from_parts(
        elementwise(abs, angle, dtype=dtype, out=out), abs * angle.cos(), abs * angle.sin()
    )
