"""Cuts arrays into rows and gives each a team of threads, for `cuda_src/reductions/teams.cuh`."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.loop_nests import loops_of
from refflow._cuda.runtime.launch import launcher, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, Source, full_grid, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense

WARP_THREADS = 32
TERMS_PER_MEMBER = 4  # With fewer, a team spends most of its time combining.
TERMS_PER_MEMBER_OF_A_PART = 16  # With fewer, a second launch does not pay off.
TOTAL_BYTES = 16

Geometry = tuple[tuple[int, int], tuple[int, int]]  # A grid and a block.


def per_row_meta(meta: TensorMeta, shape: Shape, dims: Collection[int]) -> TensorMeta:
    """Describes an array with one element per row, shaped to broadcast over `shape`."""
    return loops.reshaped(meta, tuple(1 if dim in dims else n for dim, n in enumerate(shape)))


class Teams:
    """Named arrays, results first, that broadcast to the `leader`, whose rows lie along `dims`.

    Threads follow the leader's memory order. With `keep_order`, the terms are in row-major order
    instead.
    """

    def __init__(
        self,
        arrays: Mapping[str, TensorMeta],
        dims: Collection[int],
        *,
        leader: str = "x",
        results: int = 1,
        updated: Collection[int] = (),
        constants: Mapping[str, float] | None = None,
        keep_order: bool = False,
    ) -> None:
        self.arrays, self.leader, self.results, self.updated = (
            arrays,
            arrays[leader],
            results,
            updated,
        )
        lead = list(arrays).index(leader)
        every_dim = loops_of(self.leader.shape, list(arrays.values()))
        terms = [every_dim[dim] for dim in sorted(dims, reverse=True)]
        rows = [loop for dim, loop in enumerate(every_dim) if dim not in dims]
        if not keep_order:
            terms.sort(key=lambda loop: loop.strides[lead])
        rows.sort(key=lambda loop: loop.strides[lead])
        rows, terms = loops.merge(rows, len(arrays)), loops.merge(terms, len(arrays))

        self.capacity = loops.capacity(rows, terms)
        self.names, values = loops.named_numbers(constants or {})
        self.walks = loops.pack(rows, self.capacity) + loops.pack(terms, self.capacity) + values
        self.rows, self.terms = loops.count(rows), loops.count(terms)
        self.along_x = self.rows == 1 or terms[0].strides[lead] < rows[0].strides[lead]
        self.blocks, self.block, members = arrange(self.rows, self.terms, self.along_x)
        worth_while = self.terms // (members * TERMS_PER_MEMBER_OF_A_PART)
        self.useful_parts = max(1, min(full_grid() // max(self.blocks, 1), worth_while))

    def source(self, template: str, name: str, parts: int, more: Mapping[str, object]) -> Source:
        each = (f"X({i}, {x.dtype.name}, {key})" for i, (key, x) in enumerate(self.arrays.items()))
        definitions = {
            "FOR_EACH_ARRAY(X)": " ".join(each),
            "ARRAYS": len(self.arrays),
            "HAS_PARTS": int(parts > 1),
            "LEADER": self.leader.dtype.name,
            "CONSTANTS": self.names,
            "MAX_LOOPS": self.capacity,
        }
        return instantiate(template, name, {**definitions, **more})

    def in_one_pass(self, source: Source) -> Kernel:
        return self._launcher(source, ((self.blocks, 1), self.block), (1, False, self.along_x))

    def in_two_passes(self, source: Source, second: Geometry, along_x: bool) -> Kernel:
        """Launches twice.

        The first pass leaves a total per part, and `along_x` describes the second.
        """
        parts = self.useful_parts
        totals = dense((self.rows * parts * TOTAL_BYTES,), dtypes.uint8, self.leader.device)
        first = (self.blocks, parts), self.block
        begin = self._launcher(source, first, (parts, False, self.along_x), totals)
        finish = self._launcher(source, second, (parts, True, along_x), totals)
        new_totals = scratch(totals)

        def kernel(*tensors: Tensor) -> None:
            partials = new_totals()
            begin(*tensors, partials)
            finish(*tensors, partials)

        return kernel

    def _launcher(
        self, source: Source, geometry: Geometry, head: Shape, *totals: TensorMeta
    ) -> Kernel:
        metas = [*self.arrays.values(), *totals]
        return launcher(
            source,
            *geometry,
            metas,
            results=self.results,
            updated=[*self.updated, *range(len(self.arrays), len(metas))],
            constants=loops.words(*head) + self.walks,
        )


def arrange(rows: int, terms: int, along_x: bool) -> tuple[int, tuple[int, int], int]:
    """Returns the number of blocks, their shape in whole warps, and the size of a team."""
    # Where teams lie along y, a warp's worth of them has to fit side by side.
    room = BLOCK_THREADS if along_x else BLOCK_THREADS // min(WARP_THREADS, _power_of_two(rows))
    members = min(room, _power_of_two(pieces(terms, TERMS_PER_MEMBER)))
    # With rows to spare, a team is at most a warp, and needs no barriers.
    if along_x and rows * WARP_THREADS >= full_grid() * BLOCK_THREADS and terms <= 1024:
        members = min(members, WARP_THREADS)
    teams = max(min(BLOCK_THREADS // members, _power_of_two(rows)), WARP_THREADS // members)
    block = (members, teams) if along_x else (teams, members)
    return min(full_grid(), pieces(rows, teams)), block, members


def _power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
