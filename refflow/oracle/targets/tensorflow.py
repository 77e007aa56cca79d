"""TensorFlow as a target, in eager mode."""

from __future__ import annotations

from typing import Any

from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.targets.adapter import SUBGRADIENTS, Adapter, Convention, Vjp
from refflow.oracle.targets.numpy_like import AXIS, has_dim
from refflow.oracle.targets.spelling import (
    Choices,
    Spelling,
    Table,
    alike,
    formula,
    function,
    tensors,
)

_F = "nn.functional."


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _binary(operands: str, names: str, within: str = "math") -> dict[str, Spelling]:
    """Returns TensorFlow's spellings of binary ops, for calls with two tensors only.

    TensorFlow does not promote Python's numbers as PyTorch does.
    """
    table = alike(operands, names, within)
    return {op: spelling.when(tensors(*operands.split())) for op, spelling in table.items()}


def _convolutions() -> list[Spelling]:
    """Spells `conv2d` without and with a bias. TensorFlow keeps the channels last."""

    def pair(value: Any) -> list[int]:
        return (_listed(value) * 2)[:2]

    bare = (
        "tf.nn.conv2d(tf.transpose({input}, [0, 2, 3, 1]), tf.transpose({weight}, [2, 3, 1, 0]), "
        "{stride}, {padding}, dilations={dilation})"
    )
    return [
        formula(f"tf.transpose({expression}, [0, 3, 1, 2])")
        .when(lambda a: a["input"].values.ndim == 4 and not isinstance(a["padding"], str))
        .converting(
            stride=pair, dilation=pair, padding=lambda pad: [[n, n] for n in (0, *pair(pad), 0)]
        )
        for expression in (bare, f"tf.nn.bias_add({bare}, {{bias}})")
    ]


_OPS: Table = {
    **alike("input", "abs neg:negative sign square reciprocal sqrt rsqrt exp expm1", "math"),
    **alike("input", "log log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh", "math"),
    **alike("input", "atanh floor ceil round sigmoid erf erfc erfinv lgamma digamma", "math"),
    **alike("input", "isnan:is_nan isinf:is_inf isfinite:is_finite logical_not", "math"),
    **alike("input", "conj real imag angle i0:bessel_i0 special.ndtri", "math"),
    **alike("input", "special.i0e:bessel_i0e special.i1:bessel_i1 special.i1e:bessel_i1e", "math"),
    **alike("input", "special.bessel_j0 special.bessel_j1", "math.special"),
    **alike("input", "special.bessel_y0 special.bessel_y1", "math.special"),
    **alike("input", "bitwise_not:invert", "bitwise"),
    **_binary("input other", "add sub:subtract mul:multiply div:truediv maximum minimum atan2"),
    **_binary("input other", "floor_divide:floordiv remainder:floormod nextafter xlogy"),
    **_binary("input other", "eq:equal ne:not_equal lt:less le:less_equal gt:greater"),
    **_binary("input other", "ge:greater_equal logical_and logical_or logical_xor"),
    **_binary("input other", "igamma igammac special.zeta special.xlog1py"),
    **_binary("input other", "bitwise_and bitwise_or bitwise_xor", "bitwise"),
    **_binary("input exponent", "pow"),
    "where": function("where", "condition input other").when(tensors("input", "other")),
    **alike("input", f"relu selu {_F}relu6 {_F}silu {_F}elu {_F}softplus {_F}softsign", "nn"),
    f"{_F}logsigmoid": function("math.log_sigmoid"),
    f"{_F}leaky_relu": function("nn.leaky_relu", "input negative_slope"),
    f"{_F}gelu": function("nn.gelu", "input approximate").converting(
        approximate=Choices(none=False, tanh=True)
    ),
    **alike("input dim", "softmax log_softmax", "nn"),
    # Reductions
    **alike("input", "sum:reduce_sum mean:reduce_mean prod:reduce_prod", **AXIS),
    **alike("input", "amax:reduce_max amin:reduce_min logsumexp:reduce_logsumexp", **AXIS),
    **alike("input", "any:reduce_any all:reduce_all", **AXIS),
    **alike("input", "count_nonzero", "math", dim="axis"),
    **alike("input dim", "cumsum cumprod logcumsumexp:cumulative_logsumexp", "math"),
    **{op: function(op, "input dim").when(has_dim) for op in ("argmax", "argmin")},
    "msort": function("sort").passing(axis=0),
    "topk": function("math.top_k", "input k").passing(index_type="int64"),
    # Shapes and indexing
    **alike("tensors dim", "cat:concat stack"),
    **alike("input dim", "unsqueeze:expand_dims"),
    "reshape": function("reshape", "input shape").converting(shape=_listed),
    "flip": function("reverse", "input dims").converting(dims=_listed),
    "broadcast_to": function("broadcast_to", "input size").when(lambda a: -1 not in a["size"]),
    **alike("input", "zeros_like ones_like"),
    "unbind": function("unstack", dim="axis"),
    "index_select": function("gather", "input index", dim="axis").when(
        lambda a: a["index"].values.ndim == 1
    ),
    f"{_F}embedding": function("nn.embedding_lookup", "weight input"),
    # Linear algebra, convolution and Fourier transforms
    "matmul": function("matmul", "input other").when(
        lambda a: min(a["input"].values.ndim, a["other"].values.ndim) > 1
    ),
    **alike("input mat2", "mm:matmul bmm:matmul"),
    **alike("input vec", "mv:matvec", "linalg"),
    "einsum": formula("tf.einsum(*{args})").when(
        lambda a: isinstance(a["args"][0], str) and not isinstance(a["args"][1], list | tuple)
    ),
    **alike("A", "linalg.inv det slogdet", "linalg"),
    **alike("input", "linalg.cholesky linalg.eigh linalg.eigvalsh matrix_exp:expm", "linalg"),
    "linalg.solve": function("linalg.solve", "A B").when(
        lambda a: a["A"].values.ndim == a["B"].values.ndim
    ),
    "linalg.qr": function("linalg.qr", "A"),
    "linalg.svdvals": function("linalg.svd", "A").passing(compute_uv=False),
    "linalg.vector_norm": function("math.reduce_euclidean_norm", "x", **AXIS),
    "conv2d": _convolutions(),
    **alike("input", "fft.fft fft.ifft fft.rfft fft.irfft", "signal"),
}

