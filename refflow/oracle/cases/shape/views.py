"""Cases for views, and for the copies that join or reorder tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.oracle.case import Case, Named, call
from refflow.oracle.cases.inputs import LARGE, Draw, Shape
from refflow.oracle.cases.pointwise.elementwise import PROMOTIONS
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

SOME_DTYPES = ("float32", "bfloat16", "int64", "bool", "complex64")
"""These few dtypes suffice, since moving elements depends on little but their size."""

Row = tuple[Any, ...]  # The input's shape, then the other arguments.


def _table(names: str, valid: Sequence[Row], wrong: Sequence[Row] = ()) -> None:
    """Registers an op of one tensor. Its first row is varied in dtype and layout."""

    def of(draw: Draw, row: Row) -> Case:
        return call(draw(*row[0]), *row[1:])

    @cases(names)
    def generate(draw: Draw, op: str) -> Cases:
        yield from varied(draw, lambda draw: of(draw, valid[0]), SOME_DTYPES)
        yield from with_gradients("shapes", draw, lambda draw: [of(draw, row) for row in valid[1:]])
        yield from invalid(*(of(draw, row) for row in wrong))


BOX: Shape = (2, 3, 4)

_table("detach conj resolve_conj resolve_neg real imag", [(BOX,), ((),), ((0, 2),)])
_table("view_as_real", [(BOX,)])
_table("view_as_complex", [((3, 2),), ((2,),)], [((2, 3),), ((),)])
_table(
    "Tensor.view reshape",
    [(BOX, (6, 4)), (BOX, (-1,)), (BOX, (2, -1, 2)), ((), (1, 1)), ((1,), ()), ((0, 3), (3, 0, 2))],
    [(BOX, (5, 5)), (BOX, (-1, -1)), (BOX, (-2, 12)), ((0, 3), (0, -1))],
)
_table("Tensor.view", [(BOX, Named("int32")), (BOX, Named("uint8"))], [((3,), Named("float64"))])
_table(
    "flatten",
    [(BOX,), (BOX, 1), (BOX, 0, -2), (BOX, 1, 1), ((),), ((2, 0, 3), 1)],
    [(BOX, 2, 1), (BOX, 3)],
)
_table(
    "squeeze",
    [((2, 1, 3, 1),), ((2, 1, 3), 1), ((2, 1), 0), ((1, 2, 1), (0, -1)), ((), 0), ((1, 0),)],
    [(BOX, 3), ((1, 1), (0, 0))],
)
_table("unsqueeze", [(BOX, 1), (BOX, -1), (BOX, -4), ((), 0), ((0,), 1)], [(BOX, 4), (BOX, -5)])
_table(
    "permute",
    [(BOX, (2, 0, 1)), (BOX, (-1, -2, 0)), ((), ()), ((0, 2), (1, 0))],
    [(BOX, (0, 1)), (BOX, (0, 0, 1)), (BOX, (0, 1, 3))],
)
_table("transpose", [(BOX, 0, 2), (BOX, -1, 1), (BOX, 1, 1), ((), 0, -1)], [(BOX, 0, 3)])
_table("t", [((2, 3),), ((3,),), ((),), ((0, 2),)], [(BOX,)])
_table("Tensor.T", [((2, 3),), ((3,),), ((0, 2),)])
_table("Tensor.mT Tensor.mH", [(BOX,), ((2, 3),), ((2, 0),)], [((3,),)])
_table(
    "movedim",
    [(BOX, 0, 2), (BOX, -1, 0), (BOX, (0, 1), (2, 0)), ((), 0, 0)],
    [(BOX, 3, 0), (BOX, (0, 0), (1, 2)), (BOX, (0, 1), (1,))],
)
_table(
    "Tensor.expand broadcast_to",
    [((3, 1), (2, 3, 4)), ((3, 1), (-1, 2)), ((), (2,)), ((1, 2), (0, 2)), ((2,), (2,))],
    [((3, 2), (3, 4)), ((3, 1), (3,)), ((3,), (-1, 3))],
)
_table(
    "as_strided",
    [((12,), (2, 2), (1, 2)), ((12,), (3, 3), (1, 1), 2), ((4,), (2, 3), (0, 1)), ((4,), (), ())],
    [((4,), (5,), (1,)), ((4,), (2,), (-1,)), ((4,), (2, 2), (1,)), ((4,), (2,), (1,), 3)],
)
_table(
    "select",
    [(BOX, 1, 2), (BOX, -1, -4), ((3,), 0, 0), ((2, 0), 0, 1)],
    [(BOX, 1, 3), (BOX, 1, -4), (BOX, 3, 0), ((), 0, 0)],
)
_table(
    "narrow",
    [(BOX, 2, 1, 2), (BOX, -2, -2, 2), (BOX, 0, 2, 0)],
    [(BOX, 2, 3, 2), (BOX, 2, 5, 0), (BOX, 0, 0, -1), ((), 0, 0, 1)],
)
_table(
    "split Tensor.split",
    [(BOX, 3, 2), (BOX, [1, 0, 2], 1), (BOX, 5), ((0, 2), 1), (BOX, 2, -1)],
    [(BOX, [1, 1], 1), (BOX, 0), (BOX, -1), ((), 1), (BOX, 1, 3)],
)
_table(
    "chunk", [(BOX, 2, 1), ((5,), 4), (BOX, 7, -1), ((0, 2), 3)], [(BOX, 0), ((), 1), (BOX, 2, 3)]
)
_table("unbind", [(BOX, 1), (BOX,), (BOX, -1), ((0, 2),), ((3,),)], [((),), (BOX, 3)])
_table(
    "diagonal",
    [((3, 4),), ((3, 4), 1), ((3, 4), -2), ((3, 4), 9), (BOX, 0, -1, 0), ((0, 2),)],
    [((3,),), (BOX, 0, 1, 1), (BOX, 0, 0, 3)],
)
_table(
    "flip",
    [(BOX, (0, 2)), (BOX, (-1,)), (BOX, ()), ((), (0,)), ((0, 2), (0,)), ((3, 67), (1,))],
    [(BOX, (3,)), (BOX, (0, -3))],
)
_table(
    "Tensor.repeat",
    [((2, 3), (2, 2)), ((2, 3), (2, 1, 2)), ((), (3,)), ((2,), (0,)), ((0, 2), (2, 2))],
    [((2, 3), (2,)), ((2,), (-1,))],
)


@cases("view_as_real imag")
def _of_complex(draw: Draw, op: str) -> Cases:
    return varied(draw.but("complex64"), lambda draw: call(draw(2, 3)), ["complex128"])


@cases("Tensor.view_as Tensor.reshape_as Tensor.expand_as")
def _like_another(draw: Draw, op: str) -> Cases:
    other = draw.but("int64")
    shape = (2, 3, 4) if op == "Tensor.expand_as" else (2, 6)
    yield from varied(draw, lambda draw: call(draw(3, 4), other(*shape)), SOME_DTYPES)
    yield from rule("0-d and 0-size", call(draw(), other(1)), call(draw(0), other(2, 0)))
    yield from invalid(call(draw(3, 4), other(5)))


@cases("cat stack")
def _join(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, dim: int, *shapes: Shape) -> Case:
        return call([draw(*shape) for shape in shapes], dim)

    def each(name: str, build: Callable[[Draw], Sequence[Case]]) -> Cases:
        return with_gradients(name, draw, build)

    yield from varied(draw, lambda draw: of(draw, 1, *[(2, 3, 2, 2)] * 2))
    yield from each("each dim", lambda d: [of(d, dim, *[(2, 3)] * 3) for dim in (0, -1, 2)])
    yield from each("shapes", lambda d: [of(d, 0, (2, 3)), of(d, 1, (2, 3), (2, 1), (2, 35))])
    yield from each("0-d and 0-size", lambda d: [of(d, 0, (), ()), of(d, 0, (0, 2), (0, 2))])
    yield from each("0-d and 0-size", lambda d: [of(d, 1, (2, 3), (0,)), of(d, 1, (2, 3), (2, 0))])
    yield from rule("mixed layouts", call([draw(3, 4), draw.but(layout="transposed")(3, 4)]))
    for a, b in PROMOTIONS:
        yield from rule("promotion", call([draw.but(a)(2), draw.but(b)(2)]))
    yield from rule("large", of(draw, 1, *[(3, LARGE // 6)] * 2))
    yield from invalid(of(draw, 0), of(draw, 0, (2, 3), (2, 4)), of(draw, 3, (2, 3), (2, 3)))
    yield from invalid(of(draw, 0, (2, 3), (3,)))
