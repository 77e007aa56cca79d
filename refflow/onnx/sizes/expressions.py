"""Arithmetic on dynamic sizes.

Integer expressions are kept as polynomials in a canonical form, and equal expressions are the same
object. The variables of a polynomial are *atoms*: sizes, and the operations that are not sums or
products, such as a floor division.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable
from fractions import Fraction
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from refflow.core.tensor.symbolic import SymbolicNumber, example_value

if TYPE_CHECKING:
    from refflow.core.tensor import Tensor, dtypes
    from refflow.onnx.sizes.constraints import Constraints

SIZE, POLYNOMIAL = "size", "polynomial"

Terms = dict[tuple[int, ...], int]
"""The coefficient of each product of atoms, which are given by their sorted `number`s."""

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "<=": operator.le,
    "<": operator.lt,
    "==": operator.eq,
    "!=": operator.ne,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "sqrt": math.sqrt,
    "log": math.log,
    "exp": math.exp,
    "log2": math.log2,
    "floor": math.floor,
    "round": round,
}
COMPARISONS = "<=", "<", "==", "!="
_LARGEST_DENOMINATOR = 1 << 10  # A size times such a binary fraction is exact in a float.


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        other = other.item() if isinstance(other, np.generic) else other
        if not isinstance(other, Symbol | int | float):
            return NotImplemented
        a, b = live(self), live(other)
        return function(b, a) if is_reflected else function(a, b)

    return method


def is_symbol(number: Any) -> bool:
    return type(number) is Symbol


def live(number: Any) -> Any:
    """Returns a symbol as it is during its trace, and its plain value afterwards."""
    return number.value if is_symbol(number) and number.scope.is_closed else number


def is_integer(number: Any) -> bool:
    return isinstance(example_value(number), int)


def _scope_of(*numbers: Any) -> Constraints | None:
    return next((each.scope for each in numbers if is_symbol(each)), None)


def apply(kind: str, *args: Any) -> Any:
    """Applies one of `FUNCTIONS`, without any simplification."""
    args = tuple(map(live, args))
    value, scope = FUNCTIONS[kind](*map(example_value, args)), _scope_of(*args)
    return scope.intern(kind, args, value) if scope else value


# Polynomials


def terms_of(number: Any) -> Terms:
    if not is_symbol(number):
        return {(): int(number)} if number else {}
    return dict(number.args) if number.kind == POLYNOMIAL else {(number.number,): 1}


def polynomial(scope: Constraints | None, terms: Terms) -> Any:
    terms = {atoms: factor for atoms, factor in sorted(terms.items()) if factor}
    if scope is None or not any(terms):
        return terms.get((), 0)
    atoms = [scope.symbols[at] for key in terms for at in key]
    if [*terms.values()] == [1] and len(atoms) == 1 and type(atoms[0].value) is int:
        return atoms[0]
    products = (f * math.prod(scope.symbols[at].value for at in key) for key, f in terms.items())
    return scope.intern(POLYNOMIAL, tuple(terms.items()), sum(products))


def add(a: Any, b: Any) -> Any:
    if not (is_integer(a) and is_integer(b)):
        return apply("+", a, b)
    total = Counter(terms_of(a))
    total.update(terms_of(b))
    return polynomial(_scope_of(a, b), total)


def subtract(a: Any, b: Any) -> Any:
    return add(a, multiply(b, -1)) if is_integer(a) and is_integer(b) else apply("-", a, b)


def multiply(a: Any, b: Any) -> Any:
    if not (is_integer(a) and is_integer(b)):
        return apply("*", a, b)
    product: Counter[tuple[int, ...]] = Counter()
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            product[tuple(sorted(left + right))] += x * y
    return polynomial(_scope_of(a, b), product)


def floor_divide(a: Any, b: Any) -> Any:
    scope = _scope_of(a, b)
    if scope is None:
        return a // b
    if not (is_integer(a) and is_integer(b)):
        return floor(apply("/", a, b)) * 1.0
    if is_symbol(b):
        quotient = _exact_quotient(terms_of(a), terms_of(b))
        return apply("//", a, b) if quotient is None else polynomial(scope, quotient)
    if b < 0:
        return floor_divide(-a, -b)
    terms = terms_of(a)
    # Multiples of the divisor leave the division, and so does a factor that all else shares.
    whole = {key: f // b for key, f in terms.items() if not key or not f % b}
    rest = {key: f - b * whole.get(key, 0) for key, f in terms.items()}
    common = math.gcd(b, *(f for key, f in rest.items() if key))
    rest, b = {key: f // common for key, f in rest.items()}, b // common
    constant = rest.pop((), 0)
    inner = polynomial(scope, rest)
    if is_symbol(inner) and inner.kind == "//" and not is_symbol(inner.args[1]):
        numerator, divisor = inner.args
        quotient = apply("//", numerator + constant * divisor, divisor * b)
    else:
        quotient = apply("//", inner + constant, b)
    return add(polynomial(scope, whole), quotient)


def _exact_quotient(dividend: Terms, divisor: Terms) -> Terms | None:
    """Divides two polynomials. Returns None if there is a remainder."""

    def leading(terms: Terms) -> tuple[int, ...]:
        return max(terms, key=lambda atoms: (len(atoms), atoms[::-1]))

    quotient: Terms = {}
    head, rest = leading(divisor), dict(dividend)
    while rest:
        top = leading(rest)
        if Counter(head) - Counter(top) or rest[top] % divisor[head]:
            return None
        atoms = tuple(sorted((Counter(top) - Counter(head)).elements()))
        factor = quotient[atoms] = rest[top] // divisor[head]
        for key, f in divisor.items():
            product = tuple(sorted(key + atoms))
            rest[product] = rest.get(product, 0) - factor * f
        rest = {key: f for key, f in rest.items() if f}
    return quotient


def modulo(a: Any, b: Any) -> Any:
    is_atom = is_symbol(b) and is_integer(a) and is_integer(b)
    if is_atom and _exact_quotient(terms_of(a), terms_of(b)) is None:
        return apply("%", a, b)
    return a - floor_divide(a, b) * b


def power(a: Any, b: Any) -> Any:
    if type(b) is int and b >= 0 and is_integer(a):
        return reduce(multiply, [a] * b, 1)
    return apply("**", a, b)


def _extreme(kind: str, a: Any, b: Any) -> Any:
    a, b = live(a), live(b)
    if (scope := _scope_of(a, b)) and is_integer(a) and is_integer(b):
        low, high = scope.bounds(a - b)
        if high <= 0 or low >= 0:
            return a if (high <= 0) == (kind == "min") else b
    elif scope:
        a, b = a * 1.0, b * 1.0
    return apply(kind, *sorted((a, b), key=lambda each: each.number if is_symbol(each) else -1))


def minimum(*numbers: Any) -> Any:
    """Computes `min` without branching on a symbol."""
    return reduce(lambda a, b: _extreme("min", a, b), numbers)


def maximum(*numbers: Any) -> Any:
    """Computes `max` without branching on a symbol."""
    return reduce(lambda a, b: _extreme("max", a, b), numbers)


def compare(kind: str, a: Any, b: Any) -> Any:
    """Returns a plain bool if the scope can answer, and otherwise a symbol."""
    scope = _scope_of(a, b)
    answer = scope.answer(kind, a, b) if scope else None
    return apply(kind, a, b) if answer is None else answer


def is_same(a: Any, b: Any) -> bool:
    """Whether two sizes are equal for all inputs."""
    scope = _scope_of(a, b)
    return a is b or (scope.bounds(a - b) == (0, 0) if scope else bool(a == b))


def is_at_least(number: Any, least: int) -> bool:
    """Whether a size reaches `least` for all inputs."""
    return bool((number.scope.bounds(number)[0] if is_symbol(number) else number) >= least)


# Rounding


def _as_ratio(number: Any) -> tuple[Any, Any] | None:
    """Returns an integer numerator and denominator whose floor is that of a float expression."""
    if is_integer(number):
        return number, 1
    if not is_symbol(number):
        ratio = Fraction(number)
        return ratio.as_integer_ratio() if ratio.denominator <= _LARGEST_DENOMINATOR else None
    if number.kind not in ("+", "-", "*", "/"):
        return None
    # Only the last operation may round, or its result could be on the wrong side of an integer.
    left, right = (None if _has_quotient(x) else _as_ratio(x) for x in number.args)
    if left is None or right is None:
        return None
    (a, b), (c, d) = left, right
    if number.kind in "+-":
        return FUNCTIONS[number.kind](a * d, c * b), b * d
    return (a * c, b * d) if number.kind == "*" else (a * d, b * c)


def _has_quotient(number: Any) -> bool:
    if not is_symbol(number) or is_integer(number):
        return False
    is_inexact = number.kind == "/" and not (
        not is_symbol(divisor := number.args[1]) and math.frexp(divisor)[0] == 0.5
    )
    return is_inexact or any(map(_has_quotient, number.args))


def floor(number: Any) -> Any:
    if not is_symbol(number := live(number)):
        return math.floor(number)
    ratio = _as_ratio(number)
    return floor_divide(*ratio) if ratio else apply("floor", number)


def ceil(number: Any) -> Any:
    if ratio := is_symbol(number) and _as_ratio(number):
        return -floor_divide(-ratio[0], ratio[1])
    return -floor(-number)


def trunc(number: Any) -> Any:
    below = floor(number)
    if is_integer(number) or is_at_least(below, 0):
        return below
    return maximum(below, 0) + minimum(ceil(number), 0)


class Symbol(SymbolicNumber):
    """A bool, an int or a float that depends on the dynamic sizes. Its `scope` creates it.

    It passes for an instance of its value's class, but does not inherit from it, so that Python
    cannot read its value without calling one of the methods here.
    """

    __slots__ = ("args", "kind", "number", "scope", "value")

    def __init__(self, scope: Constraints, kind: str, args: tuple[Any, ...], value: Any) -> None:
        self.scope, self.kind, self.args, self.value = scope, kind, args, value
        self.number = len(scope.symbols)

    __class__ = property(lambda self: type(self.value))
    real = property(lambda self: self)
    imag = 0

    __add__, __radd__ = _binary(add), _binary(add, True)
    __sub__, __rsub__ = _binary(subtract), _binary(subtract, True)
    __mul__, __rmul__ = _binary(multiply), _binary(multiply, True)
    __floordiv__, __rfloordiv__ = _binary(floor_divide), _binary(floor_divide, True)
    __mod__, __rmod__ = _binary(modulo), _binary(modulo, True)
    __pow__, __rpow__ = _binary(power), _binary(power, True)
    __divmod__ = _binary(lambda a, b: (a // b, a % b))
    __rdivmod__ = _binary(lambda a, b: (a // b, a % b), True)
    __truediv__ = _binary(lambda a, b: apply("/", a, b))
    __rtruediv__ = _binary(lambda a, b: apply("/", a, b), True)
    __lshift__ = _binary(lambda a, b: a * 2**b)
    __rlshift__ = _binary(lambda a, b: a * 2**b, True)
    __rshift__ = _binary(lambda a, b: a // 2**b)
    __and__ = __rand__ = _binary(lambda a, b: _bitwise(operator.and_, a, b))
    __or__ = __ror__ = _binary(lambda a, b: _bitwise(operator.or_, a, b))
    __eq__ = _binary(lambda a, b: compare("==", a, b))
    __ne__ = _binary(lambda a, b: compare("!=", a, b))
    __lt__ = _binary(lambda a, b: compare("<", a, b))
    __le__ = _binary(lambda a, b: compare("<=", a, b))
    __gt__ = _binary(lambda a, b: compare("<", a, b), True)
    __ge__ = _binary(lambda a, b: compare("<=", a, b), True)
    __floor__, __ceil__, __trunc__ = floor, ceil, trunc
    floor, ceil = floor, ceil  # NumPy's functions call the methods that have their names.

    def sqrt(self) -> Any:
        return apply("sqrt", self)

    def bit_length(self) -> Any:
        return ceil(apply("log2", abs(self) + 1))

    def is_integer(self) -> Any:
        return self == floor(self)

    def __invert__(self) -> Any:
        return -1 - self

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return maximum(self, -self)

    def __round__(self, digits: int | None = None) -> Any:
        if digits is not None:
            return round(self.scope.fix(self), digits)
        return self if is_integer(self) else apply("round", self)

    def __bool__(self) -> bool:
        if self.scope.is_closed:
            return bool(self.value)
        return self.scope.decide(self) if self.kind in COMPARISONS else bool(self != 0)

    def __index__(self) -> int:
        operator.index(self.value)  # This raises for a float.
        return int(self.scope.fix(self, "len"))

    def __int__(self) -> int:
        whole = trunc(self)
        return int(self.scope.fix(whole, "int") if is_symbol(whole) else whole)

    def __float__(self) -> float:
        return float(self.scope.fix(self, "float", "math"))

    def __hash__(self) -> int:
        return self.scope.hash(self)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def __deepcopy__(self, memo: Any) -> Any:
        return live(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(self.value), (self.scope.fix(self),)

    def as_tensor(self, dtype: dtypes.dtype) -> Tensor:
        return self.scope.to_tensor(self, dtype)


def _bitwise(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    if type(example_value(a)) is bool and type(example_value(b)) is bool:
        return function(bool(a), bool(b))
    if function is operator.and_ and not is_symbol(b):
        low_bits = b if b >= 0 else ~b
        if not low_bits & (low_bits + 1):  # The mask keeps or clears the lowest bits.
            return a % (b + 1) if b >= 0 else a - a % -b
    return function(operator.index(a), operator.index(b))


def atoms_in(number: Symbol) -> list[Symbol]:
    """Returns the atoms of an integer expression, with the one that was made last at the end."""
    return [number.scope.symbols[at] for at in sorted({x for key in terms_of(number) for x in key})]


def sizes_in(numbers: Iterable[Any]) -> dict[int, Symbol]:
    """Returns the sizes on which some expressions depend, by their `number`s."""
    found: dict[int, Symbol] = {}
    for each in filter(is_symbol, numbers):
        if each.kind == SIZE:
            found[each.number] = each
        else:
            found |= sizes_in(atoms_in(each) if each.kind == POLYNOMIAL else each.args)
    return found


def evaluate(number: Any, size: int) -> Any:
    """Returns the value of an expression in a single size, for another value of that size."""
    if not is_symbol(number):
        return number
    if number.kind == SIZE:
        return size
    if number.kind != POLYNOMIAL:
        return FUNCTIONS[number.kind](*(evaluate(each, size) for each in number.args))
    values = {atom.number: evaluate(atom, size) for atom in atoms_in(number)}
    return sum(factor * math.prod(values[at] for at in key) for key, factor in number.args)


def describe(number: Any) -> str:
    """Writes an expression in Python's notation."""
    if not is_symbol(number):
        return repr(number)
    if number.kind == SIZE:
        return str(number.args[0])
    if number.kind == POLYNOMIAL:
        products = []
        for key, factor in reversed(number.args):
            factors = [describe(number.scope.symbols[at]) for at in key]
            products.append(" * ".join([str(factor)] * (factor != 1 or not key) + factors))
        return f"({' + '.join(products)})".replace("-1 * ", "-").replace("+ -", "- ")
    parts = list(map(describe, number.args))
    if number.kind.isalpha():
        return f"{number.kind}({', '.join(parts)})"
    text = f" {number.kind} ".join(parts)
    return text if number.kind in COMPARISONS else f"({text})"
