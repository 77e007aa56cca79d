"""Fallbacks for calls that no C kernel accepts directly, tried before the plain reference."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import numpy as np

from refflow._fast.kernels.formulas import FORMULAS
from refflow._fast.runtime.message import CKernel
from refflow.core.dispatch import reference
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.call import Call, describe, flatten
from refflow.core.dispatch.primitive import Rounding, copy, formula_kernel
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.core.threads import get_num_threads
from refflow.ops.nn.convolution import _convolution, _convolution_input, _convolution_weight
from refflow.ops.pointwise.arithmetic import _add, _sub
from refflow.ops.random.distributions import _unit_draws
from refflow.ops.random.uniform_and_normal import NORMAL_BLOCK, _normal, normal_blocks
from refflow.ops.rules.blocks import blocks

if TYPE_CHECKING:
    from refflow._fast.runtime.fast_backend import Fast

_NEGATE = CKernel("pointwise", "pointwise_neg")
_BLOCK = 1 << 14  # The elements of a block, whose temporaries then stay in the cache.


_CONVOLUTIONS = (_convolution, _convolution_input, _convolution_weight)


def find(backend: Fast, call: Call) -> Kernel | None:
    """Returns a kernel for a call that C has declined, or None to leave it to the reference."""
    dtype = call.results[0].dtype
    is_unusual = any(x.dtype.is_narrow or not x.numel for x in call.metas)
    if is_unusual or call.mutated or any(map(_has_bit, call.results)):
        return None
    if any(map(_has_bit, call.inputs)):
        return _with_resolved_operands(backend, call)
    if call.primitive in _CONVOLUTIONS and dtype in (dtypes.complex64, dtypes.complex128):
        return _from_real_products(backend, call)
    if call.primitive in FORMULAS and (formula := FORMULAS[call.primitive](call)):
        return formula_kernel(call, formula)
    if call.primitive is _normal and dtype is dtypes.float64 and call.results[0].is_row_major:
        return _normals_in_parallel(backend, call) if call.attributes["in_blocks"] else None
    is_large = len(call.results) == 1 and call.results[0].numel > 2 * _BLOCK
    if call.primitive.rounding is Rounding.POINTWISE and is_large:
        return reference.kernel_of(_compute_in_blocks, call)
    return None


def _run(backend: Fast, call: Call, results: list[Tensor], flat: Sequence[Any]) -> None:
    """Runs the call's primitive on other tensors, with a kernel or else as a fallback."""
    operands = tuple(call.group(flat))
    if not backend.run(call.primitive, results, operands, dict(call.attributes)):
        changed = describe(call.primitive, results, operands, call.attributes)
        backend.fallback(changed)(*results, *flatten(operands))


def _allocate_like(backend: Fast, x: Tensor, dtype: dtypes.dtype) -> Tensor:
    meta = x._desc
    order = meta.memory_order if meta.is_dense else None
    return backend.allocate(dense(meta.shape, dtype, meta.device, order))


def _has_bit(meta: TensorMeta) -> bool:
    return meta.conj or meta.neg


def _with_resolved_operands(backend: Fast, call: Call) -> Kernel:
    """Returns a kernel that first applies the `conj` and `neg` bits of the operands."""
    count = len(call.results)

    def resolve(x: Tensor, into: Tensor) -> Tensor:
        meta = x._desc
        stored = wrap(x._storage, x._offset, meta.replace(neg=False))
        kernel = _NEGATE if meta.neg else backend.kernels[copy]
        if not kernel.run(copy, [into], (stored,), {}):
            arrays.write(into, arrays.read(x))
        return into

    def kernel(*tensors: Tensor) -> None:
        if call.primitive is copy and call.results[0].dtype is call.inputs[0].dtype:
            resolve(tensors[1], tensors[0])
            return
        plain = [
            resolve(x, _allocate_like(backend, x, x.dtype)) if _has_bit(x._desc) else x
            for x in tensors[count:]
        ]
        _run(backend, call, list(tensors[:count]), plain)

    return kernel


def _parts(z: Tensor) -> tuple[Tensor, Tensor]:
    real = z._desc.replace(dtype=z.dtype.to_real(), strides=[2 * x for x in z._desc.strides])
    return wrap(z._storage, z._offset, real), wrap(z._storage, z._offset + real.itemsize, real)


def _from_real_products(backend: Fast, call: Call) -> Kernel:
    """Returns a kernel that computes a complex product, with any bias, from four real ones."""

    def kernel(result: Tensor, first: Tensor, second: Tensor, *bias: Tensor) -> None:
        (a, b), (c, d) = _parts(first), _parts(second)
        terms = [_allocate_like(backend, result, a.dtype) for _ in range(2)]
        for at, (combine, pairs) in enumerate([(_sub, [(a, c), (b, d)]), (_add, [(a, d), (b, c)])]):
            _run(backend, call, terms[:1], [*pairs[0], *(_parts(x)[at] for x in bias)])
            _run(backend, call, terms[1:], [*pairs[1], *(None for _ in bias)])
            backend.run(combine, [_parts(result)[at]], tuple(terms), {})

    return kernel


def _normals_in_parallel(backend: Fast, call: Call) -> Kernel:
    """Returns a kernel for float64 normals: C draws, and threads share the reference's formula."""
    given = call.attributes

    def draw(into: Tensor) -> Array:
        uniform = {"meta": into._desc, "double": True, "generator": given["generator"]}
        _run(backend, describe(_unit_draws, [into], (), uniform), [into], [])
        return arrays.memory_of(into).reshape(-1)

    def transform(fractions: Array) -> None:
        fractions[...] = normal_blocks(fractions) * given["std"] + given["mean"]

    def kernel(result: Tensor) -> None:
        values = draw(result)
        whole = values[: len(values) - len(values) % NORMAL_BLOCK]
        _in_threads(transform, [whole[at : at + _BLOCK] for at in range(0, len(whole), _BLOCK)])
        if len(whole) < len(values):  # A partial last block is drawn again whole.
            last = backend.allocate(dense((NORMAL_BLOCK,), dtypes.float64))
            values[-NORMAL_BLOCK:] = draw(last)
            transform(values[-NORMAL_BLOCK:])

    return kernel


def _in_threads(function: Callable[[Any], None], parts: Sequence[Any]) -> None:
    if len(parts) == 1:
        return function(parts[0])
    with ThreadPoolExecutor(get_num_threads()) as pool:
        list(pool.map(function, parts))
    return None


def _compute_in_blocks(call: Call, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    """Runs a pointwise body on blocks in parallel, widening the operands a block at a time."""
    target, dtype = arrays.memory_of(results[0]), results[0].dtype
    sources = [(arrays.memory_of(x), dtypes.widest(x.dtype)) for x in operands]
    sources = [(np.broadcast_to(x, target.shape) if x.ndim else x, wide) for x, wide in sources]

    def compute(block: tuple[Any, ...]) -> None:
        with np.errstate(all="ignore"):
            inputs = [arrays.cast(x[block] if x.ndim else x, wide) for x, wide in sources]
            values = call.primitive.body(*call.group(inputs), **call.attributes)
            target[block] = arrays.cast(np.asarray(values), dtype)

    _in_threads(compute, blocks(target.shape, terms=4 * target.size, room=2 * _BLOCK))
