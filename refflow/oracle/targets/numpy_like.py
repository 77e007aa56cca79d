"""The spellings and conventions that NumPy shares with the frameworks that follow it."""

from __future__ import annotations

from typing import Any

from refflow.oracle.targets.adapter import Convention
from refflow.oracle.targets.spelling import Arguments, Table, alike, formula, function, tensors

AXIS = {"dim": "axis", "keepdim": "keepdims"}


def has_dim(arguments: Arguments) -> bool:
    return isinstance(arguments["dim"], int)


def _pairs_from_first_dim(pad: tuple[int, ...]) -> list[tuple[int, int]]:
    return list(zip(pad[::2], pad[1::2], strict=True))[::-1]


def _pads_every_dim(arguments: Arguments) -> bool:
    pad = arguments["pad"]
    return bool(len(pad) == 2 * arguments["input"].values.ndim and min(pad) >= 0)


def _states_its_sizes(arguments: Arguments) -> bool:
    """Whether all sizes and dims are explicit. Only PyTorch accepts -1, or sizes without dims."""
    sizes = arguments["s"]
    return sizes is None or (-1 not in sizes and len(sizes) == len(arguments["dim"]))


def _solves_for_matrices(arguments: Arguments) -> bool:
    """Whether the right side is not a batch of vectors, which NumPy does not accept."""
    return arguments["B"].values.ndim in (1, arguments["A"].values.ndim)


def _no_list(dims: Any) -> Any:
    return tuple(dims) if isinstance(dims, list) else dims


def _dims_or_none(dims: Any) -> Any:
    return None if dims == () else dims


