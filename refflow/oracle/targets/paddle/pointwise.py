"""Paddle's spellings of the ops that work element by element."""

from refflow.oracle.case import Input
from refflow.oracle.targets.spelling import (
    Arguments,
    Spelling,
    Table,
    alike,
    formula,
    function,
    tensors,
)


def _operator(path: str, sign: str, **renamed: str) -> list[Spelling]:
    """Spells a function of two tensors, and the operator that also takes Python's numbers."""
    named = function(path, "input other", **renamed).when(tensors("input", "other"))
    return [named, formula(f"{{input}} {sign} {{other}}")]


def _has_scalar_bounds(given: Arguments) -> bool:
    bounds = given["min"], given["max"]
    return all(each.values.size == 1 for each in bounds if isinstance(each, Input))


SPELLINGS: Table = {
    "add": _operator("add", "+", alpha="alpha"),
    "sub": _operator("subtract", "-", alpha="alpha"),
    "mul": _operator("multiply", "*"),
    "div": _operator("divide", "/", rounding_mode="rounding_mode"),
    "true_divide": _operator("true_divide", "/"),
    "floor_divide": _operator("floor_divide", "//"),
    "remainder": [
        *_operator("remainder", "%"),
        *(function(path, "input other").when(tensors("other")) for path in ("mod", "floor_mod")),
    ],
    "eq": function("equal", "input other"),
    "ne": _operator("not_equal", "!="),
    "lt": _operator("less_than", "<"),
    "le": _operator("less_equal", "<="),
    "gt": _operator("greater_than", ">"),
    "ge": _operator("greater_equal", ">="),
    "bitwise_and": _operator("bitwise_and", "&"),
    "bitwise_or": _operator("bitwise_or", "|"),
    "bitwise_xor": _operator("bitwise_xor", "^"),
    "bitwise_left_shift": _operator("bitwise_left_shift", "<<"),
    "bitwise_right_shift": _operator("bitwise_right_shift", ">>"),
    "pow": [
        function("pow", "input exponent").when(tensors("input")),
        formula("{input} ** {exponent}"),
    ],
    "Tensor.__invert__": formula("~{self}"),
    **alike("self other", "Tensor.__div__ Tensor.__rdiv__"),
    **alike("input", "abs neg positive sign sgn square reciprocal sqrt rsqrt"),
    **alike("input", "exp expm1 log log2 log10 log1p erf erfinv digamma"),
    **alike("input", "sin cos tan asin acos atan sinh cosh asinh acosh atanh sinc"),
    **alike("input", "deg2rad rad2deg floor ceil trunc frac frexp signbit"),
    **alike("input", "i0 special.i0e:i0e special.i1:i1 special.i1e:i1e"),
    **alike("input", "isnan isinf isfinite isposinf isneginf isreal logical_not bitwise_not"),
    **alike("input", "conj real imag angle"),
    **alike("input", "round", decimals="decimals"),
    # With an `eps` of 0, Paddle does not clamp.
    "logit": function("logit", eps="eps").when(lambda given: given["eps"] != 0),
    **alike("input", "nan_to_num", nan="nan", posinf="posinf", neginf="neginf"),
    **dict.fromkeys(
        ("clamp", "clamp_min", "clamp_max"),
        function("clip", min="min", max="max").when(_has_scalar_bounds),
    ),
    **alike(
        "input other", "maximum minimum fmax fmin atan2 hypot logaddexp nextafter ldexp gcd lcm"
    ),
    **alike("input other", "logical_and logical_or logical_xor igamma:gammainc igammac:gammaincc"),
    **alike("input other", "copysign equal:equal_all"),
    **alike("input other", "isclose allclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **alike("input values", "heaviside"),
    **alike("real imag", "complex"),
    **alike("abs angle", "polar"),
    **alike("input end weight", "lerp"),
    **alike("input n", "polygamma"),
    **alike("input p", "mvlgamma:multigammaln"),
    **alike("condition input other", "where"),
    **alike("input mask value", "masked_fill"),
    **{op: [function(op), function(f"nn.functional.{op}")] for op in ("sigmoid", "tanh")},
    "lgamma": [function("lgamma"), function("gammaln")],
}
