"""NumPy as a target."""

from refflow.oracle.targets.adapter import Adapter
from refflow.oracle.targets.spelling import alike, function

_AXIS = {"dim": "axis", "keepdim": "keepdims"}

SPELLINGS = {
    **alike("input", "abs neg:negative positive sign sgn:sign square reciprocal sqrt"),
    **alike("input", "exp expm1 log log2 log1p sin cos tanh floor ceil trunc"),
    **alike("input", "isnan isinf isfinite logical_not bitwise_not conj real imag"),
    **alike("input", "round", decimals="decimals"),
    **alike("input other", "add sub:subtract mul:multiply div:divide true_divide"),
    **alike("input other", "floor_divide remainder fmod maximum minimum matmul"),
    **alike("input other", "eq:equal ne:not_equal lt:less le:less_equal gt:greater"),
    **alike("input other", "ge:greater_equal equal:array_equal logical_and logical_or"),
    **alike("input other", "logical_xor bitwise_and bitwise_or bitwise_xor"),
    **alike("input other", "isclose allclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **alike("input exponent", "pow:power"),
    **alike("condition input other", "where"),
    **alike("input", "clamp:clip", min="min", max="max"),
    **alike("input", "sum mean prod cumsum cumprod", **_AXIS, dtype="dtype"),
    **alike("input", "amax amin argmax argmin any all count_nonzero", **_AXIS),
    "var": function("var", "input", **_AXIS, correction="correction").passing(correction=1),
    "std": function("std", "input", **_AXIS, correction="correction").passing(correction=1),
    **alike("input", "argsort", dim="axis", stable="stable"),
    **alike("input tensor", "dot"),
    **alike("A", "linalg.inv"),
    **alike("tensors", "cat:concatenate stack", dim="axis"),
    **alike("input dim", "unsqueeze:expand_dims"),
    **alike("input dims", "flip permute:permute_dims"),
    **alike("input shape", "reshape"),
    **alike("input size", "broadcast_to"),
    **alike("input dim0 dim1", "transpose:swapaxes"),
    **alike("input source destination", "movedim:moveaxis"),
    **alike("input", "diagonal", offset="offset", dim1="axis1", dim2="axis2"),
    **alike("input index", "index_select:take", dim="axis"),
    **alike("input", "nonzero:argwhere"),
    **alike("input", "zeros_like ones_like", dtype="dtype"),
    **alike("self key", "Tensor.__getitem__"),
    **alike("self key value", "Tensor.__setitem__"),
}

adapter = Adapter(
    imports="import numpy as np",
    module="np",
    ops=SPELLINGS,
    tensor="{array}",
    numpy="{x}",
    permute="np.transpose({x}, {dims})",
    expand="np.broadcast_to({x}, {shape})",
    conj="np.conj({x})",
)
