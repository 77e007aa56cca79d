"""Kernels from the template `cuda_src/pointwise/pointwise.cu`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.loop_nests import Loop, in_memory_order
from refflow._cuda.runtime import failures
from refflow._cuda.runtime.launch import Launcher, bits_of, is_host_number
from refflow._cuda.runtime.source import (
    BLOCK_THREADS,
    PACK_BYTES,
    Source,
    full_grid,
    instantiate,
    pieces,
)
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta


class Pointwise:
    """A C++ expression in the names of some operands and of any numeric attributes.

    Called with metadata and attributes, it makes their kernel. `outputs` names any results after
    the first, to which the expression assigns. With `divides`, its last operand must not be an
    integer 0. One that `is_special` may call the long functions of `pointwise/special.cuh`, which
    are too slow to gain from packs.
    """

    def __init__(
        self,
        name: str,
        operands: Sequence[str],
        formula: str,
        divides: bool = False,
        takes_complex: bool = False,
        outputs: Sequence[str] = (),
        is_special: bool = False,
    ) -> None:
        self.name, self.operands, self.formula, self.outputs = name, operands, formula, outputs
        self.divides, self.takes_complex, self.is_special = divides, takes_complex, is_special
        self.reads_conjugates = True
        self._sources: dict[tuple[Any, ...], Source] = {}

    def __call__(self, *metas: TensorMeta, **attributes: Any) -> Kernel | None:
        return self.make(metas, attributes)

    def make(self, metas: tuple[TensorMeta, ...], attributes: dict[str, Any]) -> Kernel | None:
        types = []
        for meta in metas:
            if meta.dtype.is_complex and not self.takes_complex:
                return None
            types.append(f"Conjugated<{meta.dtype.name}>" if meta.conj else meta.dtype.name)
        if self.divides and not metas[-1].dtype.is_inexact:
            return IntegerDivision(self, metas, types)
        return self.launcher(metas, types, attributes)

    def launcher(
        self,
        metas: Sequence[TensorMeta],
        types: Sequence[str],
        attributes: dict[str, Any],
        failure: tuple[type[Exception], str] | None = None,
        only_checks: bool = False,
    ) -> Launcher:
        """Returns the kernel for one set of shapes and strides."""
        walk, count = in_memory_order(metas), metas[0].numel
        capacity = loops.capacity(walk)
        is_unpacked = failure or self.is_special or count < loops.LEAST_PACKED
        lanes = 1 if is_unpacked else _lanes(walk, metas)
        packs = count // lanes if lanes > 1 else 0
        names, values = loops.named_numbers(attributes)
        key = (tuple(types), capacity, names, lanes, loops.offset_type(metas), failure is not None)
        if key not in self._sources:
            self._sources[key] = self.source(*key)
        work = packs or count
        return Launcher(
            self._sources[key],
            (min(full_grid(), pieces(work, BLOCK_THREADS)), 1, 1),
            (min(BLOCK_THREADS, max(work, 1)), 1, 1),
            metas,
            0 if only_checks else 1 + len(self.outputs),
            (),
            struct.pack("2q", packs, only_checks) + loops.pack(walk, capacity) + values,
            0,
            failure,
            1 + len(self.outputs),
        )

    def source(
        self,
        types: Sequence[str],
        max_loops: int,
        constants: str = "unused",
        lanes: int = 4,
        offset: str = "int32",
        checks_divisor: bool = False,
    ) -> Source:
        """Returns the source. `types` are the CUDA element types of the results and operands."""
        names = [*self.outputs, *self.operands]
        arrays = [f"X({at}, {types[at]}, {name})" for at, name in enumerate(names, 1)]
        definitions = {
            "RESULT": types[0],
            "FOR_EACH_OUTPUT(X)": " ".join(arrays[: len(self.outputs)]),
            "FOR_EACH_OPERAND(X)": " ".join(arrays[len(self.outputs) :]),
            "ARRAYS": len(types),
            "OFFSET": offset,
            "CONSTANTS": constants,
            "FORMULA": self.formula,
            "HAS_COMPLEX": int("complex" in "".join(types)),
            "IS_SPECIAL": int(self.is_special),
            "LANES": lanes,
            "MAX_LOOPS": max_loops,
        }
        if checks_divisor:
            definitions["IS_VALID"] = f"{self.operands[-1]} != 0"
        return instantiate("pointwise/pointwise.cu", self.name, definitions)


class IntegerDivision:
    """An integer division, in which a zero divisor raises at the next synchronisation.

    It raises at once, and leaves the result unchanged, if the divisor is on the host or the tensors
    are on `cpu`. A program that was written for the CPU relies on that.
    """

    def __init__(
        self, formula: Pointwise, metas: Sequence[TensorMeta], types: Sequence[str]
    ) -> None:
        self.message = f"ZeroDivisionError: an integer divisor of {formula.name} was 0"
        self.divide = formula.launcher(metas, types, {}, (RuntimeError, self.message))
        self.check = formula.launcher(metas, types, {}, (RuntimeError, self.message), True)

    def __call__(self, result: Tensor, *operands: Tensor) -> None:
        if is_host_number(operands[-1]):
            if not bits_of(operands[-1]):
                raise RuntimeError(self.message)
        elif result.device is CPU:
            self.check(result, *operands)
            failures.check()
        self.divide(result, *operands)


def _lanes(walk: list[Loop], metas: Sequence[TensorMeta]) -> int:
    """Returns the most elements per pack such that, from aligned starts, all packs are aligned.

    The widest array that varies fills a load, and an array may also be broadcast over a pack.
    """
    inner, widest = walk[0], 2
    for at in range(len(metas)):
        if inner.strides[at] != 0 or at == 0:
            if inner.strides[at] != metas[at].itemsize:
                return 1
            widest = max(widest, metas[at].itemsize)
    lanes = PACK_BYTES // widest
    for outer in walk[1:]:
        for at in range(len(metas)):
            step = inner.strides[at]
            while inner.size % lanes or (step and outer.strides[at] % (step * lanes)):
                lanes //= 2
    return lanes
