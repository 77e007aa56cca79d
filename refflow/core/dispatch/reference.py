"""The reference backend, which runs a primitive's NumPy body in float64 and rounds once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refflow.core.dispatch.backend import Backend, Kernel
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive, formula_kernel
from refflow.core.interop import arrays
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array, retry_without_caches
from refflow.core.tensor.tensor import Tensor


class Reference(Backend):
    def fallback(self, call: Call) -> Kernel:
        return (
            formula_kernel(call, call.primitive.body)
            if call.primitive.is_decomposition
            else kernel_of(compute, call)
        )


def kernel_of(
    compute: Callable[[Call, Sequence[Tensor], Sequence[Tensor]], None], call: Call
) -> Kernel:
    """Wraps a NumPy computation as a kernel, and hides NumPy's floating-point warnings."""
    count = len(call.results)

    def kernel(*tensors: Tensor) -> None:
        try:
            with np.errstate(all="ignore"):
                compute(call, tensors[:count], tensors[count:])
        except MemoryError as error:
            raise RuntimeError(f"not enough memory: {error}") from None

    return kernel


def compute(call: Call, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
    _check_packed(call)
    inputs = [read(operand, call.primitive) for operand in operands]
    if call.primitive.writes_part and results[0] is not operands[0]:
        inputs[0] = inputs[0].copy()
    primitive = call.primitive
    is_pure = not (primitive.effect or primitive.mutates or primitive.writes_part)
    computed = retry_without_caches(evaluate, call, inputs) if is_pure else evaluate(call, inputs)
    for result, values in zip(results, computed, strict=True):
        arrays.write(result, values)  # NumPy skips this copy if the body wrote in place.
    for position in call.mutated:
        arrays.write(operands[position], inputs[position])


def _moves_data(primitive: Primitive) -> bool:
    return bool(primitive.linear_in) and not primitive.rounding.computes


def _check_packed(call: Call) -> None:
    """Raises if a call uses packed float4 values, unless it only moves them to a float4 result."""
    packed = dtypes.float4_e2m1fn_x2
    is_read = any(meta.dtype is packed for meta in call.inputs)
    is_moved = is_read and call.results[0].dtype is packed and _moves_data(call.primitive)
    if (is_read or call.results[0].dtype is packed) and not is_moved:
        raise arrays.packed_error()


def read(operand: Tensor, primitive: Primitive) -> Array:
    if operand.dtype.is_narrow and _moves_data(primitive):
        return arrays.read(operand)
    if primitive.rounding.computes:
        return arrays.read(operand, dtypes.widest(operand.dtype))
    # Avoid a copy, so that the cost depends only on the elements written.
    if primitive.writes_part:
        return arrays.read(operand)
    # float32 holds every 16-bit float, and NumPy compares and sorts it reliably.
    return arrays.normalize_bools(arrays.read(operand, dtypes.accumulator(operand.dtype)))


def evaluate(call: Call, inputs: Sequence[Array]) -> list[Array]:
    """Runs the body on flat operands.

    A result may differ from its declared shape by dims of size 1, or may need broadcasting.
    """
    returned: Any = call.primitive.body(*call.group(inputs), **call.attributes)
    outputs = [np.asarray(each) for each in (returned if len(call.results) > 1 else [returned])]
    return [
        values.reshape(meta.shape) if values.size == meta.numel else values
        for values, meta in zip(outputs, call.results, strict=True)
    ]


backend = Reference("reference")
