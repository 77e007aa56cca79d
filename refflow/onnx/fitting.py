"""From programs for several sizes, one program for all.

They must have the same operators, and may differ only in their constants: shapes, the ends of
slices, counts. Each such number is fitted as a function of the dynamic sizes that is linear in
every one of them. Two sizes for each decide that function, and a further capture checks it.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import reduce
from itertools import product, zip_longest

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.onnx.axes import Sizes, Trial
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import CONSTANT, INT64, Operator, Program, Wire, concat

Polynomial = dict[tuple[int, ...], Fraction]
"""The coefficient of each product of variables, which are given by their numbers."""

_MOST_NUMBERS = 128  # in a constant that is fitted element by element


def first_difference(a: Program, b: Program) -> Operator | None:
    """The first operator that does not match its counterpart, the values of constants aside."""
    places = [
        {
            wire: (at, n)
            for at, each in enumerate(p.operators)
            for n, wire in enumerate(each.outputs)
        }
        for p in (a, b)
    ]

    def key(each: Operator, place: Mapping[Wire, tuple[int, int]]) -> object:
        inputs = [wire and place[wire] for wire in each.inputs]
        return each.kind, each.attributes, inputs, [wire.dtype for wire in each.outputs]

    for x, y in zip_longest(a.operators, b.operators):
        if x is None or y is None or key(x, places[0]) != key(y, places[1]):
            return x or y
    if [places[0][wire] for wire in a.outputs] != [places[1][wire] for wire in b.outputs]:
        return a.operators[-1]
    return None


def generalise(programs: Mapping[Sizes, Program], trial: Trial) -> Program:
    """Rewrites the first program. The others' operators must match it."""
    first = next(iter(programs.values()))
    rows = list(zip(*(program.operators for program in programs.values()), strict=True))
    fitter = _Fitter(first, list(programs), trial)
    for row in rows:
        if row[0].kind == "Reshape":
            _loosen(row)
    first.operators = [wire.source for wire in first.inputs]
    replaced: dict[Wire | None, Wire] = {}
    for row in rows[len(first.inputs) :]:
        each = row[0]
        first.origin = each.origin
        if each.kind == CONSTANT and not _are_equal(arrays := [x.outputs[0].array for x in row]):
            try:
                replaced[each.outputs[0]] = fitter.constant(arrays)
            except InexpressibleError as reason:
                raise each.origin.error(str(reason)) from None
        else:
            each.inputs = [replaced.get(wire, wire) for wire in each.inputs]
            first.operators.append(each)
    first.outputs = [replaced.get(wire, wire) for wire in first.outputs]
    return first


def _are_equal(arrays: Sequence[Array]) -> bool:
    first, *rest = arrays
    return all(x.shape == first.shape and x.tobytes() == first.tobytes() for x in rest)


def _loosen(reshapes: Sequence[Operator]) -> None:
    """`Reshape` can work sizes out by itself: 0 is that of its input, and -1 is what remains."""
    olds = [each.outputs[0].first._shape or () for each in reshapes]
    news = [each.outputs[0].shape for each in reshapes]
    if len(set(map(len, news))) > 1 or any(0 in shape for shape in news):
        return
    varying = [dim for dim, sizes in enumerate(zip(*news, strict=True)) if len(set(sizes)) > 1]
    pairs = list(zip(olds, news, strict=True))
    marks = {
        dim: 0 for dim in varying if all(old[dim : dim + 1] == (new[dim],) for old, new in pairs)
    }
    marks |= dict.fromkeys([dim for dim in varying if dim not in marks][-1:], -1)
    for each, shape in zip(reshapes, news, strict=True):
        assert each.inputs[1] is not None
        each.inputs[1].array = np.array([marks.get(dim, n) for dim, n in enumerate(shape)], INT64)


