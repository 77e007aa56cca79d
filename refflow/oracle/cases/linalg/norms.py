"""Cases for the norms of vectors, and for distances."""

from __future__ import annotations

from refflow.oracle.case import Named, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import FLOATS, INF, LONG, NAN, Draw, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_ORDERS = (2, 1, 3, 0.5, 0, -1, -2.5, INF, -INF)
_DTYPES = (*FLOATS, "complex64", "int64")


@cases("linalg.vector_norm norm linalg.norm")
def _vector_norm(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4), 2, 1), _DTYPES)
    yield from with_gradients("orders", draw, lambda d: [call(d(3, 4), p, -1) for p in _ORDERS])
    for dtype in ("complex128", "float16"):
        yield from with_gradients(
            "orders", draw.but(dtype), lambda d: [call(d(3, 4), p, 0) for p in (1, 3, INF)]
        )
    yield from rule("dims", call(draw(2, 3, 4)), call(draw(2, 3, 4), keepdim=True))
    yield from rule("dims", call(draw(2, 3, 4), 1, (2, 0), True), call(draw(2, 3), 2, [1]))
    yield from with_gradients("0-d", draw, lambda d: [call(d()), call(d(), 3), call(d(), 1, 0)])
    for p in (2, 0, -1, INF):
        yield from rule("0-size", *(call(draw(0, 3), p, dim) for dim in (0, 1)))
    for p in _ORDERS:
        special = given([[NAN, 1], [INF, 1], [0, 0], [0, -2], [-INF, INF]])
        yield from rule("NaN, infinities and zeros", call(special, p, 1))
        kinks = given([[0, 0, 0], [0, 3, -4], [2, -2, 2]], grad=True)
        yield from rule("gradient, kinks", call(kinks, p, 1))
    yield from rule("tiny and huge", *(call(given([3 * s, 4 * s])) for s in (1e20, 1e-30)))
    yield from rule("long", call(draw(LONG)), call(cycle([30], (LONG,), "float16")))
    for dtype in ("float64", "float16", "complex64"):
        yield from rule("dtype=", call(draw(4), dtype=Named(dtype)))
    yield from invalid(call(draw(3), 2, 1), call(draw(2, 3), 2, (1, -1)))


examples(
    "frobenius_norm",
    lambda x: [call(x(2, 3, 4), (2, 0)), call(x(2, 3), 1, True), call(x(2, 3, 2), [])],
    lambda x: [call(x(2, 3, 4), (0, 1, 2)), call(x(2, 3), (1, 1)), call(x(2, 3))],
    _DTYPES,
)
examples(
    "nuclear_norm",
    lambda x: [
        call(x(3, 1)),
        call(x(2, 3, 4)),
        call(x(3, 2), True),
        call(x(2, 3, 4), (2, 0), True),
    ],
    lambda x: [call(x(3)), call(x(2, 3), (1, 1))],
    _DTYPES,
    finite=True,
)
examples(
    "norm_except_dim",
    lambda x: [call(x(2, 3, 4)), call(x(3), 1), *(call(x(2, 3, 4), 3, d) for d in (1, 2, -1, -2))],
    lambda x: [call(x(2, 3), 2, 2)],
    _DTYPES,
)


@cases("dist pairwise_distance")
def _between_two(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4), draw(3, 4)), _DTYPES)
    yield from with_gradients("orders", draw, lambda d: [call(d(3, 4), d(4), p) for p in _ORDERS])
    yield from rule("promotion", call(draw(3), draw.but("float64")(3)))
    yield from with_gradients("0-size", draw, lambda d: [call(d(2, 0), d(0)), call(d(), d())])
    if op == "pairwise_distance":
        yield from rule("options", call(draw(2, 3), draw(2, 3), eps=0.5, keepdim=True))
    yield from invalid(call(draw(3), draw(4)))


@cases("nn.functional.normalize")
def _normalize(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 4)), _DTYPES)
    options = [(1, 0), (3, (0, 2)), (INF, -1), (2, 1, 1.5)]
    yield from with_gradients("options", draw, lambda d: [call(d(2, 3, 4), *o) for o in options])
    yield from rule("gradient, kinks", call(given([[0, 0], [3, 4]], grad=True), eps=0.25))
    yield from rule("0-size", call(draw(0, 3)), call(draw(3, 0)), call(draw(), dim=0))
    yield from invalid(call(draw(3)))


@cases("renorm")
def _renorm(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(4, 3), 2, 0, 1.5), _DTYPES)
    yield from with_gradients(
        "orders", draw, lambda d: [call(d(2, 4, 3), p, -2, 1.5) for p in (1, 0.5, 3, INF)]
    )
    yield from rule("NaN, infinities and zeros", call(given([[NAN, 1], [0, 0], [INF, 1]]), 2, 0, 1))
    yield from rule("0-size", call(draw(0, 3), 2, 0, 1), call(draw(0, 3), 2, 1, 1))
    yield from invalid(
        call(draw(3), 2, 0, 1), call(draw(2, 2), 0, 0, 1), call(draw(2, 2), 2, 0, -1)
    )


@cases("cosine_similarity")
def _cosine(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4), draw(3, 4)), _DTYPES)
    yield from with_gradients(
        "broadcasting", draw, lambda d: [call(d(2, 3, 4), d(3, 1), dim) for dim in (0, -1)]
    )
    yield from rule(
        "promotion", *(call(draw(2, 3), draw.but(t)(2, 3)) for t in ("float64", "int64"))
    )
    yield from rule("zeros", call(given([[0, 0], [1e-3, 0], [3, 4]]), given([[1, 2]]), eps=0.1))
    yield from rule("0-size", call(draw(2, 0), draw(2, 0)), call(draw(), draw(), 0))
    yield from invalid(call(draw(3), draw(3)), call(draw(2, 2), draw(2, 2), eps=-1.0))


_DISTANCES = (0, 0.5, 1, 1.5, 2, 3, INF)


@cases("cdist")
def _cdist(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda d: call(d(3, 4), d(2, 4)), ["float64", "int64", "complex64"])
    yield from with_gradients(
        "orders", draw, lambda d: [call(d(2, 1, 3, 4), d(2, 2, 4), p) for p in _DISTANCES]
    )
    x = given([[1, 2], [1, 2], [1, -3], [4, 5]], grad=True)
    yield from rule("gradient, kinks", *(call(x, x, p) for p in _DISTANCES))
    sizes = [((0, 3), (2, 3)), ((2, 0), (3, 0)), ((0, 2, 3), (2, 3))]
    yield from with_gradients("0-size", draw, lambda d: [call(d(*a), d(*b)) for a, b in sizes])
    yield from with_gradients("many rows", draw, lambda d: [call(d(30, 9), d(27, 9))])
    far = draw(26, 3, mean=1000.0)
    yield from rule("far from the origin", call(far, far))
    yield from invalid(call(draw(2, 3), draw(2, 4)), call(draw(3), draw(2, 3)), call(x, x, -1))
    yield from invalid(call(x, x, 2, "quickly"), call(x, draw.but("float64")(2, 2)))


@cases("pdist")
def _pdist(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(4, 3)), ["float64", "int64"])
    yield from with_gradients("orders", draw, lambda d: [call(d(4, 3), p) for p in _DISTANCES])
    yield from rule("0-size", call(draw(0, 3)), call(draw(1, 3)), call(draw(3, 0)))
    yield from invalid(call(draw(3)), call(draw(2, 2, 2)), call(draw(2, 2), -1))
