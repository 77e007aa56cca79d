"""Divides a large case along a dim whose slices are independent, such as the batch or the heads.

Nothing is known about a user's function, so each possible division is tried on a miniature of the
case. It is accepted if the pieces' results, joined, equal the result of the whole miniature.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.exact import TooLargeError
from refflow.oracle.bounds.rounding import Profile, is_inexact
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input

LARGEST_STEP = 1 << 24
"""A case is divided, if it can be, when one of its steps has more elements than this."""

_MINIATURE = 16  # The length of a dim in a miniature.


class Chunk(NamedTuple):
    truth: Truth
    starts: Mapping[str, tuple[int, ...]]  # For each result, where this piece begins in the whole.

    def slices(self, label: str) -> tuple[slice, ...]:
        shape = self.truth.outcome.results[label].array.shape
        return tuple(
            slice(at, at + size) for at, size in zip(self.starts[label], shape, strict=True)
        )


class _Division(NamedTuple):
    dim: int
    # The first input is cut evenly. Pieces may share slices of the others, as query heads share
    # keys in grouped-query attention.
    inputs: tuple[Input, ...]
    pieces: int

    def cases(self, case: Case) -> Iterator[Case]:
        for piece in range(self.pieces):
            cut = {}
            for x in self.inputs:
                size = x.base.shape[self.dim]
                start = piece * size // self.pieces
                stop = max((piece + 1) * size // self.pieces, start + 1)
                cut[x] = Input(x.base[(slice(None),) * self.dim + (slice(start, stop),)], x.dtype)
            yield case.with_inputs(cut)


def chunks(case: Case, profile: Profile) -> list[Chunk]:
    """Evaluates a case, in pieces if it is large.

    If the reference raises on a piece, only that piece is returned.
    """
    try:
        truth = Truth(case, profile=profile, limit=LARGEST_STEP)
    except TooLargeError as error:
        fewest = math.ceil(error.numel / LARGEST_STEP)
    else:
        return [whole(truth)]
    for division in _divisions(case, fewest):
        if (dims := _result_dims(case, division)) is not None:
            return _joined([chunks(each, profile) for each in division.cases(case)], dims)
    return [whole(Truth(case, profile=profile))]


def shape_of(pieces: list[Chunk], label: str) -> tuple[int, ...]:
    return tuple(each.stop for each in pieces[-1].slices(label))


def whole(truth: Truth) -> Chunk:
    return Chunk(truth, {at: (0,) * x.array.ndim for at, x in truth.outcome.results.items()})


def _joined(parts: list[list[Chunk]], dims: Mapping[str, int]) -> list[Chunk]:
    joined, offsets = [], dict.fromkeys(dims, 0)
    for part in parts:
        for truth, starts in part:
            if truth.outcome.raised:
                return [Chunk(truth, starts)]
            moved = {label: list(start) for label, start in starts.items()}
            for label, dim in dims.items():
                moved[label][dim] += offsets[label]
            joined.append(Chunk(truth, {label: tuple(start) for label, start in moved.items()}))
        for label, dim in dims.items():
            offsets[label] += shape_of(part, label)[dim]
    return joined


def _divisions(case: Case, fewest: int) -> Iterator[_Division]:
    inputs = list(case.inputs.values())
    seen = set()
    for lead in inputs[:3]:
        shape = lead.base.shape
        for dim, size in enumerate(shape[:-1] or shape):
            pieces = next(
                (n for n in range(fewest, 2 * fewest) if size % n == 0), min(fewest, size)
            )
            others = [x for x in inputs if x is not lead and x.base.ndim > dim]
            alike = [x for x in others if x.base.shape[: dim + 1] == shape[: dim + 1]]
            shared = [
                x
                for x in others
                if x in alike
                or (x.base.ndim == len(shape) and size % max(x.base.shape[dim], 1) == 0)
            ]
            same_rank = [x for x in alike if x.base.ndim == len(shape)]
            for chosen in (shared, alike, same_rank, []):
                if pieces > 1 and (key := (dim, frozenset([lead, *chosen]))) not in seen:
                    seen.add(key)
                    yield _Division(dim, (lead, *chosen), pieces)


def _miniatures(case: Case, division: _Division) -> Iterator[tuple[Case, _Division]]:
    """Yields miniatures of the case, each with its division.

    Each shortens the dims that have one of the long sizes. The last shortens the divided dim.
    """
    inputs = list(case.inputs.values())
    sizes = {size for x in inputs for size in x.base.shape if size > 4 * _MINIATURE}
    for long in [*sorted(sizes, reverse=True), None]:
        small = {}
        for x in inputs:
            index = [slice(_MINIATURE if size == long else None) for size in x.base.shape]
            if x in division.inputs:
                index[division.dim] = slice(None if long else _MINIATURE)
            small[x] = Input(x.base[(*index, ...)], x.dtype)
        cut = tuple(small[x] for x in division.inputs)
        pieces = division.pieces if long else 2
        yield case.with_inputs(small), _Division(division.dim, cut, pieces)


def _result_dims(case: Case, division: _Division) -> dict[str, int] | None:
    """Returns the dim along which each result is divided, or None if the division is not valid."""
    for miniature, divided in _miniatures(case, division):
        try:
            outcome = Truth(miniature, limit=LARGEST_STEP).outcome
            if outcome.raised:
                continue
            parts = [Truth(each, limit=LARGEST_STEP).outcome for each in divided.cases(miniature)]
        except TooLargeError:
            continue
        if any(part.results.keys() != outcome.results.keys() for part in parts):
            return None
        dims = {
            label: _joining_dim([part.results[label].array for part in parts], value.array)
            for label, value in outcome.results.items()
        }
        return None if -1 in dims.values() else dims
    return None


def _joining_dim(pieces: list[Array], expected: Array) -> int:
    """Returns the dim along which the pieces join to give `expected`, or -1."""
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0) if is_inexact(expected) else 0
    for dim in range(expected.ndim):
        with suppress(ValueError):  # The shapes do not fit together along this dim.
            joined = np.concatenate(pieces, dim)
            if joined.shape == expected.shape and np.allclose(
                joined, expected, rtol=0, atol=1e-12 * largest, equal_nan=True
            ):
                return dim
    return -1
