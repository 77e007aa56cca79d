"""MLX as a target."""

from refflow.oracle.targets.adapter import SUBGRADIENTS, Adapter, Convention, Vjp
from refflow.oracle.targets.numpy_like import AXIS, NUMPY_LIKE, has_dim, shared_conventions
from refflow.oracle.targets.spelling import Table, alike, formula, function

_F = "nn.functional."

_OPS: Table = {
    **NUMPY_LIKE,
    **alike("input", "rsqrt erf erfinv sigmoid"),
    **alike("input", "softmax logsumexp logcumsumexp", **AXIS),
    **alike("input start_dim end_dim", "flatten"),
    **alike("input dim sizes", "unflatten"),
    **alike("self key value", "Tensor.__setitem__"),
    "argsort": function("argsort", dim="axis"),
    "sort": formula("(mx.sort({input}, {dim}), mx.argsort({input}, {dim}))"),
    "addmm": function("addmm", "input mat1 mat2", alpha="alpha", beta="beta"),
    "linalg.vector_norm": [
        function("linalg.norm", "x", ord="ord", **AXIS).when(has_dim),
        function("linalg.norm", "x", keepdim="keepdims"),
    ],
    "linalg.cross": function("linalg.cross", "input other", dim="axis"),
    "relu": formula("nn.relu({input})"),
    "selu": formula("nn.selu({input})"),
    "celu": formula("nn.celu({input}, {alpha})"),
    "log_softmax": formula("nn.log_softmax({input}, {dim})"),
    **{
        _F + op: formula(f"nn.{op}({{input}})")
        for op in ("gelu", "silu", "mish", "softplus", "softsign", "relu6", "hardswish")
    },
    f"{_F}logsigmoid": formula("nn.log_sigmoid({input})"),
    f"{_F}elu": formula("nn.elu({input}, {alpha})"),
    f"{_F}leaky_relu": formula("nn.leaky_relu({input}, {negative_slope})"),
    f"{_F}glu": formula("nn.glu({input}, {dim})"),
}

adapter = Adapter(
    imports="import mlx.core as mx\nimport mlx.nn as nn",
    module="mx",
    tensor="mx.array({array}, {dtype})",
    numpy="np.array({x})",
    dtypes={"bool": "mx.bool_"},
    permute="mx.transpose({x}, {dims})",
    expand="mx.broadcast_to({x}, {shape})",
    conj="mx.conj({x})",
    gradients=Vjp("mx.vjp({f}, [{inputs}], [{grad}])[1]"),
    evaluate="mx.eval({x})",
    use_device="mx.set_default_device(getattr(mx, {device}))",
    ops=_OPS,
    refusals=[
        "(?i)not (yet )?(support|implemented)|only.* support|unsupported|NYI",
        "must (have type|promote to)|Cannot calculate VJP",
        "incompatible function arguments|Cannot index mlx array using the given type",
    ],
    conventions=[
        Convention(
            "Indices are not checked, and what one out of range does is undefined",
            "__getitem__ __setitem__ index_select take_along_dim",
            "missing error, crash",
            "invalid call",
        ),
        Convention(
            "For floats it is the floor of the rounded quotient",
            "floor_divide",
            "wrong value, inaccurate",
            dtype="*float*",
        ),
        SUBGRADIENTS,
        *shared_conventions("MLX"),
    ],
    install="'mlx[cpu]'",
)
