"""Cases for the functions that answer questions about dtypes and shapes."""

from __future__ import annotations

import itertools

from refflow.oracle.case import Named, call
from refflow.oracle.cases.inputs import DTYPES, Draw
from refflow.oracle.cases.pointwise.elementwise import PROMOTIONS
from refflow.oracle.cases.rules import PLAIN, Cases, cases, invalid, rule


@cases("is_tensor is_floating_point is_complex numel")
def _of_a_tensor(draw: Draw, op: str) -> Cases:
    yield from rule("dtypes", *(call(draw.but(each)(2, 3)) for each in DTYPES))
    yield from rule("0-d and 0-size", call(draw()), call(draw(0, 2)))
    yield from rule("Python numbers", call(1.5))


@cases("broadcast_shapes")
def _broadcast_shapes(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call((2, 1), (3,)), call((4, 1, 1), (2, 1), (3,)))
    yield from rule("0-d and 0-size", call(), call((), (2,)), call((0, 1), (1, 3)))
    yield from invalid(call((2,), (3,)), call((0,), (2,)))


@cases("promote_types can_cast")
def _of_two_dtypes(draw: Draw, op: str) -> Cases:
    pairs = itertools.product(DTYPES, repeat=2)
    return rule("promotion", *(call(Named(a), Named(b)) for a, b in pairs))


@cases("result_type")
def _result_type(draw: Draw, op: str) -> Cases:
    for a, b in PROMOTIONS:
        x, y = draw.but(a), draw.but(b)
        yield from rule("promotion", call(x(2), y(2)))
        yield from rule("promotion with 0-d", call(x(2), y()), call(x(), y(2)), call(x(), y()))
    for dtype, number in itertools.product(DTYPES, (True, 2, 0.5, 1j)):
        yield from rule("Python numbers", call(draw.but(dtype)(2), number))


@cases("is_conj is_neg get_device Tensor.to_dense is_signed is_nonzero Tensor.dim_order")
def _of_a_layout(draw: Draw, op: str) -> Cases:
    others = [draw.but("uint8")(1), draw.but("complex64", "conjugated")(1), draw(0)]
    yield from rule("plain", call(draw()), *map(call, others))
    yield from rule("channels_last", call(draw.but(layout="channels_last")(2, 3, 4, 5)))


@cases("Tensor.dim_order")
def _ambiguous_order(draw: Draw, op: str) -> Cases:
    plain, last = Named("contiguous_format"), Named("channels_last")
    inputs = [draw(2, 3), draw(2, 1, 3), draw(1, 2, 3, 4), draw.but(layout="transposed")(2, 3)]
    inputs += [draw.but(layout="expanded")(2, 3), draw.but(layout="channels_last")(1, 2, 3, 4)]
    for x, check in itertools.product(inputs, [True, [plain], [last], [plain, last]]):
        yield from rule("ambiguity", call(x, ambiguity_check=check))
    yield from invalid(*(call(draw(2), ambiguity_check=each) for each in (1, [1])))


@cases("typename")
def _typename(draw: Draw, op: str) -> Cases:
    return rule(PLAIN, *map(call, [1, None, [1.5], len, int, itertools.product]))


@cases("is_same_size")
def _of_two_tensors(draw: Draw, op: str) -> Cases:
    return rule("plain", call(draw(2, 3), draw(2, 3)), call(draw(1), draw()))


@cases("Tensor.apply_ Tensor.map_ Tensor.map2_")
def _python_function(draw: Draw, op: str) -> Cases:
    others = {"Tensor.apply_": [], "Tensor.map_": [draw(3)], "Tensor.map2_": [draw(3), draw(1)]}[op]
    rest = [*others, max if others else abs]
    yield from rule("dtypes", call(draw.but("float64")(3), *rest))
    yield from rule(
        "plain", call(draw(2, 3), *rest), call(draw.but(layout="transposed")(2, 3), *rest)
    )
    yield from rule("invalid call", call(draw.but(grad=True)(3), *rest))
