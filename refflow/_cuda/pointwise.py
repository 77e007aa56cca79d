"""Kernels from the template `cuda_src/pointwise.cu`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from refflow._cuda import failures, loops, residency
from refflow._cuda.source import BLOCK_THREADS, Source, full_grid, instantiate, pieces
from refflow.core.backend import Kernel
from refflow.core.devices import CPU
from refflow.core.layout import Layout
from refflow.core.loops import loops_of
from refflow.core.tensor import Tensor

_ARRAY = struct.Struct("Q8s")  # an address; or else 0, and the bytes of the only element
_FAILURE = struct.Struct("Qq")
_NO_RESULT = _ARRAY.pack(0, b"")


@dataclass(frozen=True)
class Pointwise:
    """A C expression in the names of some operands. Called with layouts, it makes their kernel."""

    name: str
    operands: Sequence[str]
    formula: str
    divides: bool = False  # by the last operand, which as an integer must not be 0

    def __call__(self, *layouts: Layout, **attributes: object) -> Kernel | None:
        if not layouts[0].numel:  # a grid cannot be empty
            return lambda *tensors: None
        if any(layout.dtype.is_complex for layout in layouts):
            return None
        types = [layout.dtype.name for layout in layouts]
        if self.divides and not layouts[-1].dtype.is_inexact:
            return IntegerDivision(self, layouts, types)
        return Launch(self, layouts, types)

    def source(self, types: Sequence[str], max_loops: int, is_valid: str = "true") -> Source:
        """`types` are the element types in CUDA of the result and of the operands."""
        operands = (f"X({i}, {types[i]}, {name})" for i, name in enumerate(self.operands, 1))
        definitions = {
            "RESULT": types[0],
            "FOR_EACH_OPERAND(X)": " ".join(operands),
            "ARRAYS": len(types),
            "FORMULA": self.formula,
            "IS_VALID": is_valid,
            "MAX_LOOPS": max_loops,
        }
        return instantiate("pointwise.cu", self.name, definitions)


class Launch:
    """A pointwise kernel for one set of layouts: all that is known but the addresses."""

    def __init__(
        self,
        formula: Pointwise,
        layouts: Sequence[Layout],
        types: Sequence[str],
        is_valid: str = "true",
        failure: tuple[int, int] = (0, 0),
    ) -> None:
        every_dim = loops_of(layouts[0].shape, layouts)
        walk = loops.merge(sorted(every_dim, key=lambda loop: loop.strides[0]), len(layouts))
        capacity = loops.capacity(walk)
        self.source = formula.source(types, capacity, is_valid)
        self.rest_of_arguments = _FAILURE.pack(*failure) + loops.pack(walk, capacity)
        self.threads = min(BLOCK_THREADS, layouts[0].numel)
        self.blocks = min(full_grid(), pieces(layouts[0].numel, BLOCK_THREADS))
        self.result_visits, *self.operands_visit = residency.visitors(layouts)

    def __call__(self, result: Tensor, *operands: Tensor) -> None:
        inputs, _held = self.gather(operands)
        place = residency.to_write(result, self.result_visits)
        self.launch(_ARRAY.pack(place.address, b"") + inputs)
        residency.written(result, place)

    def gather(self, operands: Sequence[Tensor]) -> tuple[bytes, list[residency.Place]]:
        """The operands as the kernel takes them, and the memory to hold until it is launched."""
        packed, places = b"", []
        for operand, visits in zip(operands, self.operands_visit, strict=True):
            if _is_host_number(operand):
                packed += _ARRAY.pack(0, residency.host_span(operand).tobytes())
            else:
                places.append(residency.to_read(operand, visits))
                packed += _ARRAY.pack(places[-1].address, b"")
        return packed, places

    def launch(self, arrays: bytes) -> None:
        function = self.source.load()
        function.launch((self.blocks, 1), (self.threads, 1), arrays + self.rest_of_arguments)


class IntegerDivision(Launch):
    """A zero divisor raises at the next synchronisation.

    It raises at once, and leaves the result as it was, if the host has the divisor or the tensors
    say `cpu`: a program that was written for the CPU counts on that.
    """

    def __init__(self, formula: Pointwise, layouts: Sequence[Layout], types: Sequence[str]) -> None:
        self.message = f"ZeroDivisionError: an integer divisor of {formula.name} was 0"
        is_valid = f"{formula.operands[-1]} != 0"
        super().__init__(formula, layouts, types, is_valid, failures.register(self.message))

    def __call__(self, result: Tensor, *operands: Tensor) -> None:
        is_known = _is_host_number(operands[-1])
        if is_known and not residency.host_span(operands[-1]).any():
            raise RuntimeError(self.message)
        if not is_known and result.device is CPU:
            self.check_divisors(operands)
        super().__call__(result, *operands)
        if not is_known and result.device is not CPU:
            failures.expect()

    def check_divisors(self, operands: Sequence[Tensor]) -> None:
        inputs, _held = self.gather(operands)
        self.launch(_NO_RESULT + inputs)
        failures.expect()
        failures.check()


def _is_host_number(tensor: Tensor) -> bool:
    """Whether it can travel among the arguments, which saves an upload for each Python number."""
    layout = tensor._layout
    return layout.nbytes == layout.dtype.itemsize <= 8 and bool(tensor._storage.address)