NUMPY_LIKE: Table = {
    **alike("input", "abs neg:negative positive sign square reciprocal sqrt exp expm1"),
    **alike("input", "log log2 log10 log1p sin cos tan sinh cosh tanh floor ceil trunc"),
    **alike("input", "asin:arcsin acos:arccos atan:arctan asinh:arcsinh acosh:arccosh"),
    **alike("input", "atanh:arctanh deg2rad:radians rad2deg:degrees conj real imag"),
    **alike("input", "isnan isinf isfinite isposinf isneginf logical_not"),
    **alike("input", "bitwise_not:bitwise_invert"),
    **alike("input", "round", decimals="decimals"),
    "nan_to_num": function("nan_to_num", nan="nan", posinf="posinf", neginf="neginf").converting(
        nan=lambda nan: nan or 0.0
    ),
    **alike("input other", "add sub:subtract mul:multiply div:divide floor_divide remainder"),
    **alike("input other", "maximum minimum atan2:arctan2 logaddexp"),
    **alike("input other", "eq:equal ne:not_equal lt:less le:less_equal gt:greater"),
    **alike("input other", "ge:greater_equal logical_and logical_or logical_xor"),
    **alike("input other", "bitwise_and bitwise_or bitwise_xor"),
    **alike("input other", "bitwise_left_shift:left_shift bitwise_right_shift:right_shift"),
    **alike("input other", "isclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **alike("input exponent", "pow:power"),
    **alike("input min max", "clamp:clip"),
    "where": function("where", "condition input other").when(lambda a: a["input"] is not None),
    # Reductions
    **alike("input", "sum mean prod amax:max amin:min argmax argmin any all", **AXIS),
    **alike("input", "count_nonzero cumsum cumprod", dim="axis"),
    **alike("input", "max min"),
    **{op: function(op, **AXIS, correction="ddof").passing(ddof=1) for op in ("var", "std")},
    "msort": function("sort").passing(axis=0),
    # Shapes
    **alike("tensors", "cat:concatenate stack", dim="axis"),
    **alike("input dim", "unsqueeze:expand_dims"),
    **alike("input dims", "flip permute:transpose tile"),
    **alike("input shape", "reshape"),
    "broadcast_to": function("broadcast_to", "input size").when(lambda a: -1 not in a["size"]),
    **alike("input dim0 dim1", "transpose:swapaxes"),
    **alike("input source destination", "movedim:moveaxis"),
    **alike("input diagonal", "tril triu diag"),
    **alike("input offset dim1 dim2", "diagonal"),
    **alike("input", "zeros_like ones_like"),
    "roll": function("roll", "input shifts dims").converting(dims=_dims_or_none),
    "unbind": function("unstack", dim="axis"),
    "index_select": function("take", "input index dim"),
    "take_along_dim": function("take_along_axis", "input indices dim"),
    "Tensor.__getitem__": formula("{self}[{key}]"),
    "nn.functional.pad": function("pad", "input pad", value="constant_values")
    .when(_pads_every_dim)
    .converting(pad=_pairs_from_first_dim),
    # Linear algebra and Fourier transforms
    **alike("input other", "matmul inner kron"),
    **alike("input vec2", "outer"),
    **alike("input", "trace"),
    **alike("A", "linalg.inv det:linalg.det slogdet:linalg.slogdet"),
    "linalg.solve": function("linalg.solve", "A B").when(_solves_for_matrices),
    **alike("input", "linalg.cholesky", upper="upper"),
    **alike("input", "linalg.eigvalsh linalg.eigh", UPLO="UPLO"),
    "linalg.norm": function("linalg.norm", ord="ord", **AXIS).converting(dim=_no_list),
    "tensordot": function("tensordot", "a b dims").when(lambda a: not tensors("dims")(a)),
    **alike("input", "fft.fft fft.ifft fft.rfft fft.irfft", n="n", dim="axis", norm="norm"),
    **{
        op: function(op, s="s", dim="axes", norm="norm").when(_states_its_sizes)
        for kind in ("fft", "ifft", "rfft", "irfft")
        for op in (f"fft.{kind}2", f"fft.{kind}n")
    },
    **alike("input", "fft.fftshift fft.ifftshift", dim="axes"),
}

FULL_NUMPY: Table = {
    **NUMPY_LIKE,
    **alike("input", "sgn:sign exp2 sinc i0 angle signbit isreal frexp ravel flipud fliplr"),
    **alike("input", "nonzero:argwhere argwhere corrcoef linalg.eigvals linalg.eig"),
    **alike("input other", "true_divide fmod fmax fmin hypot copysign nextafter gcd lcm"),
    **alike("input other", "logaddexp2 equal:array_equal vdot"),
    **alike("input other", "allclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **alike("input exponent", "float_power"),
    **alike("input values", "heaviside"),
    **alike("input", "sum mean prod nansum nanmean cumsum cumprod", **AXIS, dtype="dtype"),
    **alike("input q", "quantile nanquantile", **AXIS, interpolation="method"),
    **alike("input", "argsort", dim="axis", stable="stable"),
    **alike("input n dim", "diff", prepend="prepend", append="append"),
    **alike("y", "trapezoid", x="x", dx="dx", dim="axis"),
    **alike("input", "bincount", weights="weights", minlength="minlength"),
    **alike("elements test_elements", "isin", invert="invert"),
    **alike("tensors", "hstack vstack dstack column_stack linalg.multi_dot"),
    **alike("input k dims", "rot90"),
    **alike("input offset", "diagflat"),
    **alike("input index", "take"),
    "repeat_interleave": function("repeat", "input repeats dim").when(
        lambda a: a["repeats"] is not None
    ),
    **alike("input indices_or_sections", "hsplit vsplit dsplit"),
    **alike("input", "zeros_like ones_like", dtype="dtype"),
    **alike("input fill_value", "full_like", dtype="dtype"),
    **alike("input tensor", "dot"),
    **alike("input n", "matrix_power:linalg.matrix_power"),
    **alike("input other", "linalg.cross", dim="axis"),
    **alike("x y", "linalg.vecdot", dim="axis"),
    **alike("A", "linalg.svd linalg.svdvals", full_matrices="full_matrices"),
    "linalg.vector_norm": function("linalg.vector_norm", "x", ord="ord", **AXIS).converting(
        dim=_no_list
    ),
    **alike("input", "linalg.matrix_norm", ord="ord", keepdim="keepdims"),
    **alike("input", "fft.hfft fft.ihfft", n="n", dim="axis", norm="norm"),
    "linalg.qr": function("linalg.qr", "A", mode="mode").when(lambda a: a["mode"] != "r"),
}
"""The table for frameworks that have all of NumPy's functions."""


def shared_conventions(name: str) -> list[Convention]:
    return [
        Convention(f"{name} has its own rules for the dtype of a result", verdicts="wrong dtype"),
        Convention(
            f"{name} promotes dtypes that PyTorch refuses to mix",
            verdicts="missing error",
            rule="*promotion*",
        ),
        Convention(
            f"{name} defines ops for dtypes that PyTorch refuses",
            verdicts="missing error",
            rule="!invalid call",
            dtype="*int*, bool, complex*",
        ),
        Convention(
            "An empty tuple of axes reduces over none of them",
            "sum mean nansum nanmean amax amin var std count_nonzero logsumexp *norm",
            "wrong shape",
            "*several dims",
        ),
        Convention(
            "A 0-d array has no axis 0 or -1",
            verdicts="unexpected error",
            rule="*0-d*, one element",
        ),
    ]
