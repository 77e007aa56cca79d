"""The scope of one trace's symbols, which notes each decision that Python takes on them."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, NamedTuple

from refflow.core.tensor import Tensor, dtypes
from refflow.onnx.errors import OnnxExporterError, Origin
from refflow.onnx.sizes.bounds import Interval, bounds_of, direction_of
from refflow.onnx.sizes.expressions import (
    COMPARISONS,
    POLYNOMIAL,
    SIZE,
    Symbol,
    apply,
    describe,
    evaluate,
    is_integer,
    is_symbol,
    sizes_in,
)
from refflow.onnx.sizes.shadowing import Shadows
from refflow.ops.rules.operands import constant

_LARGEST_SIZE = 1 << 40
_NEGATIONS = {"<=": "<", "<": "<=", "==": "!=", "!=": "=="}  # These also swap the operands.


class Caller(Enum):
    """Whose code is comparing sizes."""

    MODEL = auto()
    """The model's code. Any decision that cannot be proved becomes a condition."""

    OP = auto()
    """An op. Its general path also serves sizes of 0 and 1, and sizes that happen to be equal, so
    declining a shortcut needs no condition."""

    RULE = auto()
    """An export rule, for which sizes are equal only if they provably are."""


class Condition(NamedTuple):
    """What the file checks, with the code that relies on it."""

    holds: Symbol
    origin: Origin
    is_the_models: bool  # If not, it comes from an op, which would usually raise without it.

    @property
    def text(self) -> str:
        return describe(self.holds)