class _Fitter:
    def __init__(self, program: Program, points: list[Sizes], trial: Trial) -> None:
        self.program, self.points, self.trial = program, points, trial

    def constant(self, arrays: Sequence[Array]) -> Wire:
        """What computes each of these arrays from the sizes at its point."""
        first, shapes = arrays[0], [x.shape for x in arrays]
        if len(set(shapes)) == 1 and first.size <= _MOST_NUMBERS:
            columns = zip(*(x.ravel().tolist() for x in arrays), strict=True)
            numbers = [self._number(column, first.dtype) for column in columns]
            return concat(numbers, 0).reshape(first.shape)
        if len(set(map(len, shapes))) == 1 and all(x.size for x in arrays):
            sizes = self.constant([np.array(shape, INT64) for shape in shapes])
            if all((x == x.flat[0]).all() for x in arrays):
                return self.constant([np.array(x.flat[0]) for x in arrays]).apply("Expand", sizes)
            if all(np.array_equal(x.ravel(), np.arange(x.size)) for x in arrays):
                count = self.constant([np.array(x.size, INT64) for x in arrays])
                counted = count.like(0).apply("Range", count, 1)
                return counted.cast(first.dtype).apply("Reshape", sizes)
        raise InexpressibleError(
            f"it uses a table of shape {first.shape}, made outside any op, that is another at "
            f"{self.trial.describe(self.points[0])} than at other sizes"
        )

    def _number(self, values: Sequence[float], dtype: np.dtype[np.generic]) -> Wire:
        """As a vector of one element."""
        if _are_equal([np.array(each) for each in values]):
            return self.program.constant(np.array(values[:1], dtype))
        polynomial = self._fitted(values)
        divisor = math.lcm(*(each.denominator for each in polynomial.values()))
        terms = []
        for variables, coefficient in polynomial.items():
            factors = [self._size(each) for each in variables]
            if coefficient * divisor != 1 or not factors:
                factors.append(self.program.constant(np.array([int(coefficient * divisor)], INT64)))
            terms.append(reduce(operator.mul, factors))
        total = reduce(operator.add, terms)
        if dtype.kind not in "biu":
            total = total.cast(np.dtype(np.float64))
        return (total if divisor == 1 else total / divisor).shaped([1]).cast(dtype)

    def _fitted(self, values: Sequence[float]) -> Polynomial:
        seen = dict(zip(self.points, values, strict=True))
        if all(map(math.isfinite, values)):
            polynomial = _through({corner: Fraction(seen[corner]) for corner in self.trial.corners})
            if all(_at(polynomial, point) == value for point, value in seen.items()):
                return polynomial
        listed = "; ".join(f"{value} at {self.trial.describe(at)}" for at, value in seen.items())
        raise InexpressibleError(f"it uses a number that is not linear in the sizes: {listed}")

    def _size(self, variable: int) -> Wire:
        axis = self.trial.variables[variable][0]
        (shape,) = self.program.inputs[axis.input].several("Shape", [INT64])
        return shape.apply("Gather", [axis.dim])


def _through(values: Mapping[Sizes, Fraction]) -> Polynomial:
    """Lagrange's polynomial through the corners of a box, multiplied out."""
    ends = [set(sizes) for sizes in zip(*values, strict=True)]
    found: Polynomial = {}
    for corner, value in values.items():
        others = [sum(pair) - own for pair, own in zip(ends, corner, strict=True)]
        scale = value / math.prod(map(operator.sub, corner, others))
        for chosen in product((False, True), repeat=len(corner)):
            variables = tuple(at for at, each in enumerate(chosen) if each)
            rest = math.prod(-other for at, other in enumerate(others) if at not in variables)
            found[variables] = found.get(variables, 0) + scale * rest
    return {variables: each for variables, each in found.items() if each}


def _at(polynomial: Polynomial, sizes: Sizes) -> Fraction:
    terms = (c * math.prod(sizes[at] for at in variables) for variables, c in polynomial.items())
    return sum(terms, Fraction())
