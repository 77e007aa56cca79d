"""A primitive mode that computes the truth: every tensor keeps its dtype, and its digits too.

Beside each storage of floats lies a shadow in float64. Primitives that round read and write the
shadows, so a whole op is evaluated in float64. Those that decide something read the tensors
themselves, so that `x == 0.1` means what it does in the stated dtype.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from refflow.core.dispatch import reference
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Rounding
from refflow.core.dispatch.primitive_modes import KernelMode, Launch
from refflow.core.dispatch.properties import Effect
from refflow.core.dispatch.reference import evaluate
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array, Storage
from refflow.oracle.bounds import rounding as bounds
from refflow.oracle.bounds.rounding import Arithmetic


@dataclass
class Noise:
    """Errors to add to the result of each primitive: as large as its own bound allows."""

    model: Arithmetic  # no step is taken to be more precise than this
    trial: int = 0  # 0 moves every result up, 1 down, and the others at random
    # Bounds hardly differ between trials, so each step's are computed once.
    known: dict[tuple[int, Hashable], list[Array]] = field(default_factory=dict)


class Shadow(KernelMode):
    """Computes in place of the kernels of the reference backend."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, noise: Noise | None = None) -> None:
        self._shadows: dict[Storage, tuple[dtypes.dtype, Array]] = {}
        self._noise = noise
        self._random = np.random.default_rng(noise.trial) if noise else None
        self.roundings = 0  # how many primitives have rounded so far

    def exact(self, tensor: Tensor) -> Array:
        """A tensor's values before they were rounded."""
        real, _ = self._shadows.get(tensor._storage, (None, None))
        if real is not tensor.dtype.to_real():  # never written here, or seen as another dtype
            return arrays.read(tensor, dtypes.widest(tensor.dtype))
        return arrays.apply_bits(self._shadow_of(tensor), tensor._meta)

    def set_exact(self, tensor: Tensor, values: Array) -> None:
        real, storage = tensor.dtype.to_real(), tensor._storage
        if self._shadows.get(storage, (None,))[0] is not real:
            rounded = storage.host_bytes().view(real.numpy)
            self._shadows[storage] = real, arrays.cast(rounded, dtypes.float64).copy()
        values = arrays.cast(np.asarray(values), dtypes.widest(tensor.dtype))
        self._shadow_of(tensor)[...] = arrays.apply_bits(values, tensor._meta)

    def _shadow_of(self, tensor: Tensor) -> Array:
        real, shadow = self._shadows[tensor._storage]
        offset = tensor._offset // real.itemsize * shadow.itemsize
        meta = tensor._meta.replace(dtype=dtypes.widest(tensor.dtype))
        return arrays.laid_over(shadow.view(np.uint8), offset, meta)

    def launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        if launch.backend is not reference.backend:  # as for tensors on the meta device
            launch.run(tensors)
        else:
            reference.kernel_of(self.compute, launch.call)(*tensors)

    def compute(self, call: Call, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        rounding = call.primitive.rounding
        if rounding is Rounding.DECISION or not any(each.dtype.is_inexact for each in results):
            self._decide(call, results, operands)
            return

        def body(inputs: Sequence[Array]) -> list[Array]:
            copies = [x.copy() for x in inputs]  # the body may write to them
            return evaluate(call, copies) + [np.asarray(copies[at]) for at in call.mutated]

        inputs = [self.exact(operand) for operand in operands]
        written = [*results, *(operands[at] for at in call.mutated)]
        outputs = body(inputs)
        if rounding is Rounding.SELECTION and not any(map(bounds.is_inexact, inputs)):
            # An integer that becomes a float is a rounded input: `tan` must see 2**31 - 1 as 2**31.
            outputs[0] = arrays.cast(outputs[0], results[0].dtype)
            outputs[0] = arrays.cast(outputs[0], dtypes.widest(results[0].dtype))
        if rounding.computes or call.primitive.effect is Effect.RANDOM:
            self.roundings += 1
            if self._noise:
                step = self.roundings, call.key()
                if step not in self._noise.known:
                    model = self._model(results[0].dtype)
                    self._noise.known[step] = bounds.bounds(call, body, inputs, outputs, model)
                outputs = list(map(self._disturbed, outputs, self._noise.known[step]))
        elif self._noise and _narrows(call):  # a cast rounds to the nearest
            truth = arrays.cast(outputs[0], dtypes.widest(results[0].dtype))
            outputs[0] = self._disturbed(truth, Arithmetic(results[0].dtype).ulp(truth) / 2)
        for tensor, values in zip(written, outputs, strict=True):
            if tensor.dtype.is_inexact:
                self.set_exact(tensor, values)
            arrays.write(tensor, values)

    def _decide(self, call: Call, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        """Runs a primitive as the reference does, on the rounded values."""
        rounds_inside = call.primitive.rounding is Rounding.DECISION and results[0].dtype.is_inexact
        if rounds_inside and self._noise and self._noise.trial == 1:
            # A quotient that is rounded to 16 bits before it is cut off may cross a whole number.
            inputs = [reference.read(operand, call.primitive) for operand in operands]
            narrow = [bounds.with_each_step(x, _rounding_to(results[0].dtype)) for x in inputs]
            arrays.write(results[0], *evaluate(call, narrow))
        else:
            reference.compute(call, results, operands)
        for result in results:
            if result.dtype.is_inexact:
                self.set_exact(result, arrays.read(result))
        if self._noise and call.primitive.rounding is Rounding.SELECTION:
            _scramble_undefined(results[0], operands, self._noise.trial)

    def _model(self, dtype: dtypes.dtype) -> Arithmetic:
        assert self._noise is not None
        own = self._noise.model._replace(stored=dtype)
        return max(own, self._noise.model, key=lambda model: model.eps)

    def _disturbed(self, values: Array, bound: Array) -> Array:
        assert self._noise is not None and self._random is not None
        if not bounds.is_inexact(values):
            return values
        if self._noise.trial < 2:
            return np.asarray(values + bound * (-1) ** self._noise.trial)
        error = bounds.signs(self._random, values.shape)
        if values.dtype.kind == "c":
            error = error * np.exp(2j * np.pi * self._random.random(values.shape))
        return np.asarray(values + bound * error)


def _rounding_to(dtype: dtypes.dtype) -> Callable[[Array], Array]:
    return lambda x: arrays.cast(arrays.cast(x, dtype), dtypes.of_numpy(x.dtype))


def _narrows(call: Call) -> bool:
    """Whether an operand of a primitive that selects may not fit the dtype of its result."""
    result = call.results[0].dtype.to_real()
    given = {meta.dtype.to_real() for meta in call.inputs} - {result, dtypes.bool}
    return call.primitive.rounding is Rounding.SELECTION and any(
        not dtype.is_inexact or dtype.itemsize >= result.itemsize for dtype in given
    )


def _scramble_undefined(result: Tensor, operands: Sequence[Tensor], trial: int) -> None:
    """A float that no integer of the dtype stands for may be cast to any of them."""
    if result.dtype.category is not dtypes.Category.INTEGER:
        return
    limits = dtypes.iinfo(result.dtype)
    for operand in operands:
        if operand.dtype.is_inexact:
            whole = np.trunc(arrays.read(operand, dtypes.float64))
            fits = (whole >= limits.min) & (whole < limits.max + 1)
            end = limits.min if trial % 2 else limits.max
            np.copyto(arrays.memory_of(result), end, where=~fits)
