"""Cases for matrix products."""

from __future__ import annotations

from refflow.oracle.case import Case, call
from refflow.oracle.cases.inputs import FLOATS, INF, LONG, NAN, Draw, Shape, cycle
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

# Rows, terms and columns: near the edges of a micro-kernel's tile, and beyond its blocks.
_TILE_EDGES = [(1, 1, 1), (1, 33, 17), (17, 33, 1), (5, 1, 9), (6, 8, 16), (7, 9, 17), (13, 67, 35)]
_BLOCKED = [(197, 531, 141), (3, 300, 1100), (700, 35, 67)]


def _shapes(op: str, m: int, k: int, n: int) -> tuple[Shape, Shape]:
    """Returns the operands' shapes for an `m × k` by `k × n` product, in the op's own form."""
    by_op: dict[str, tuple[Shape, Shape]] = {
        "dot": ((k,), (k,)),
        "mv": ((m, k), (k,)),
        "bmm": ((2, m, k), (2, k, n)),
        "nn.functional.linear": ((m, k), (n, k)),
    }
    return by_op.get(op, ((m, k), (k, n)))


@cases("matmul mm bmm mv dot nn.functional.linear")
def _product(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, *sizes: int) -> Case:
        return call(*(draw(*shape) for shape in _shapes(op, *sizes)))

    yield from varied(draw, lambda draw: of(draw, 3, 4, 2))
    empty = [(0, 3, 2), (2, 0, 3), (2, 3, 0)]
    yield from with_gradients("0-size", draw, lambda draw: [of(draw, *each) for each in empty])
    yield from rule("tile edges", *(of(draw, *each) for each in _TILE_EDGES))
    for dtype in FLOATS[1:]:
        yield from rule("tile edges", of(draw.but(dtype), *_TILE_EDGES[-1]))
    left, right = _shapes(op, *_TILE_EDGES[-1])
    for other in (draw.but(layout="transposed"), draw.but(layout="offset")):
        yield from rule("mixed layouts", call(other(*left), draw(*right)))
        yield from rule("mixed layouts", call(draw(*left), other(*right)))
    left, right = _shapes(op, 3, 4, 2)
    for special in (NAN, INF):  # They are also multiplied by 0, which a kernel must not skip.
        spoiled = cycle([special, *range(1, 12)], left)
        yield from rule("NaN, infinities and zeros", call(spoiled, cycle([0, 1, -2], right)))
    # All of float32's digits count, and a sum of equal terms shows one that is rounded early.
    yield from rule("last digits", call(cycle([1 + 2**-12], left), cycle([1], right)))
    for dtype in ("float32", "float16", "bfloat16"):
        yield from rule(
            "long", call(*(cycle([1], each, dtype) for each in _shapes(op, 2, LONG, 3)))
        )
    yield from rule("long", of(draw, 2, LONG, 3))
    for sizes in _BLOCKED:
        whole = [draw.among([-1, 1], *shape) for shape in _shapes(op, *sizes)]
        yield from rule("large", call(*whole))
    yield from rule("large", of(draw, *_BLOCKED[0]), of(draw.but("float64"), *_BLOCKED[0]))
    yield from invalid(
        call(draw(*left), draw(*_shapes(op, 3, 5, 2)[1])), call(draw(), draw(*right))
    )
    yield from invalid(call(draw(*left), draw.but("float64")(*right)))
    yield from with_gradients("ranks", draw, lambda d: [call(d(2, *left), d(*right))])


@cases("matmul")
def _batches(draw: Draw, op: str) -> Cases:
    pairs: list[tuple[Shape, Shape]] = [
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 2)),
        ((0, 3, 4), (4, 2)),
    ]
    yield from with_gradients("ranks", draw, lambda d: [call(d(*a), d(*b)) for a, b in pairs])
    yield from rule("large", call(draw(24, 37, 41), draw(24, 41, 35)))
    yield from invalid(call(draw(2, 3, 4), draw(3, 4, 2)))


@cases("nn.functional.linear")
def _bias(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4), draw(5, 4), draw(5)))
    yield from with_gradients(
        "ranks", draw, lambda d: [call(d(4), d(3, 4), d(3)), call(d(2, 0), d(3, 0), d(3))]
    )
    yield from rule("large", call(draw(67, 531), draw(141, 531), draw(141)))
    yield from invalid(call(draw(2, 4), draw(3, 4), draw(2)))
