"""Cases for the products beyond `matmul`, for contractions, and for covariance."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, Shape, cycle, index
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "int8", "bool", "complex64")

_ADDED: dict[str, tuple[Shape, Shape, Shape]] = {
    "addmm": ((3, 2), (3, 4), (4, 2)),
    "addmv": ((3,), (3, 4), (4,)),
    "baddbmm": ((2, 3, 2), (2, 3, 2), (2, 2, 2)),
    "addbmm": ((3, 2), (2, 3, 2), (2, 2, 2)),
    "addr": ((3, 2), (3,), (2,)),
}


def _of(draw: Draw, *shapes: Shape, **kwargs: Any) -> Case:
    return call(*(draw(*shape) for shape in shapes), **kwargs)


@cases(" ".join(_ADDED))
def _added(draw: Draw, op: str) -> Cases:
    shapes = input, left, right = _ADDED[op]
    yield from varied(draw, lambda draw: _of(draw, *shapes, beta=2, alpha=3), _DTYPES)
    yield from with_gradients(
        "broadcasting", draw, lambda d: [_of(d, each, left, right) for each in ((), input[-1:])]
    )
    yield from rule(
        "factors", _of(draw, *shapes, beta=0.25, alpha=-1.5), _of(draw, *shapes, alpha=0)
    )
    yield from rule("factors", _of(draw.but("complex64"), *shapes, beta=1j, alpha=2 - 1j))
    yield from rule("factors", _of(draw.but("int64"), *shapes, beta=2.5))
    spoiled = cycle([NAN, INF], input)
    yield from with_gradients(
        "beta=0",
        draw,
        lambda d: [call(x, d(*left), d(*right), beta=0) for x in (spoiled, d(*input))],
    )
    for lost in (2, 3, 4):
        empty = [tuple(size * (size != lost) for size in shape) for shape in shapes]
        yield from rule("0-size", _of(draw, *empty, beta=2))
    yield from rule("promotion", call(draw.but("float64")(*input), draw(*left), draw(*right)))
    yield from invalid(_of(draw, (5,), left, right), _of(draw, (2, *input), left, right))
    yield from invalid(_of(draw, input, (1, *left), right), _of(draw, *shapes, alpha=1j))


# For each op: an ordinary pair of shapes, and then others, valid or not.
_PAIRS: dict[str, list[tuple[Shape, Shape]]] = {
    "outer": [((3,), (4,)), ((0,), (2,)), ((2, 2), (2,)), ((), (2,))],
    "kron": [((2, 3), (3, 2)), ((2,), (2, 1, 3)), ((), (2,)), ((), ()), ((0, 2), (2, 2))],
    "vdot": [((5,), (5,)), ((0,), (0,)), ((2,), (3,)), ((2, 2), (2, 2))],
    "inner": [((2, 3), (4, 3)), ((3,), (2, 2, 3)), ((), (2, 3)), ((2, 0), (0,)), ((2, 1), (3,))],
    "tensordot": [((2, 3, 2), (3, 2, 2)), ((2, 3), (2, 3)), ((2, 1, 3), (4, 3)), ((2, 3), (3, 2))],
    "linalg.vecdot": [((2, 3), (2, 3)), ((2, 1), (3,)), ((), ()), ((2, 0), (0,)), ((2,), (3,))],
    "linalg.cross": [((2, 3), (2, 3)), ((2, 1, 3), (1, 2, 3)), ((0, 3), (1, 3)), ((3,), (1, 3))],
    "cross": [((2, 3), (2, 3)), ((3, 3), (3, 3)), ((2, 3, 1), (1, 3, 2)), ((2,), (2,))],
    "chain_matmul": [((2, 3), (3, 4)), ((2, 0), (0, 2)), ((3,), (3, 2)), ((2, 3), (2, 3))],
}


@cases(" ".join(_PAIRS))
def _pair(draw: Draw, op: str) -> Cases:
    (left, right), *others = _PAIRS[op]
    yield from varied(draw, lambda draw: _of(draw, left, right), _DTYPES)
    yield from with_gradients("shapes", draw, lambda d: [_of(d, *pair) for pair in others])
    yield from rule("promotion", call(draw(*left), draw.but("float64")(*right)))
    yield from rule(
        "NaN, infinities and zeros", call(cycle([INF, 1, 2, 3], left), cycle([0, 1], right))
    )


@cases("cross linalg.cross linalg.vecdot")
def _along(draw: Draw, op: str) -> Cases:
    yield from with_gradients(
        "dims", draw, lambda d: [_of(d, (3, 2), (3, 2), dim=n) for n in (0, 1, 2)]
    )


@cases("tensordot")
def _tensordot(draw: Draw, op: str) -> Cases:
    choices = [0, 1, ([1, 2], [1, 0]), ([-1, 0], [0, -1]), ([], []), index([1], [0]), index(1)]
    yield from with_gradients(
        "dims", draw, lambda d: [_of(d, (2, 3, 3), (3, 3, 2), dims=each) for each in choices]
    )
    wrong = [3, -1, ([0, 0], [0, 1]), ([0], [0, 1]), ([2], [0])]
    yield from invalid(*(_of(draw, (2, 2), (2, 2), dims=each) for each in wrong))


@cases("chain_matmul linalg.multi_dot")
def _chain(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, *shapes: Shape) -> Case:
        chain = [draw(*shape) for shape in shapes]
        return call(*chain) if op == "chain_matmul" else call(chain)

    yield from varied(draw, lambda draw: of(draw, (2, 3), (3, 4), (4, 2)), _DTYPES)
    chains: list[list[Shape]] = [
        [(2, 3)],
        [(3,), (3,)],
        [(3,), (3, 4), (4, 2)],
        [(2, 3), (3, 0), (0,)],
        [(6, 2), (2, 7), (7, 1), (1, 5), (5, 3)],
        [(2, 3), (3,), (3, 2)],
    ]
    yield from with_gradients("shapes", draw, lambda d: [of(d, *chain) for chain in chains])


_EQUATIONS: dict[str, list[Shape]] = {
    "ij->ji": [(2, 3)],
    "ba": [(2, 3)],
    "ii": [(3, 3)],
    "iji->ij": [(2, 3, 2)],
    "...i->...": [(2, 3, 2)],
    "...i->i": [(2, 3, 2)],
    "i,j": [(2,), (3,)],
    ",i": [(), (3,)],
    "ij,ij->ij": [(2, 1), (2, 3)],
    "ij, jk -> ki": [(2, 3), (3, 4)],
    "ij,jk": [(2, 1), (3, 4)],
    "aB,Bc": [(2, 0), (0, 3)],
    "ij,kl->ik": [(2, 3), (4, 2)],
    "bij,bjk->ikb": [(2, 3, 2), (2, 2, 4)],
    "bqhd,bkhd->bhqk": [(2, 3, 2, 2), (2, 4, 2, 2)],
    "isd,io->osd": [(2, 3, 1), (2, 4)],
    "...ij,...jk": [(2, 1, 2, 3), (3, 3, 2)],
    "i...,...i->...": [(3, 2), (2, 3)],
    "ij,kl,jk->i": [(2, 3), (4, 2), (3, 4)],
    "bi,oij,bj->": [(2, 3), (2, 3, 4), (2, 4)],
}


@cases("einsum")
def _einsum(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda d: call("bij,bjk->bik", d(2, 3, 2), d(2, 2, 3)), _DTYPES)
    for equation, shapes in _EQUATIONS.items():
        for each in (draw, draw.but(grad=True)):
            yield from rule("equations", call(equation, *(each(*shape) for shape in shapes)))
    a, b = draw(2, 3), draw(3, 4)
    yield from rule("spellings", call("ij,jk", [a, b]), call(a, [30, 1], b, [1, 2]))
    yield from rule("spellings", call(a, [..., 1], b, [1, 2], [2, ...]))
    wide = draw.but("float64")(2, 3)
    yield from rule("promotion", call("ij,ij->ij", a, wide), call("ij,ij->i", a, wide))
    wrong = ["ij", "ij,ik", "ijk,kl", "i,jk", "ij,jk->z", "ij,jk->ii", "i1,1k", "ii,jk", "i..,jk"]
    yield from invalid(*(call(each, a, b) for each in wrong), call("i"), call(a, [0, 52]))


@cases("trace linalg.diagonal")
def _diagonal(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 4)))
    shapes = [(4, 2), (0, 2), (2, 3, 4), (3,)]
    yield from with_gradients("shapes", draw, lambda d: [_of(d, shape) for shape in shapes])
    if op != "trace":
        yield from rule("dims", call(draw(2, 3, 4), offset=1, dim1=0, dim2=2))


@cases("bilinear")
def _bilinear(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: _of(draw, (2, 3), (2, 2), (3, 3, 2), (3,)), _DTYPES)
    batches: list[Shape] = [(), (2, 2), (0,)]
    yield from with_gradients(
        "shapes", draw, lambda d: [_of(d, (*each, 3), (*each, 2), (4, 3, 2)) for each in batches]
    )
    yield from invalid(_of(draw, (2, 3), (1, 2), (4, 3, 2)), _of(draw, (3,), (2,), (4, 2, 3)))
    yield from invalid(_of(draw, (3,), (2,), (4, 3, 2), (1,)))


@cases("cov corrcoef")
def _covariance(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(3, 5)), _DTYPES)
    shapes: list[Shape] = [(5,), (1, 4), (), (2, 1), (2, 0), (0, 2), (2, 2, 2)]
    yield from rule("shapes", *(_of(draw, shape) for shape in shapes))
    yield from rule("far from the origin", call(draw(2, 9, mean=100.0)))


@cases("cov")
def _weighted(draw: Draw, op: str) -> Cases:
    def weighted(draw: Draw) -> list[Case]:
        counts, weights = {"fweights": index(1, 3, 0, 2)}, {"aweights": draw.uniform((4,), 0.5, 2)}
        choices: list[dict[str, Input]] = [{}, counts, weights, counts | weights]
        return [call(draw(2, 4), correction=n, **each) for each in choices for n in (0, 2)]

    yield from with_gradients("weights", draw, weighted)
    for wrong in (index(1, -1, 2), index(0, 0, 0), index(1, 2), draw(3)):
        yield from invalid(call(draw(2, 3), fweights=wrong))
    yield from invalid(call(draw(2, 3), aweights=index(1, 2, 3)))