class Constraints:
    """`origin` tells which code is running, and `make_tensor` turns a symbol into a 0-d tensor.

    With `ignores_ones`, ops are told that no dynamic size is 1, even if it is in the example.
    """

    def __init__(
        self,
        origin: Callable[[], Origin],
        make_tensor: Callable[[Symbol, dtypes.dtype], Tensor],
        shadows: Shadows,
        ignores_ones: bool,
    ) -> None:
        self._origin, self._make_tensor = origin, make_tensor
        self._shadows, self._ignores_ones = shadows, ignores_ones
        self.caller, self.is_closed = Caller.MODEL, False
        self.has_ignored_one = False
        self.symbols: list[Symbol] = []
        self.ranges: dict[int, Interval] = {}  # Each size's range, by its `number`.
        self.shape_sizes: set[int] = set()  # The symbols that have been part of a shape.
        self.error: OnnxExporterError | None = None  # The first decision that fixed a size.
        self._conditions: dict[object, Condition] = {}
        self._interned: dict[object, Symbol] = {}
        self._bounds: dict[int, Interval] = {}

    @property
    def conditions(self) -> list[Condition]:
        return list(self._conditions.values())

    @contextmanager
    def within(self, caller: Caller) -> Iterator[None]:
        outer, self.caller = self.caller, caller
        try:
            yield
        finally:
            self.caller = outer

    # Making symbols

    def intern(self, kind: str, args: tuple[Any, ...], value: Any) -> Symbol:
        names = [x.number if is_symbol(x) else (type(x), repr(x)) for x in args]
        key = kind, args if kind == POLYNOMIAL else tuple(names)
        if key not in self._interned:
            self._interned[key] = Symbol(self, kind, args, value)
            self.symbols.append(self._interned[key])
        return self._interned[key]

    def new_size(self, name: str, value: int) -> Symbol:
        """Creates a size that the file reads from a tensor. It is assumed to be at least 1."""
        size = self.intern(SIZE, (name,), value)
        self.ranges.setdefault(size.number, (1, math.inf))
        self.shape_sizes.add(size.number)
        return size

    def to_tensor(self, symbol: Symbol, dtype: dtypes.dtype) -> Tensor:
        return constant(symbol.value, dtype) if self.is_closed else self._make_tensor(symbol, dtype)

    def bounds(self, number: Any) -> Interval:
        if not is_symbol(number):
            return number, number
        if number.number not in self._bounds:
            self._bounds[number.number] = bounds_of(number)
        return self._bounds[number.number]

    # Decisions

    def answer(self, kind: str, a: Any, b: Any) -> bool | None:
        """Returns the result of a comparison if it needs no condition, or else None."""
        if not (is_integer(a) and is_integer(b)):
            limit = b if is_symbol(a) else a
            is_trivial = not is_symbol(limit) and not math.isfinite(limit)
            return bool(apply(kind, a, b).value) if is_trivial else None
        low, high = self.bounds(a - b)
        if self.caller is not Caller.MODEL:
            low, high = self._without_ones(a, b, low, high)
        if kind == "<=":
            return True if high <= 0 else False if low > 0 else None
        if kind == "<":
            return True if high < 0 else False if low >= 0 else None
        if low == high == 0:
            return kind == "=="
        differ = low > 0 or high < 0 or self.caller is Caller.RULE
        if differ or (self.caller is Caller.OP and apply("!=", a, b).value):
            return kind == "!="
        return None

    def _without_ones(self, a: Any, b: Any, low: Any, high: Any) -> Interval:
        """Narrows the bounds on `a - b`, assuming that a size compared with 0 or 1 is larger."""
        size, small = (a, b) if is_symbol(a) else (b, a)
        if is_symbol(small) or small not in (0, 1) or self.bounds(size)[1] <= small:
            return low, high
        atoms = [at for key, _ in size.args for at in key] if size.kind == POLYNOMIAL else []
        is_product = len(size.args) == 1 and atoms and size.args[0][1] > 0
        if size.number not in self.shape_sizes and not (
            is_product and self.shape_sizes.issuperset(atoms)
        ):
            return low, high
        if size.value <= small:
            if not self._ignores_ones:
                return low, high
            self.has_ignored_one = True
        return (max(low, 1), high) if size is a else (low, min(high, -1))

    def decide(self, comparison: Symbol) -> bool:
        """Returns the comparison's result for the example, which the file will then require."""
        self._shadows.suggest("min", "max")
        holds = comparison
        if not comparison.value:
            holds = apply(_NEGATIONS[comparison.kind], *reversed(comparison.args))
        self._assume(holds)
        return bool(comparison.value)

    def _assume(self, holds: Symbol) -> None:
        """Requires a true comparison. A lower bound on a minimum becomes one on each argument."""
        a, b = holds.args
        if holds.kind in ("<", "<=") and is_symbol(b) and b.kind == "min":
            for each in filter(is_symbol, (apply(holds.kind, a, x) for x in b.args)):
                self._assume(each)
        elif not self._narrow(holds):
            self._require(holds.number, holds)

    def fix(self, symbol: Symbol, *builtins: str) -> Any:
        """Specializes a symbol to the example's value, since one of `builtins` needs a number."""
        if self.is_closed or (is_integer(symbol) and len(set(self.bounds(symbol))) == 1):
            return symbol.value
        self._shadows.suggest(*builtins)
        if symbol.kind in COMPARISONS:
            return self.decide(symbol)
        if not self._narrow(apply("==", symbol, symbol.value)):
            self._refuse(f"it needs {describe(symbol)} as a plain number")
        return symbol.value

    def hash(self, symbol: Symbol) -> int:
        """Specializes the symbol, because a failed lookup in a dict is a hidden branch."""
        return hash(self.fix(symbol) if self.caller is Caller.MODEL else symbol.value)

    def _narrow(self, holds: Symbol) -> bool:
        """Turns a condition into a range for one size, if it is monotonic in that size."""
        sizes = list(sizes_in([holds]).values())
        a, b = holds.args
        if len(sizes) != 1 or not (is_integer(a) and is_integer(b)) or direction_of(a - b) is None:
            return False
        (size,) = sizes
        low, high = self.ranges[size.number]
        if holds.kind == "!=":  # This is a range only if it excludes one end of the present range.
            holds = apply("<", a, b) if (a - b).value < 0 else apply("<", b, a)
            far = low if not evaluate(holds, low) else min(high, _LARGEST_SIZE)
            if evaluate(a - b, far):
                return False
        below = range(low, size.value + 1)
        above = range(size.value, min(high, _LARGEST_SIZE) + 1)
        first = below[bisect_left(below, True, key=lambda n: evaluate(holds, n))]
        last = above[bisect_left(above, True, key=lambda n: not evaluate(holds, n)) - 1]
        if first == last:
            self._refuse(f"it holds only if the dynamic size {describe(size)} is exactly {first}")
            return True
        if first > low:
            self._require((size.number, "lowest"), apply("<=", first, size))
        if last < above[-1]:
            self._require((size.number, "highest"), apply("<=", size, last))
        self.ranges[size.number] = first, last if last < above[-1] else high
        self._bounds.clear()
        return True

    def _require(self, key: object, holds: Symbol) -> None:
        is_the_models = self.caller is Caller.MODEL
        is_the_models |= key in self._conditions and self._conditions[key].is_the_models
        self._conditions[key] = Condition(holds, self._origin(), is_the_models)

    def _refuse(self, reason: str) -> None:
        """Records an error. The trace goes on, since a shadowed built-in may avoid it next time."""
        self.error = self.error or self._origin().error(reason)
