"""Cases for the products of quantised matrices."""

from __future__ import annotations

import numpy as np

from refflow.oracle.case import Input, Named, call
from refflow.oracle.cases.inputs import Draw, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule


def _float8(draw: Draw, *shape: int, dtype: str = "float8_e4m3fn") -> Input:
    return given(draw(*shape).base, dtype)


@cases("_scaled_mm nn.functional.scaled_mm")
def _scaled(draw: Draw, op: str) -> Cases:
    def scaled(a: Input, b: Input, recipe: str, dtype: str = "float32", **options: Input) -> Cases:
        is_whole = recipe == "TensorWise"
        shapes = ((), ()) if is_whole else ((a.base.shape[0], 1), (1, b.base.shape[1]))
        left, right = (given(np.abs(draw(*shape).base) + 0.5) for shape in shapes)
        if op == "_scaled_mm":
            yield call(a, b, left, right, out_dtype=Named(dtype), **options)
        else:
            named = Named(f"nn.functional.ScalingType.{recipe}")
            yield call(a, b, left, named, right, named, output_dtype=Named(dtype), **options)

    a, b = _float8(draw, 3, 32), _float8(draw, 32, 16)
    for recipe in ("TensorWise", "RowWise"):
        yield from rule("scales", *scaled(a, b, recipe), *scaled(a, b, recipe, "bfloat16"))
        yield from rule("bias", *scaled(a, b, recipe, bias=draw(16)))
    wide = _float8(draw, 32, 16, dtype="float8_e5m2")
    yield from rule("promotion", *scaled(a, wide, "TensorWise"))
    yield from invalid(*scaled(a, a, "TensorWise"))


@cases("_int_mm")
def _integer(draw: Draw, op: str) -> Cases:
    small = draw.but("int8")
    yield from rule("dtypes", call(small(3, 8), small(8, 5)))
    yield from rule("0-size", call(small(3, 0), small(0, 5)))
    extreme = given(np.full((2, 2001), -127), "int8"), given(np.full((2001, 2), 127), "int8")
    yield from rule("extremes", call(*extreme))
    yield from invalid(call(small(3, 8), small(3, 8)), call(draw(3, 8), draw(8, 5)))
