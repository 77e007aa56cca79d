"""Conjugates, and the parts of complex numbers, all as views."""

from __future__ import annotations

from typing import Any

from refflow.core import dtypes
from refflow.core.layout import Layout
from refflow.core.op import op
from refflow.core.primitive import view
from refflow.core.tensor import Tensor
from refflow.ops.rules.layouts import (
    CONTIGUOUS,
)


@op(method=True)
def conj(input: Tensor) -> Tensor:
    """The conjugate, as a view that sets a bit and leaves the work to whoever reads it."""
    return _conj(input) if input.is_complex() else input


@view(x=lambda grad: grad.conj())
def _conj(x: Layout) -> Layout:
    return x.but(conj=not x.conj)


@op(method=True)
def resolve_conj(input: Tensor) -> Tensor:
    """A tensor whose memory holds its values: a copy if the `conj` bit is set."""
    return input.clone() if input.is_conj() else input


@op(method=True)
def resolve_neg(input: Tensor) -> Tensor:
    """As `resolve_conj`, for the `neg` bit, which the imaginary part of a conjugate has."""
    return input.clone() if input.is_neg() else input


@op(attribute=True)
def real(input: Tensor) -> Tensor:
    """The real part. A real tensor is its own."""
    return _real(input) if input.is_complex() else input


def _parts(x: Layout, **changes: Any) -> Layout:
    """A complex layout, counted in real numbers."""
    strides = tuple(2 * stride for stride in x.strides)
    return x.but(dtype=x.dtype.to_real(), strides=strides, conj=False, **changes)


@view(x=lambda grad: grad)
def _real(x: Layout) -> Layout:
    return _parts(x)


@op(attribute=True)
def imag(input: Tensor) -> Tensor:
    """The imaginary part, which only a complex tensor has."""
    return _imag(_complex(input))


def _imag_gradient(grad: Tensor, x_layout: Layout) -> Tensor:
    whole = grad.new_zeros(x_layout.shape, dtype=x_layout.dtype)
    whole.imag.copy_(grad)
    return whole


@view(x=_imag_gradient)
def _imag(x: Layout) -> tuple[Layout, int]:
    return _parts(x, neg=x.neg != x.conj), 1


def _complex(x: Tensor) -> Tensor:
    if not x.is_complex():
        raise RuntimeError(f"input must be complex, not {x.dtype.name}")
    return x


@op()
def view_as_real(input: Tensor) -> Tensor:
    """The two parts of each number along a new last dim."""
    if input.is_conj():
        raise RuntimeError("input has its conj bit set; call resolve_conj() first")
    return _as_real(_complex(input))


def _as_real_gradient(grad: Tensor) -> Tensor:
    return view_as_complex(grad.clone(memory_format=CONTIGUOUS))


@view(x=_as_real_gradient)
def _as_real(x: Layout) -> Layout:
    return _parts(x).restrided((*x.shape, 2), (*_parts(x).strides, 1))


@op()
def view_as_complex(input: Tensor) -> Tensor:
    """The inverse of `view_as_real`, for pairs that lie in memory as complex numbers do."""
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
def _as_complex(x: Layout) -> Layout:
    strides = tuple(stride // 2 for stride in x.strides[:-1])
    return x.but(dtype=x.dtype.to_complex(), shape=x.shape[:-1], strides=strides)
