"""Kernels from the template `cuda_src/pointwise/pointwise.cu`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.loop_nests import Loop, loops_of
from refflow._cuda.runtime import failures
from refflow._cuda.runtime.launch import launcher
from refflow._cuda.runtime.source import BLOCK_THREADS, Source, full_grid, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta

LANES = 4

# For each operand, its bytes if it is a single number that the host has.
Numbers = tuple[bytes | None, ...]


@dataclass(frozen=True)
class Pointwise:
    """A C++ expression in the names of some operands and of any numeric attributes.

    Called with metadata and attributes, it makes their kernel.
    """

    name: str
    operands: Sequence[str]
    formula: str
    # Whether it divides by the last operand, which must then not be an integer 0.
    divides: bool = False

    def __call__(self, *metas: TensorMeta, **attributes: object) -> Kernel | None:
        if any(meta.dtype.is_complex for meta in metas):
            return None
        types = [meta.dtype.name for meta in metas]
        if self.divides and not metas[-1].dtype.is_inexact:
            return IntegerDivision(self, metas, types)
        constants = {name: x for name, x in attributes.items() if isinstance(x, int | float)}
        launch = Launch(self, metas, types, constants)
        return launch if any(launch.is_single) else launch.bound((None,) * len(self.operands))

    def source(self, types: Sequence[str], max_loops: int, **more: object) -> Source:
        """Returns the source. `types` are the CUDA element types of the result and the operands."""
        operands = (f"X({i}, {types[i]}, {name})" for i, name in enumerate(self.operands, 1))
        definitions = {
            "RESULT": types[0],
            "FOR_EACH_OPERAND(X)": " ".join(operands),
            "ARRAYS": len(types),
            "CONSTANTS": "unused",
            "FORMULA": self.formula,
            "LANES": _lanes(types),
            "MAX_LOOPS": max_loops,
        }
        return instantiate("pointwise/pointwise.cu", self.name, definitions | more)


class Launch:
    """A pointwise kernel for one set of shapes and strides.

    An operand that is a single number on the host is passed as an argument, which saves an upload.
    """

    failure: tuple[type[Exception], str] | None = None

    def __init__(
        self,
        formula: Pointwise,
        metas: Sequence[TensorMeta],
        types: Sequence[str],
        constants: Mapping[str, float] | None = None,
        **more: object,
    ) -> None:
        every_dim = loops_of(metas[0].shape, metas)
        walk = loops.merge(sorted(every_dim, key=lambda loop: loop.strides[0]), len(metas))
        capacity, count = loops.capacity(walk), metas[0].numel
        names, values = loops.named_numbers(constants or {})
        sizes = [meta.dtype.itemsize for meta in metas]
        lanes = 1 if self.failure else _lanes(types)
        self.packs = count // lanes if _has_packs(walk, sizes, lanes) else 0
        self.source = formula.source(types, capacity, CONSTANTS=names, LANES=lanes, **more)
        self.metas, self.geometry = metas, loops.pack(walk, capacity) + values
        self.is_single = [each.nbytes == each.dtype.itemsize <= 8 for each in metas[1:]]
        work = self.packs or count
        self.block = min(BLOCK_THREADS, max(work, 1))
        self.grid = min(full_grid(), pieces(work, BLOCK_THREADS))
        self.bound = lru_cache(maxsize=8)(self.bind)

    def __call__(self, result: Tensor, *operands: Tensor) -> None:
        self.run(result, operands, self.numbers(operands))

    def numbers(self, operands: Sequence[Tensor]) -> Numbers:
        pairs = zip(operands, self.is_single, strict=True)
        return tuple(
            [_bytes(x) if is_single and x._storage.address else None for x, is_single in pairs]
        )

    def run(
        self, result: Tensor, operands: Sequence[Tensor], numbers: Numbers, **how: bool
    ) -> None:
        arrays = [x for x, number in zip(operands, numbers, strict=True) if number is None]
        self.bound(numbers, **how)(result, *arrays)

    def bind(self, numbers: Numbers, only_checks: bool = False) -> Kernel:
        """Returns the kernel for these numbers. It takes the result and the other operands."""
        arrays = [0, *(i for i, number in enumerate(numbers, 1) if number is None)]
        inline = [i for i, number in enumerate(numbers, 1) if number is not None]
        order = [*arrays, *([-1, -1] if self.failure else []), *inline]
        bits = b"".join(number.ljust(8, b"\0") for number in numbers if number is not None)
        slots = map(order.index, range(len(self.metas)))
        return launcher(
            self.source,
            (self.grid,),
            (self.block,),
            [self.metas[i] for i in arrays],
            results=0 if only_checks else 1,
            constants=bits
            + loops.words(*slots, len(arrays), self.packs, only_checks)
            + self.geometry,
            failure=self.failure,
        )


class IntegerDivision(Launch):
    """An integer division, in which a zero divisor raises at the next synchronisation.

    It raises at once, and leaves the result unchanged, if the divisor is on the host or the tensors
    are on `cpu`. A program that was written for the CPU relies on that.
    """

    def __init__(
        self, formula: Pointwise, metas: Sequence[TensorMeta], types: Sequence[str]
    ) -> None:
        self.message = f"ZeroDivisionError: an integer divisor of {formula.name} was 0"
        self.failure = RuntimeError, self.message
        super().__init__(formula, metas, types, IS_VALID=f"{formula.operands[-1]} != 0")

    def __call__(self, result: Tensor, *operands: Tensor) -> None:
        numbers = self.numbers(operands)
        if numbers[-1] is not None and not any(numbers[-1]):
            raise RuntimeError(self.message)
        if numbers[-1] is None and result.device is CPU:
            self.run(result, operands, numbers, only_checks=True)
            failures.check()
        self.run(result, operands, numbers)


def _lanes(types: Sequence[str]) -> int:
    """Returns the elements per pack. Wide ones fill a load alone, and need the registers."""
    return 1 if any(each.endswith(("64", "128")) for each in types) else LANES


def _has_packs(walk: Sequence[Loop], sizes: Sequence[int], lanes: int) -> bool:
    """Whether, from aligned starts, all runs of `lanes` elements are aligned or broadcast."""
    inner, *outer = walk
    if inner.strides[0] != sizes[0] or (outer and inner.size % lanes):
        return False
    return all(
        stride == 0 or (stride == size and not any(x.strides[i] % (size * lanes) for x in outer))
        for i, (stride, size) in enumerate(zip(inner.strides, sizes, strict=True))
    )


def _bytes(number: Tensor) -> bytes:
    start = number._offset
    return number._storage.host_bytes()[start : start + number._meta.nbytes].tobytes()
