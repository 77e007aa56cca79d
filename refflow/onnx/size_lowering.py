"""Emits the operators that compute symbolic sizes, and those that check conditions on them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from refflow.onnx.sizes.expressions import (
    COMPARISONS,
    POLYNOMIAL,
    SIZE,
    Symbol,
    is_at_least,
    is_integer,
    is_symbol,
)

if TYPE_CHECKING:
    from refflow.onnx.program import Program, Var
    from refflow.onnx.sizes.constraints import Condition

_INT64, _FLOAT64 = np.dtype(np.int64), np.dtype(np.float64)
_INTEGER_KINDS = "//", "%", "min", "max", *COMPARISONS
_OPERATORS = {
    "%": "Mod",
    "min": "Min",
    "max": "Max",
    "+": "Add",
    "-": "Sub",
    "*": "Mul",
    "/": "Div",
    "**": "Pow",
    "sqrt": "Sqrt",
    "log": "Log",
    "exp": "Exp",
    "round": "Round",
    "<=": "LessOrEqual",
    "<": "Less",
    "==": "Equal",
    "!=": "Equal",
}


class SizeLowering:
    """Each number becomes a vector of one element, so that a shape is just their concatenation."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._sources: dict[int, tuple[Var, int]] = {}
        self._made: dict[int, Var] = {}

    def define(self, size: Symbol, var: Var, dim: int) -> None:
        """Says that the file finds a size in this dim of a tensor."""
        self._sources.setdefault(size.number, (var, dim))

    def vector(self, numbers: Sequence[Any]) -> Var:
        if not any(map(is_symbol, numbers)):
            return self._program.constant(np.array(numbers, _INT64))
        first, *rest = (self._single(each, _INT64) for each in numbers)
        return first.apply("Concat", *rest, axis=0).shaped([len(numbers)]) if rest else first

    def scalar(self, number: Symbol, dtype: np.dtype[Any]) -> Var:
        return self._single(number, dtype).reshape(())

    def _single(self, number: Any, dtype: np.dtype[Any]) -> Var:
        if not is_symbol(number):
            return self._program.constant(np.array([number], dtype))
        if number.number not in self._made:
            self._made[number.number] = self._compute(number).shaped([1])
        return self._made[number.number].cast(dtype)

    def _compute(self, symbol: Symbol) -> Var:
        kind = symbol.kind
        if kind == SIZE:
            var, dim = self._sources[symbol.number]
            return var.several("Shape", [_INT64])[0].apply("Gather", [dim])
        if kind == POLYNOMIAL:
            products = []
            for key, factor in reversed(symbol.args):
                factors = [symbol.scope.symbols[at] for at in key] + [factor] * (
                    factor != 1 or not key
                )
                products.append(reduce(operator.mul, [self._single(x, _INT64) for x in factors]))
            return reduce(operator.add, products)
        is_exact = all(map(is_integer, symbol.args)) and kind in _INTEGER_KINDS
        x, *others = (self._single(each, _INT64 if is_exact else _FLOAT64) for each in symbol.args)
        if kind == "//":  # ONNX's `Div` rounds towards zero, but its `Mod` is Python's.
            is_positive = all(is_at_least(each, 0) for each in symbol.args)
            return (x if is_positive else x - x.apply("Mod", *others)) / others[0]
        if kind == "floor":
            whole = x.cast(_INT64)
            return whole - (x < whole.cast(_FLOAT64)).cast(_INT64)
        if kind == "log2":  # Powers of two must come out exact, since the result is often rounded.
            found = x.apply("Log") / math.log(2)
            nearest = found.apply("Round")
            return x.like(2).apply("Pow", nearest).equals(x).where(nearest, found)
        made = x.apply(_OPERATORS[kind], *others)
        if kind == "**" and is_integer(symbol):
            made = made.apply("Round")
        return ~made if kind == "!=" else made

    def enforce(self, conditions: Sequence[Condition], outputs: list[Var]) -> list[Var]:
        """Returns the outputs, each made to depend on a check of every condition.

        ONNX has no assertion. A failed condition reads beyond the end of a table instead, in a
        node whose name the runtime puts in its error. ONNX Runtime evaluates the input that is
        listed last in the file first, so the checks run before the model can fail in another way.
        """
        shapes, zeros = [x.several("Shape", [_INT64])[0] for x in outputs], []
        for condition in conditions:
            self._program.origin = condition.origin
            index = 1 - self._single(condition.holds, _INT64)
            zeros.append(self.vector([0]).apply("Gather", index))
            zeros[-1].source.name = f"the inputs must satisfy {condition.text}"
        zero = reduce(operator.add, zeros)
        return [x.apply("Reshape", shape + zero) for x, shape in zip(outputs, shapes, strict=True)]
