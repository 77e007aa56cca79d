"""Cases for ops that make tensors: constant, uninitialised, from data, and random."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Judged, Named, call
from refflow.oracle.cases.inputs import DTYPES, FLOATS, INF, LONG, NAN, Draw
from refflow.oracle.cases.rules import PLAIN, Cases, cases, invalid, rule, varied
from refflow.oracle.cases.shape.views import SOME_DTYPES


def _fill_value(op: str) -> list[float]:
    return [3] if "full" in op else []


@cases("zeros ones full Tensor.new_zeros Tensor.new_ones Tensor.new_full")
@cases("empty Tensor.new_empty", judged=Judged.LAYOUT)
@cases("rand randn", judged=Judged.SEEDED)
def _of_size(draw: Draw, op: str) -> Cases:
    model = [draw.but("float64")(2)] if op.startswith("Tensor.") else []
    value = _fill_value(op)
    yield from rule(PLAIN, call(*model, (2, 3), *value))
    yield from rule("dtypes", *(call(*model, (5, 7), *value, dtype=Named(d)) for d in DTYPES))
    yield from rule("0-d and 0-size", call(*model, (), *value), call(*model, (0, 2), *value))
    yield from rule("vector edges", *(call(*model, (n,), *value) for n in (15, 16, 17, LONG)))
    yield from rule(
        "options", call(*model, (2,), *value, dtype=Named("float32"), requires_grad=True)
    )
    yield from invalid(call(*model, (2, -1), *value), call(*model, (2.5,), *value))
    if value:
        yield from rule("Python numbers", *(call(*model, (2,), n) for n in (0.1, True, 1j, NAN)))
        yield from invalid(call(*model, (2,), 300, dtype=Named("int8")))
    else:
        yield from rule("options", call(*model, 2, 3))


@cases("zeros_like ones_like full_like")
@cases("empty_like", judged=Judged.LAYOUT)
@cases("rand_like randn_like", judged=Judged.SEEDED)
def _like(draw: Draw, op: str) -> Cases:
    value = _fill_value(op)
    yield from varied(draw, lambda draw: call(draw(2, 3, 2, 2), *value), SOME_DTYPES)
    yield from rule("0-d and 0-size", call(draw(), *value), call(draw(0, 2), *value))
    yield from rule("dtype=", call(draw(3), *value, dtype=Named("float64")))
    last = Named("channels_last")
    yield from rule("memory_format=", call(draw(2, 3, 2, 2), *value, memory_format=last))


@cases("empty_strided Tensor.new_empty_strided", judged=Judged.LAYOUT)
def _strided(draw: Draw, op: str) -> Cases:
    model = [draw.but("int32")(2)] if op.startswith("Tensor.") else []
    yield from rule(PLAIN, call(*model, (2, 3), (1, 2)))
    yield from rule("0-d and 0-size", call(*model, (), ()), call(*model, (0, 2), (2, 1)))
    yield from invalid(call(*model, (2, 3), (1,)), call(*model, (-2,), (1,)))


@cases("eye")
def _eye(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(3), call(2, 4))
    yield from rule("dtypes", *(call(3, 2, dtype=Named(each)) for each in DTYPES))
    yield from rule("0-d and 0-size", call(0), call(2, 0))
    yield from invalid(call(-1), call(2, -1))


@cases("arange")
def _arange(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(5), call(0, 1, 0.1))
    yield from rule("options", call(2, 9, 3), call(5, -4, -2), call(2.5), call(1, -1, -0.3))
    yield from rule("dtypes", *(call(1, 40, dtype=Named(each)) for each in DTYPES))
    yield from rule("0-d and 0-size", call(0), call(3, 3))
    yield from rule("long", call(0, 1, 1 / LONG), call(2**53, 2**53 + 3))
    yield from invalid(call(0, 5, 0), call(5, 0), call(0, INF), call(NAN))


@cases("tensor as_tensor Tensor.new_tensor")
def _from_data(draw: Draw, op: str) -> Cases:
    model = [draw.but("float64")(2)] if op.startswith("Tensor.") else []
    data: list[Any] = [[[1, 2], [3, 4]], [1, 2.5], [True, False], 3, 0.1, [], [[], []], [NAN, INF]]
    yield from rule(PLAIN, *(call(*model, each) for each in data))
    yield from rule("dtypes", *(call(*model, [0, 1, 7], dtype=Named(each)) for each in DTYPES))
    yield from rule("arrays", call(*model, np.eye(2)), call(*model, draw(2, 3)))
    yield from invalid(*(call(*model, each) for each in ([[1], [2, 3]], [1, [2]], "one", None)))


@cases("from_numpy")
def _from_numpy(draw: Draw, op: str) -> Cases:
    yield from rule("dtypes", *(call(draw.but(each)(2, 3).base) for each in DTYPES))
    yield from rule("0-d and 0-size", call(np.array(2.0)), call(np.zeros((0, 2))))
    yield from invalid(call([1, 2]))


@cases("Tensor.uniform_ Tensor.normal_", judged=Judged.SEEDED)
def _refill(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(draw(2, 3)), call(draw(5, 7), -2.0, 3.0))
    yield from rule("dtypes", *(call(draw.but(each)(35)) for each in (*FLOATS, "int64")))
    for layout in ("transposed", "strided"):
        yield from rule(layout, call(draw.but(layout=layout)(5, 7)))
    yield from rule("0-d and 0-size", call(draw()), call(draw(0)))
    yield from invalid(call(draw(3), 1.0, -1.0))


@cases("randint", judged=Judged.SEEDED)
def _randint(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(10, (2, 3)), call(-5, 5, (35,)))
    yield from rule("dtypes", *(call(2, (9,), dtype=Named(each)) for each in DTYPES))
    yield from rule("integer limits", *(call(2**bits, (5,)) for bits in (27, 28, 32, 62)))
    yield from rule("0-d and 0-size", call(3, ()), call(3, (0, 2)))
    yield from invalid(call(0, (2,)), call(5, 2, (2,)), call(300, (2,), dtype=Named("int8")))


@cases("randperm", judged=Judged.SEEDED)
def _randperm(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(9), call(LONG))
    yield from rule("dtypes", *(call(5, dtype=Named(each)) for each in ("int32", "float32")))
    yield from rule("0-d and 0-size", call(0), call(1))
    yield from invalid(call(-1), call(300, dtype=Named("int8")))
