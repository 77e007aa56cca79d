"""Proves bounds on integer expressions, and whether they are monotonic.

The proofs are incomplete. What they miss only leaves a condition for the file to check at run time.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any

from refflow.onnx.sizes.expressions import (
    COMPARISONS,
    POLYNOMIAL,
    SIZE,
    Symbol,
    atoms_in,
    is_symbol,
    terms_of,
)

Interval = tuple[Any, Any]  # Either end may be infinite.

_MAX_CASE_SPLITS = 6  # Each `min` or `max` that is split doubles the work.
_ALL: Interval = -math.inf, math.inf


def bounds_of(number: Any) -> Interval:
    if not is_symbol(number):
        return number, number
    return -_upper(-number, _MAX_CASE_SPLITS), _upper(number, _MAX_CASE_SPLITS)


def _upper(number: Any, splits: int) -> Any:
    """Returns an upper bound. Substituting for the outermost atom lets its terms cancel."""
    if not is_symbol(number):
        return number
    best = _interval(number)[1]
    if found := _last_linear_atom(number):
        atom, factor, rest = found
        if atom.kind in ("min", "max") and splits:
            cases = [_upper(rest + factor * each, splits - 1) for each in atom.args]
            best = min(best, min(cases) if (atom.kind == "min") == (factor > 0) else max(cases))
        elif atom.kind == "%" and splits and _upper(-atom.args[1], splits - 1) <= 0:
            extreme = atom.args[1] - 1 if factor > 0 else 0
            best = min(best, _upper(rest + factor * extreme, splits - 1))
        elif atom.kind == "//" and not is_symbol(atom.args[1]):
            numerator, divisor = atom.args
            nearest = numerator if factor > 0 else numerator - (divisor - 1)
            scaled = _upper(rest * divisor + factor * nearest, splits)
            best = min(best, scaled if scaled == math.inf else scaled // divisor)
    return best


def _last_linear_atom(number: Symbol) -> tuple[Symbol, int, Any] | None:
    """Writes an expression as `factor * atom + rest`, for its last atom that is not a size."""
    compound = [atom for atom in atoms_in(number) if atom.kind != SIZE]
    terms = terms_of(number)
    if not compound or [key for key in terms if compound[-1].number in key] != [
        (compound[-1].number,)
    ]:
        return None
    factor = terms[compound[-1].number,]
    return compound[-1], factor, number - factor * compound[-1]


def _interval(number: Any) -> Interval:
    """Returns bounds by interval arithmetic, which also works for floats."""
    if not is_symbol(number):
        return number, number
    scope, kind = number.scope, number.kind
    if kind == SIZE:
        return scope.ranges[number.number]  # type: ignore[no-any-return]
    if kind in COMPARISONS:
        return 0, 1
    if kind == POLYNOMIAL:
        low = high = 0
        for key, factor in number.args:
            product = factor, factor
            for at in key:
                product = _product(product, _interval(scope.symbols[at]))
            low, high = low + product[0], high + product[1]
    else:
        low, high = _function_interval(kind, *map(_interval, number.args))
    return (max(low, 0) if number.number in scope.shape_sizes else low), high


def _function_interval(kind: str, a: Interval, b: Interval = _ALL) -> Interval:
    if kind in ("min", "max"):
        choose = min if kind == "min" else max
        return choose(a[0], b[0]), choose(a[1], b[1])
    if kind == "//" and b[0] > 0:
        inverse = Fraction(0) if b[1] == math.inf else Fraction(1, b[1]), Fraction(1, b[0])
        low, high = _product(a, inverse)
        return _floor(low), _floor(high)
    if kind in ("floor", "round") and a[0] >= 0:
        return 0, math.inf
    # Floats are rounded, so only their signs are relied on.
    if kind in ("sqrt", "exp") or (kind == "**" and a[0] >= 0):
        return 0, math.inf
    return (0, math.inf) if kind in ("+", "*", "/", "//") and min(a[0], b[0]) >= 0 else _ALL


def _floor(end: Any) -> Any:
    return end if abs(end) == math.inf else math.floor(end)


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def direction_of(number: Any, splits: int = _MAX_CASE_SPLITS) -> int | None:
    """Returns 1 if an expression in one size is increasing, -1 if decreasing, 0 if constant."""
    if not is_symbol(number):
        return 0
    if number.kind == SIZE:
        return 1
    if number.kind == "//" and not is_symbol(number.args[1]):
        return direction_of(number.args[0], splits)
    found = _last_linear_atom(number) if number.kind in (POLYNOMIAL, "min", "max") else None
    if found and found[0].kind in ("min", "max") and splits:
        atom, factor, rest = found
        parts = [direction_of(rest + factor * each, splits - 1) for each in atom.args]
    elif number.kind == POLYNOMIAL:
        parts = []
        for key, factor in number.args:
            atoms = [number.scope.symbols[at] for at in key]
            if len(atoms) > 1 and any(_interval(atom)[0] < 0 for atom in atoms):
                return None
            own = [direction_of(atom, splits) for atom in atoms]
            parts += [each and (each if factor > 0 else -each) for each in own]
    else:
        return None
    distinct = set(parts) - {0}
    return None if len(distinct) > 1 else next(iter(distinct), 0)
