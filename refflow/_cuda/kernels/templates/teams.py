"""Cuts arrays into rows and gives each a team of threads, for `cuda_src/reductions/teams.cuh`."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field

from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.loop_nests import Loop, loops_of
from refflow._cuda.runtime.arrivals import arrivals, arrivals_meta
from refflow._cuda.runtime.launch import Launcher, if_aligned, scratch
from refflow._cuda.runtime.source import (
    BLOCK_THREADS,
    PACK_BYTES,
    Source,
    full_grid,
    instantiate,
    pieces,
)
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense

WARP_THREADS = 32
PACKS_PER_MEMBER = 4  # With fewer, a team spends most of its time combining.
PACKS_PER_MEMBER_OF_A_PART = 16  # With fewer, parts do not pay off.
PARTS_PER_MEMBER = 16  # With more, the one block that adds them up takes too long.
TOTAL_BYTES = 16


def per_row_meta(meta: TensorMeta, shape: Shape, dims: Collection[int]) -> TensorMeta:
    """Describes an array with one element per row, shaped to broadcast over `shape`."""
    return loops.reshaped(meta, tuple(1 if dim in dims else n for dim, n in enumerate(shape)))


@dataclass
class Teams:
    """Named arrays, results first, that broadcast to the `leader`, whose rows lie along `dims`.

    Threads follow the leader's memory order. With `keep_order`, the terms are in row-major order
    instead. `failure` is as for a `Launcher`.
    """

    arrays: Mapping[str, TensorMeta]
    dims: Collection[int]
    _: KW_ONLY
    leader: str = "x"
    results: int = 1
    updated: Collection[int] = ()
    constants: Mapping[str, float] = field(default_factory=dict)
    keep_order: bool = False
    failure: tuple[type[Exception], str] | None = None

    def __post_init__(self) -> None:
        self.metas = list(self.arrays.values())
        self.lead = lead = list(self.arrays).index(self.leader)
        every_dim = loops_of(self.metas[lead].shape, self.metas)
        terms = [every_dim[dim] for dim in sorted(self.dims, reverse=True)]
        rows = [loop for dim, loop in enumerate(every_dim) if dim not in self.dims]
        if not self.keep_order:
            terms.sort(key=lambda loop: loop.strides[lead])
        rows.sort(key=lambda loop: loop.strides[lead])
        self.rows, self.terms = (loops.merge(each, len(self.metas)) for each in (rows, terms))
        is_one_row = loops.count(self.rows) == 1
        self.along_x = is_one_row or self.terms[0].strides[lead] < self.rows[0].strides[lead]

    def kernel(self, make: Callable[[Layout], Kernel], may_pack_rows: bool = True) -> Kernel:
        """Returns the kernel that `make` gives for the widest packs that the tensors allow."""
        lanes = self._lanes() if self.along_x or may_pack_rows else 1
        layout = Layout(self, lanes)
        if lanes == 1:
            return make(layout)
        return if_aligned(make(layout), layout.packed, lambda: make(Layout(self, 1)))

    def _lanes(self) -> int:
        leader = self.metas[self.lead]
        near, far = (self.terms, self.rows) if self.along_x else (self.rows, self.terms)
        steps = list(zip(near[0].strides, self.metas, strict=True))
        if leader.numel < loops.LEAST_PACKED or not near[0].strides[self.lead]:
            return 1
        if any(step not in (0, meta.itemsize) for step, meta in steps):
            return 1

        def starts(loop: Loop) -> set[int]:
            """The loop's strides in the packed arrays, in elements."""
            return {loop.strides[at] // step for at, (step, _) in enumerate(steps) if step}

        def fits(lanes: int) -> bool:
            if self.along_x and len(near) == 1:  # The kernel finds each row's first whole pack.
                return all(len({n % lanes for n in starts(loop)}) == 1 for loop in far)
            strides = (n for loop in (*near[1:], *far) for n in starts(loop))
            return not any(n % lanes for n in (near[0].size, *strides))

        lanes = PACK_BYTES // max(leader.itemsize, 2)
        while not fits(lanes):
            lanes //= 2
        return lanes


class Layout:
    """The grid of some `Teams` whose threads take `lanes` elements at a time."""

    def __init__(self, teams: Teams, lanes: int) -> None:
        self.teams, self.lanes, self.packs_rows = teams, lanes, lanes > 1 and not teams.along_x
        rows, terms = teams.rows, teams.terms
        near = terms[0] if teams.along_x else rows[0]
        self.packed = [at for at, step in enumerate(near.strides) if step and lanes > 1]
        if self.packs_rows:
            rows = [rows[0].over_tiles(lanes), *rows[1:]]
        self.capacity = loops.capacity(rows, terms)
        self.names, values = loops.named_numbers(teams.constants)
        self.walks = loops.pack(rows, self.capacity) + loops.pack(terms, self.capacity) + values

        packs = pieces(loops.count(terms), 1 if self.packs_rows else lanes)
        side_by_side = 0 if teams.along_x else max(WARP_THREADS // lanes, 8)
        self.blocks, self.block, members = _arrange(loops.count(rows), packs, side_by_side)
        worth_while = min(
            packs // (members * PACKS_PER_MEMBER_OF_A_PART), members * PARTS_PER_MEMBER
        )
        self.useful_parts = max(1, min(full_grid() // max(self.blocks, 1), worth_while))

    def source(self, template: str, name: str, parts: int, more: Mapping[str, object]) -> Source:
        teams = self.teams
        each = (f"X({i}, {x.dtype.name}, {key})" for i, (key, x) in enumerate(teams.arrays.items()))
        definitions = {
            "FOR_EACH_ARRAY(X)": " ".join(each),
            "ARRAYS": len(teams.metas),
            "HAS_PARTS": int(parts > 1),
            "HAS_COMPLEX": int(any(meta.dtype.is_complex for meta in teams.metas)),
            "LEAD": teams.lead,
            "LEADER": teams.metas[teams.lead].dtype.name,
            "CONSTANTS": self.names,
            "OFFSET": loops.offset_type(teams.metas),
            "LANES": self.lanes,
            "PACKS_ROWS": int(self.packs_rows),
            "IS_PACKED": sum(1 << at for at in self.packed),
            "CAN_FAIL": int(teams.failure is not None),
            "MAX_LOOPS": self.capacity,
        }
        return instantiate(template, name, {**definitions, **more})

    def launch(self, source: Source, parts: int = 1, passes: int = 1) -> Kernel:
        """Returns a kernel that launches `passes` times, with rows that are cut into `parts`."""
        if parts == 1:
            return self._launcher(source, 1, False)
        device = self.teams.metas[self.teams.lead].device
        totals = dense((loops.count(self.teams.rows), parts, TOTAL_BYTES), dtypes.uint8, device)
        shared = totals, arrivals_meta(device)
        launches = [self._launcher(source, parts, each > 0, shared) for each in range(passes)]
        new_totals = scratch(totals)

        def kernel(*tensors: Tensor) -> None:
            partials = new_totals()
            for launch in launches:
                launch(*tensors, partials, arrivals(partials.device))

        return kernel

    def _launcher(
        self, source: Source, parts: int, is_second_pass: bool, more: Sequence[TensorMeta] = ()
    ) -> Kernel:
        teams, metas = self.teams, [*self.teams.metas, *more]
        return Launcher(
            source,
            (self.blocks, parts),
            self.block,
            metas,
            results=teams.results,
            updated=[*teams.updated, *range(len(teams.metas), len(metas))],
            constants=loops.words(is_second_pass, teams.along_x) + self.walks,
            failure=teams.failure,
        )


def _arrange(rows: int, packs: int, side_by_side: int) -> tuple[int, tuple[int, int], int]:
    """Returns the number of blocks, their shape in whole warps, and the size of a team.

    Teams that lie along y must leave room for `side_by_side` of them, to read whole cache lines.
    """
    room = BLOCK_THREADS // min(side_by_side or 1, power_of_two(rows))
    members = min(room, power_of_two(pieces(packs, PACKS_PER_MEMBER)))
    # With rows to spare, a team is at most a warp, and needs no barriers.
    if not side_by_side and rows * WARP_THREADS >= full_grid() * BLOCK_THREADS and packs <= 1024:
        members = min(members, WARP_THREADS)
    teams = max(min(BLOCK_THREADS // members, power_of_two(rows)), WARP_THREADS // members)
    block = (teams, members) if side_by_side else (members, teams)
    return min(full_grid(), pieces(rows, teams)), block, members


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