_TAPE = """\
with tf.GradientTape() as tape:
    tape.watch([{inputs}])
    output = ({f})({inputs})
map(tf.convert_to_tensor, tape.gradient(output, [{inputs}], {grad}, "zero"))"""

_ACCUMULATOR = """\
with tf.autodiff.ForwardAccumulator([{inputs}], [{tangents}]) as accumulator:
    output = ({f})({inputs})
accumulator.jvp(output)"""

_NESTED_TAPES = """\
with tf.GradientTape() as outer, tf.GradientTape() as tape:
    outer.watch([{inputs}])
    tape.watch([{inputs}])
    grads = tape.gradient(({f})({inputs}), [{inputs}], {grad}, "zero")
    grads = list(map(tf.convert_to_tensor, grads))
map(tf.convert_to_tensor, outer.gradient(grads, [{inputs}], [{tangents}], "zero"))"""

adapter = Adapter(
    imports="import tensorflow as tf",
    module="tf",
    tensor="tf.constant({array})",
    numpy="{x}.numpy()",
    cast="tf.cast({x}, {dtype})",
    permute="tf.transpose({x}, {dims})",
    expand="tf.broadcast_to({x}, {shape})",
    conj="tf.math.conj({x})",
    gradients=Vjp(_TAPE),
    jvp=_ACCUMULATOR,
    hvp=_NESTED_TAPES,
    use_device="tf.device({device}).__enter__()",
    ops=_OPS,
    refusals=[
        "Value for attr '\\w+' of \\w+ is not in the list of allowed values",
        "Could not find device for node",
        "was expected to be a \\w+ tensor but is a",
        "must have the same dtype",
        "Tensor conversion requested dtype",
        "Cannot convert .* to EagerTensor of dtype",
        "gradient registry has no entry",
        "requires tf.\\w+ or tf.\\w+ inputs",
    ],
    conventions=[
        Convention(
            "TensorFlow has its own rules for the dtype of a result", verdicts="wrong dtype"
        ),
        Convention("The sign of NaN is NaN", "sign", "wrong value", "NaN*"),
        Convention("The mean of integers is an integer", "mean", "missing error", dtype="*int*"),
        Convention("An empty list of axes reduces over none", "*", "wrong shape", "*several dims"),
        Convention(
            "A 0-d tensor has no axis 0 or -1",
            verdicts="unexpected error",
            rule="*0-d*, one element",
        ),
        SUBGRADIENTS,
    ],
    profile=Profile(flush_to_zero=True),
    install="tensorflow",
)
