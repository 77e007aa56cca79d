"""Kernels from the template `cuda_src/reduction.cu`, whose header explains teams and parts."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from refflow._cuda import loops, residency
from refflow._cuda.memory import Buffer
from refflow._cuda.source import BLOCK_THREADS, Source, full_grid, instantiate, pieces
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, Shape
from refflow.core.loops import Loop, loops_of
from refflow.core.tensor import Tensor

WARP_THREADS = 32
TERMS_PER_MEMBER = 4  # with fewer, a team spends its time at barriers
TERMS_PER_MEMBER_OF_A_PART = 16  # with fewer, a second launch does not pay
TOTAL_BYTES = 16

_HEAD = struct.Struct("3Q3q")  # the fields of `Arguments` before its walks


@dataclass(frozen=True)
class Reduction:
    """Four C expressions. Called with layouts and dims, it makes their kernel."""

    name: str
    combine: str  # two totals, `a` and `b`
    start: str  # the total of nothing; `T` is the type of `x`
    term: str = "x"  # an element `x`, at position `i`, as a total
    finish: str = "a"  # the total `a` of `n` terms as the result

    def __call__(self, result: Layout, x: Layout, *, dims: Shape) -> Kernel | None:
        return None if x.dtype.is_complex else Launch(self, result, x, dims)

    @property
    def uses_positions(self) -> bool:
        return bool(re.search(r"\bi\b", self.term))

    def source(self, types: Sequence[str], max_loops: int) -> Source:
        """`types` are the element types in CUDA of the result and of the operand."""
        definitions = {
            "RESULT": types[0],
            "OPERAND": types[1],
            "TERM": self.term,
            "START": self.start,
            "COMBINE": self.combine,
            "FINISH": self.finish,
            "BLOCK_THREADS": BLOCK_THREADS,
            "MAX_LOOPS": max_loops,
        }
        return instantiate("reduction.cu", self.name, definitions)


class Launch:
    """A reduction's kernel for one pair of layouts: all that is known but the addresses."""

    def __init__(self, reduction: Reduction, result: Layout, x: Layout, dims: Shape) -> None:
        outputs, terms = _walks(result, x, dims, keep_order=reduction.uses_positions)
        capacity = loops.capacity(outputs, terms)
        self.source = reduction.source([result.dtype.name, x.dtype.name], capacity)
        self.walks = loops.pack(outputs, capacity) + loops.pack(terms, capacity)
        self.outputs = result.numel

        self.along_x = self.outputs == 1 or terms[0].strides[0] < outputs[0].strides[1]
        self.blocks, self.block, members = _teams(self.outputs, loops.count(terms), self.along_x)
        worth_while = loops.count(terms) // (members * TERMS_PER_MEMBER_OF_A_PART)
        self.parts = max(1, min(full_grid() // self.blocks, worth_while))

    def __call__(self, result: Tensor, x: Tensor) -> None:
        function = self.source.load()
        source, target = residency.to_read(x), residency.to_write(result)
        partials = Buffer(self.outputs * self.parts * TOTAL_BYTES if self.parts > 1 else 0)
        addresses = target.address, source.address, partials.address

        head = _HEAD.pack(*addresses, self.parts, False, self.along_x)
        function.launch((self.blocks, self.parts), self.block, head + self.walks)
        if self.parts > 1:
            blocks, block, _ = _teams(self.outputs, self.parts, along_x=True)
            head = _HEAD.pack(*addresses, self.parts, True, True)
            function.launch((blocks, 1), block, head + self.walks)
        residency.written(result, target)


def _walks(
    result: Layout, x: Layout, dims: Shape, keep_order: bool
) -> tuple[list[Loop], list[Loop]]:
    """The loops over the outputs and over each one's terms. Both follow the memory of `x`.

    With `keep_order`, the terms come in row-major order instead.
    """
    every_dim = loops_of(x.shape, [x])
    terms = [every_dim[dim] for dim in sorted(dims, reverse=True)]
    if not keep_order:
        terms.sort(key=lambda loop: loop.strides)
    # The result has the dims that are kept, in their order, give or take some of size 1.
    in_x = [loop for dim, loop in enumerate(every_dim) if dim not in dims and loop.size != 1]
    in_result = [loop for loop in loops_of(result.shape, [result]) if loop.size != 1]
    outputs = [Loop(a.size, a.strides + b.strides) for a, b in zip(in_result, in_x, strict=True)]
    outputs.sort(key=lambda loop: loop.strides[1])
    return loops.merge(outputs, 2), loops.merge(terms, 1)


def _teams(outputs: int, terms: int, along_x: bool) -> tuple[int, tuple[int, int], int]:
    """How many blocks to launch, their shape, and the size of a team."""
    # Where teams lie along y, a warp's worth of them has to fit side by side.
    room = BLOCK_THREADS if along_x else BLOCK_THREADS // min(WARP_THREADS, _power_of_two(outputs))
    members = min(room, _power_of_two(pieces(terms, TERMS_PER_MEMBER)))
    teams = min(BLOCK_THREADS // members, outputs)
    block = (members, teams) if along_x else (teams, members)
    return min(full_grid(), pieces(outputs, teams)), block, members


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
