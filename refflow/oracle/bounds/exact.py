"""A primitive mode that evaluates a computation in float64 while every tensor keeps its dtype.

Each storage of floats has a shadow copy in float64. Primitives that round read and write the
shadows. Primitives that make a decision read the tensors themselves, so that `x == 0.1` means what
it does in the stated dtype. An `ErrorModel` can add errors to each step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from refflow.core.dispatch import reference
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Rounding
from refflow.core.dispatch.primitive_modes import KernelMode, Launch
from refflow.core.dispatch.properties import Effect
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array, Storage
from refflow.ops.nn.softmax import _log_softmax, _softmax
from refflow.oracle.bounds.dataflow import Dataflow
from refflow.oracle.bounds.rounding import is_inexact
from refflow.oracle.bounds.selections import Selections

BLOCK = 1 << 15  # Large arrays are processed in blocks of this many elements.
_WORTH_ADOPTING = 4096  # A result with fewer elements is cheap to copy.


class TooLargeError(BaseException):
    """An intermediate result exceeds the limit. The reference function must not catch this."""

    def __init__(self, numel: int) -> None:
        self.numel = numel


class Step(NamedTuple):
    """One call of a primitive, with its operands in float64."""

    number: int
    call: Call
    inputs: list[Array]
    is_computed: list[bool]  # For each operand, whether it depends on a step that rounds.

    def evaluate(self, inputs: Sequence[Array]) -> list[Array]:
        """Returns the results for these operands, followed by the operands that were updated."""
        call = self.call
        if _works_by_rows(call):
            return [_in_blocks(call, inputs)]
        written = {*call.mutated, *[0] * call.primitive.writes_part}
        own = [x.copy() if at in written else x for at, x in enumerate(inputs)]
        return reference.evaluate(call, own) + [np.asarray(own[at]) for at in call.mutated]


def _works_by_rows(call: Call) -> bool:
    """Whether a call is large, and each row of its result depends only on the same input rows."""
    meta, primitive = call.results[0], call.primitive
    if meta.numel < 32 * BLOCK or meta.ndim < 2 or len(call.results) > 1 or call.mutated:
        return False
    if primitive in (_softmax, _log_softmax):
        return tuple(call.attributes["dims"]) == (meta.ndim - 1,)
    return primitive.elementwise and primitive.effect is None


def _in_blocks(call: Call, inputs: Sequence[Array]) -> Array:
    """Runs a body on a few rows at a time, so that its temporary arrays stay in the cache."""
    meta = call.results[0]
    result = np.empty(meta.shape, dtypes.widest(meta.dtype).numpy)
    height = max(BLOCK * meta.shape[-2] // meta.numel, 1)
    for start in range(0, meta.shape[-2], height):
        rows = (..., slice(start, start + height), slice(None))
        parts = [x[rows] if x.ndim > 1 and x.shape[-2] > 1 else x for x in inputs]
        block = np.asarray(call.primitive.body(*call.group(parts), **call.attributes))
        result[rows] = arrays.cast(block, dtypes.widest(meta.dtype))
    return result


class ErrorModel:
    """The errors to add to the steps of a run. This base class adds none."""

    def compute(self, step: Step) -> list[Array]:
        """Returns the results of a step that rounds."""
        return step.evaluate(step.inputs)

    def cast(self, values: Array, dtype: dtypes.dtype) -> Array:
        """Returns `values` after a cast to a dtype that may not hold them exactly."""
        return values

    def decide(self, step: Step, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        """Fills the results of a step that compares, rounds to a whole number or yields indices."""
        reference.compute(step.call, results, operands)


class Shadow(KernelMode):
    """Computes in place of the reference backend's kernels. An instance serves for one run."""

    def __init__(
        self, errors: ErrorModel, selections: Selections | None = None, limit: float = np.inf
    ) -> None:
        self._errors, self._limit = errors, limit
        self._shadows: WeakKeyDictionary[Storage, tuple[dtypes.dtype, Array]] = WeakKeyDictionary()
        self.dataflow, self.selections = Dataflow(), selections

    def exact(self, tensor: Tensor) -> Array:
        """Returns a tensor's values as they were before rounding."""
        real, _ = self._shadows.get(tensor._storage, (None, None))
        # There is no shadow, or the shadow was made for another dtype.
        if real is not tensor.dtype.to_real():
            return arrays.read(tensor, dtypes.widest(tensor.dtype))
        return arrays.apply_bits(self._shadow_of(tensor), tensor._desc)

    def set_exact(self, tensor: Tensor, values: Array) -> None:
        real, storage = tensor.dtype.to_real(), tensor._storage
        if self._shadows.get(storage, (None,))[0] is not real:
            rounded = storage.host_bytes().view(real.numpy)
            self._shadows[storage] = real, arrays.cast(rounded, dtypes.float64).copy()
        values = arrays.cast(np.asarray(values), dtypes.widest(tensor.dtype))
        self._shadow_of(tensor)[...] = arrays.apply_bits(values, tensor._desc)

    def _shadow_of(self, tensor: Tensor) -> Array:
        real, shadow = self._shadows[tensor._storage]
        offset = tensor._offset // real.itemsize * shadow.itemsize
        meta = tensor._desc.replace(dtype=dtypes.widest(tensor.dtype))
        return arrays.laid_over(shadow.view(np.uint8), offset, meta)

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        if launch.backend is not reference.backend:  # The tensors are on the meta device.
            launch.run(tensors)
        elif (numel := max(meta.numel for meta in launch.call.results)) > self._limit:
            raise TooLargeError(numel)
        else:
            reference.kernel_of(self._compute, launch.call)(*tensors)

    def _compute(self, call: Call, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        rounding, flow = call.primitive.rounding, self.dataflow
        is_computed = [flow.is_computed(each) for each in operands]
        if rounding is Rounding.DECISION or all(is_discrete(each.dtype) for each in results):
            step = Step(flow.steps, call, [], is_computed)
            flow.add_decision(call, any(is_computed) and not any(map(_is_infinity, operands)))
            self._decide(step, results, operands)
            return

        step = Step(flow.steps, call, [self.exact(each) for each in operands], is_computed)
        written = [*results, *(operands[at] for at in call.mutated)]
        rounds = rounding.computes or call.primitive.effect is Effect.RANDOM
        is_cast = not rounds and _narrows(call)
        flow.add_step(call, written, operands, rounds, is_cast)
        outputs = self._errors.compute(step) if rounds else step.evaluate(step.inputs)
        dtype = results[0].dtype
        if rounding is Rounding.SELECTION and not any(map(is_inexact, step.inputs)):
            # An integer that becomes a float is a rounded input: `tan` must see 2**31 - 1 as 2**31.
            outputs[0] = arrays.cast(arrays.cast(outputs[0], dtype), dtypes.widest(dtype))
        if is_cast:
            outputs[0] = self._errors.cast(arrays.cast(outputs[0], dtypes.widest(dtype)), dtype)
        for tensor, values in zip(written, outputs, strict=True):
            if len(written) == 1 and _can_adopt(tensor, values, step.inputs):
                self._shadows[tensor._storage] = tensor.dtype, values.reshape(-1)
                if tensor.dtype is dtypes.float32:  # This spares a temporary copy.
                    np.copyto(arrays.memory_of(tensor), values)
                    continue
            elif tensor.dtype.is_inexact:
                self.set_exact(tensor, values)
            arrays.write(tensor, values)

    def _decide(self, step: Step, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        self._errors.decide(step, results, operands)
        if self.selections is not None and self.selections.handles(step.call):
            self.selections.choose(step.call, self.exact(operands[0]), results[0])
        for result in results:
            if result.dtype.is_inexact:
                self.set_exact(result, arrays.read(result))


def is_discrete(dtype: dtypes.dtype) -> bool:
    """Whether a dtype holds discrete values: bools, integers or e8m0 scales (bare exponents)."""
    return not dtype.is_inexact or dtype is dtypes.float8_e8m0fnu


def _is_infinity(operand: Tensor) -> bool:
    """Whether an operand is an infinite scalar. No rounding error changes a comparison with one."""
    return not operand.ndim and operand.dtype.is_inexact and np.isinf(arrays.read(operand)).item()


def _can_adopt(tensor: Tensor, values: Array, inputs: Sequence[Array]) -> bool:
    """Whether a large result can serve as its storage's shadow without being copied."""
    meta = tensor._desc
    return (
        meta.numel >= _WORTH_ADOPTING
        and meta.dtype.is_floating_point
        and meta.is_row_major
        and not meta.neg
        and meta.nbytes == tensor._storage.nbytes
        and (values.shape, values.dtype) == (meta.shape, np.float64)
        and values.flags.carray
        and not any(np.may_share_memory(values, x) for x in inputs)
    )


def _narrows(call: Call) -> bool:
    """Whether an operand of a primitive that selects may not fit the dtype of its result."""
    result = call.results[0].dtype.to_real()
    given = {meta.dtype.to_real() for meta in call.inputs} - {result, dtypes.bool}
    return call.primitive.rounding is Rounding.SELECTION and any(
        not dtype.is_inexact or dtype.itemsize >= result.itemsize for dtype in given
    )
