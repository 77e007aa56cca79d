"""Sums of products over any dims, run by the kernels of `cuda_src/linalg/contraction.cuh`."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from refflow._cuda.kernels.templates.loop_nests import Loop, coalesce_dims
from refflow._cuda.runtime import driver
from refflow._cuda.runtime.launch import Launcher, if_aligned, scratch
from refflow._cuda.runtime.source import Source, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense

THREADS, WARP, AXIS_DIMS, IMAGE_DIMS, DIRECT_ROWS = 256, 32, 4, 3, 9  # These match the kernels.
PACK_BYTES, CACHE_LINE_BYTES = 16, 128
TILES = ((128, 128), (128, 64), (64, 64), (32, 32))
TERMS_PER_PART = 256  # With fewer, a second launch does not pay off.
MOST_PARTS = 512
STAGES = 3  # With so many, two blocks of the largest tile share a multiprocessor.
# Counts and coordinates below this leave room in 32 bits to mark a point outside the image.
NARROW_LIMIT = 2**29

# What each stride of a dim refers to. A point has three strides.
RESULT, A, B, BIAS, POINT = range(5)


def dim(size: int, result: int = 0, a: int = 0, b: int = 0, bias: int = 0) -> Loop:
    """Returns a dim with its stride in each tensor, in elements."""
    return Loop(size, (result, a, b, bias, *[0] * IMAGE_DIMS))


def across_image(plain: Loop, point: Sequence[int]) -> Loop:
    """Returns a dim whose every step also moves by `point` in the image of `a`."""
    return Loop(plain.size, (*plain.strides[:POINT], *point, *[0] * (IMAGE_DIMS - len(point))))


class Contraction(NamedTuple):
    """`result[batch, row, column] = bias + Σ a[batch, row, term] · b[batch, term, column]`."""

    batches: Sequence[Loop]
    rows: Sequence[Loop]
    columns: Sequence[Loop]
    terms: Sequence[Loop]
    origin: Shape = dim(1).strides  # The offsets at which all four indices are 0.
    image: Shape = ()  # `a` is 0 at a point outside it.
    skips_outside: bool = False  # If set, such a term is left out instead.

    def simplified(self) -> Contraction:
        """Merges dims, and sorts them in memory order.

        Rows that do not fit an axis become batches.
        """
        work = self if self._leaves_image() else self._without_image()
        rows = _merged(work.rows, A)
        return work._replace(
            batches=_merged([*work.batches, *rows[AXIS_DIMS:]], RESULT),
            rows=rows[:AXIS_DIMS],
            columns=_merged(work.columns, B),
            terms=_merged(work.terms, A),
        )

    def _leaves_image(self) -> bool:
        for i, size in enumerate(self.image, POINT):
            moves = [(each.size - 1) * each.strides[i] for each in (*self.rows, *self.terms)]
            low, high = (self.origin[i] + sum(end(m, 0) for m in moves) for end in (min, max))
            if low < 0 or high >= size:
                return True
        return False

    def _without_image(self) -> Contraction:
        """Drops an image that no term leaves, so that a 1x1 convolution becomes a plain product."""
        batches, rows, columns, terms = (
            [dim(each.size, *each.strides[:POINT]) for each in axis] for axis in self[:4]
        )
        return Contraction(batches, rows, columns, terms, dim(1, *self.origin[:POINT]).strides)

    @property
    def counts(self) -> Shape:
        return tuple(count(axis) for axis in self[:4])


def count(axis: Iterable[Loop]) -> int:
    return prod(each.size for each in axis)


def _merged(axis: Iterable[Loop], role: int) -> list[Loop]:
    return coalesce_dims(sorted(axis, key=lambda each: abs(each.strides[role])))


def _closest(axis: Sequence[Loop], role: int) -> float:
    """Returns the stride between neighbours along an axis."""
    return abs(axis[0].strides[role]) if axis else float("inf")


def source(element: str, tile: Shape | None, is_wide: bool = False) -> Source:
    """Returns the tiled kernel, or the direct one without a `tile`.

    A wide one has 64-bit indices.
    """
    index = "uint64" if is_wide else "uint32"
    definitions: dict[str, object] = {"ELEMENT": element, "INDEX": index, "MAX_LOOPS": 1}
    if tile is None:
        return instantiate("linalg/contraction_direct.cu", "direct_product", definitions)
    shape = {"TILE_ROWS": tile[0], "TILE_COLUMNS": tile[1]}
    return instantiate("linalg/contraction_tiled.cu", "tiled_product", definitions | shape)


def pipelined_source(
    element: str, tile: Shape, along_terms: Sequence[bool], writes_pairs: bool
) -> Source:
    definitions = {"ELEMENT": element, "INDEX": "uint32", "MAX_LOOPS": 1, "STAGES": STAGES}
    definitions |= {"TILE_ROWS": tile[0], "TILE_COLUMNS": tile[1], "WRITES_PAIRS": +writes_pairs}
    definitions |= {"A_ALONG_TERMS": +along_terms[0], "B_ALONG_TERMS": +along_terms[1]}
    definitions["SHARED_BYTES"] = _pipelined_bytes(tile)
    return instantiate("linalg/contraction_pipelined.cu", "pipelined_product", definitions)


def _pipelined_bytes(tile: Shape) -> int:
    """Each line has a padded run of terms in each stage, and its entries in the tables."""
    return sum(tile) * (STAGES * 80 + 24) + 32 * THREADS


def contract(
    contractions: Sequence[Contraction],
    result: TensorMeta,
    a: TensorMeta,
    b: TensorMeta,
    bias: TensorMeta | None,
) -> Kernel:
    """Returns a kernel of `(result, a, b)` and any bias, which runs the contractions in order."""
    metas = (result, a, b, bias or b)
    plans = [
        _Plan(piece, metas, bias is not None)
        for whole in contractions
        for piece in _within_axes(whole.simplified())
    ]
    launches = [plan.kernel(is_first=plan is plans[0]) for plan in plans]

    def kernel(result: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
        for launch in launches:
            launch(result, a, b, b if bias is None else bias)

    return kernel


def _within_axes(whole: Contraction) -> Iterable[Contraction]:
    """Splits off the shortest batch dims for the host to loop over, until four are left."""
    batches = list(whole.batches)
    outer = sorted(batches, key=lambda each: each.size)[:-AXIS_DIMS]
    for each in outer:
        batches.remove(each)
    for index in itertools.product(*(range(each.size) for each in outer)):
        moves = ([i * s for s in each.strides] for i, each in zip(index, outer, strict=True))
        origin = tuple(map(sum, zip(whole.origin, *moves, strict=True)))
        yield whole._replace(batches=batches, origin=origin)


class _Plan:
    """The choice of kernel, grid and number of parts for a contraction."""

    def __init__(self, work: Contraction, metas: Sequence[TensorMeta], has_bias: bool) -> None:
        self.work, self.metas, self.has_bias = work, metas, has_bias
        self.dtype = metas[RESULT].dtype
        batches, rows, columns, terms = work.counts
        self.outputs = batches * rows * columns
        self.is_wide = self._reach() >= NARROW_LIMIT
        self.readings = [self._reading(A, work.rows), self._reading(B, work.columns)]
        multiprocessors = driver.gpu().multiprocessors

        if columns <= 2 or (columns <= 8 and rows <= DIRECT_ROWS):
            self.tile, busy = None, 4 * multiprocessors
            nearest = min(_closest(work.rows, A), _closest(work.batches, A))
            leeway = 4 if terms > rows else 1  # Single threads would be too few.
            by_warps = terms >= 2 * WARP and _closest(work.terms, A) < leeway * nearest
            self.readings[0] = (by_warps, False)
            members = WARP if by_warps else 1
            self.blocks = pieces(batches * columns * pieces(rows, DIRECT_ROWS) * members, THREADS)
            least = 32 * members
        else:
            tile, busy, least = self._tile(multiprocessors), 2 * multiprocessors, TERMS_PER_PART
            self.tile, self.blocks = tile, self._tiles(tile)
        parts = max(1, min(busy // self.blocks, terms // least, MOST_PARTS))
        # A whole number of steps and packs.
        self.terms_per_part = pieces(pieces(terms, parts), WARP) * WARP
        self.parts = pieces(terms, self.terms_per_part) if terms else 1

    def _reach(self) -> int:
        """Returns the largest count, coordinate or offset, with offsets scaled to the
        same limit.
        """
        work = self.work
        spans = (meta.nbytes // self.dtype.itemsize // 8 for meta in self.metas)
        moves = [
            abs(work.origin[i])
            + sum(each.size * abs(each.strides[i]) for each in (*work.rows, *work.terms))
            for i in range(POINT, POINT + IMAGE_DIMS)
        ]
        return max(*work.counts, self.outputs // 4, *spans, *moves, *work.image)

    def _tiles(self, tile: Shape) -> int:
        batches, rows, columns, _ = self.work.counts
        return batches * pieces(rows, tile[0]) * pieces(columns, tile[1])

    def _tile(self, multiprocessors: int) -> Shape:
        """Returns the largest tile that is over half full and gives every
        multiprocessor a block.
        """
        _, rows, columns, terms = self.work.counts
        parts = max(1, terms // TERMS_PER_PART)
        for tile in TILES[2:] if self.is_wide or self.dtype.itemsize == 8 else TILES:
            is_full = 2 * rows > tile[0] and 2 * columns > tile[1]
            if is_full and self._tiles(tile) * parts >= multiprocessors:
                return tile
        return TILES[-1]

    def _scatter(self, axis: Sequence[Loop], role: int) -> float:
        """Returns how many cache lines a warp touches per element when it reads along this axis."""
        offsets = [0]
        for each in axis:
            steps = range(min(each.size, WARP))
            offsets = [i * each.strides[role] + offset for i in steps for offset in offsets][:WARP]
        lines = {offset * self.dtype.itemsize // CACHE_LINE_BYTES for offset in offsets}
        return len(lines) / max(len(offsets), 1)

    def _reading(self, role: int, lines: Sequence[Loop]) -> tuple[bool, bool]:
        """Returns the fields of `Reading`."""
        work, pack = self.work, PACK_BYTES // self.dtype.itemsize
        along_terms = self._scatter(work.terms, role) < self._scatter(lines, role)
        near, far = (work.terms, lines) if along_terms else (lines, work.terms)
        if not near or near[0].strides[role] != 1 or (role == A and any(near[0].strides[POINT:])):
            return along_terms, False
        strides = [each.strides[role] for each in (*near[1:], *far, *work.batches)]
        return along_terms, not any(n % pack for n in (near[0].size, work.origin[role], *strides))

    def _constants(self, is_second_launch: bool) -> bytes:
        work = self.work
        words = [is_second_launch, self.parts, self.terms_per_part, self.has_bias]
        words += [
            work.skips_outside,
            _closest(work.rows, RESULT) < _closest(work.columns, RESULT),
            _closest(work.batches, A) < _closest(work.rows, A),
            *self.readings[0],
            *self.readings[1],
            *(*work.image, 1, 1, 1)[:IMAGE_DIMS],
            *work.origin,
        ]
        for axis in work[:4]:
            words.append(count(axis))
            for each in (*axis, *[dim(1)] * (AXIS_DIMS - len(axis))):
                words += [*_divisor(max(each.size, 1)), *each.strides]
        code, modulus = ("Q", 2**64) if self.is_wide else ("I", 2**32)
        words += [0] * (len(words) % 2)  # The struct's size is a multiple of a pointer's.
        return struct.pack(f"{len(words)}{code}", *(word % modulus for word in words))

    def kernel(self, is_first: bool) -> Kernel:
        """Returns a kernel of all four tensors.

        Unless it `is_first`, it keeps what others wrote.
        """

        def general() -> Kernel:
            return self._launches(source(self.dtype.name, self.tile, self.is_wide), 0, is_first)

        along_terms, in_packs = zip(*self.readings, strict=True)
        is_narrow = self.dtype in (dtypes.float16, dtypes.bfloat16) and not self.is_wide
        is_large = self.tile in TILES[:-1] and driver.gpu().capability >= (8, 0)
        if not (self.tile and is_narrow and is_large and all(in_packs)):
            return general()
        code = pipelined_source(self.dtype.name, self.tile, along_terms, self._has_pairs())
        pipelined = self._launches(code, _pipelined_bytes(self.tile), is_first)
        return if_aligned(pipelined, (RESULT, A, B), general)

    def _has_pairs(self) -> bool:
        """Returns whether each even column and the next are an aligned pair in the result."""
        work, (near, *far) = self.work, self.work.columns
        strides = [each.strides[RESULT] for each in (*far, *work.rows, *work.batches)]
        is_even = not any(n % 2 for n in (near.size, work.origin[RESULT], *strides))
        return is_even and near.strides[RESULT] == 1 and self.parts == 1 and not work.skips_outside

    def _launches(self, code: Source, shared_bytes: int, is_first: bool) -> Kernel:
        result, a, b, bias = self.metas

        def launch(grid: Shape, *metas: TensorMeta, keeps: bool, is_second: bool = False) -> Kernel:
            return Launcher(
                code,
                grid,
                (THREADS,),
                metas,
                results=0 if keeps else 1,
                updated=(0,) if keeps else (),
                constants=self._constants(is_second),
                shared_bytes=0 if is_second else shared_bytes,
            )

        if self.parts == 1:
            return launch((self.blocks,), result, a, b, bias, keeps=not is_first)
        # For integers, only its size matters.
        sum_type = dtypes.float64 if self.dtype.itemsize == 8 else dtypes.float32
        sums = dense((self.parts, self.outputs), sum_type, result.device)
        new_sums = scratch(sums)
        in_parts = launch((self.blocks, self.parts), sums, a, b, bias, keeps=False)
        grid = (pieces(self.outputs, THREADS),)
        add_up = launch(grid, result, sums, b, bias, keeps=not is_first, is_second=True)

        def kernel(result: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> None:
            partials = new_sums()
            in_parts(partials, a, b, bias)
            add_up(result, partials, b, bias)

        return kernel


def _divisor(size: int) -> Shape:
    """Returns `size`, and `m` and `s` with `n // size == ((n * m >> 32) + n) >> s` in 31 bits."""
    shift = (size - 1).bit_length()
    return size, (((1 << shift) - size) << 32) // size + 1, shift
