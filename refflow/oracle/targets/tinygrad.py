"""tinygrad as a target. On the CPU it needs clang, or else `--device PYTHON`."""

from refflow.oracle.targets.adapter import SUBGRADIENTS, Adapter, Convention, Vjp
from refflow.oracle.targets.numpy_like import has_dim
from refflow.oracle.targets.spelling import Spelling, Table, alike, formula, function

_F = "nn.functional."
_AXIS = {"dim": "axis", "keepdim": "keepdim"}
_WINDOW = {name: name for name in ("stride", "padding", "dilation", "ceil_mode")}


def _methods(by_position: str, names: str, /, **renamed: str) -> dict[str, Spelling]:
    return alike(by_position, names, "Tensor", **renamed)


_OPS: Table = {
    **_methods("input", "abs neg sign square reciprocal sqrt rsqrt exp exp2 log log2 log10"),
    **_methods("input", "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf"),
    **_methods("input", "floor ceil trunc round isnan isinf isfinite logical_not bitwise_not"),
    **_methods("input other", "add sub mul fmod remainder:mod maximum minimum copysign logaddexp"),
    **_methods("input other", "eq ne bitwise_and bitwise_or bitwise_xor"),
    **_methods("input other", "bitwise_left_shift:lshift bitwise_right_shift:rshift"),
    **_methods("input other", "div", rounding_mode="rounding_mode"),
    **_methods("input other", "isclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **_methods("input other", "lt:__lt__ le:__le__ gt:__gt__ ge:__ge__ floor_divide:__floordiv__"),
    **_methods("input exponent", "pow"),
    **_methods("input min max", "clamp"),
    **_methods("input end weight", "lerp"),
    **_methods("input mask value", "masked_fill"),
    "where": function("Tensor.where", "condition input other").when(
        lambda a: a["input"] is not None
    ),
    # Reductions
    **_methods("input", "sum prod", **_AXIS, dtype="dtype"),
    **_methods("input", "mean amax:max amin:min argmax argmin any all logsumexp", **_AXIS),
    **_methods("input", "var std", **_AXIS, correction="correction"),
    **_methods("input", "max min"),
    **_methods("input dim", "cumsum cumprod cummax cummin logcumsumexp softmax log_softmax"),
    **_methods("input", "sort argsort", dim="dim", descending="descending"),
    **_methods("input k", "topk", dim="dim", largest="largest"),
    # Shapes
    **_methods("input shape", "reshape"),
    **_methods("input dims", "permute flip"),
    **_methods("input dim0 dim1", "transpose"),
    **_methods("input dim", "unsqueeze"),
    **_methods("input start_dim end_dim", "flatten"),
    **_methods("input diagonal", "tril triu"),
    **_methods("input offset dim1 dim2", "diagonal"),
    **_methods("input chunks dim", "chunk"),
    **_methods("input dim index", "gather"),
    **_methods("input dim index src reduce", "scatter_reduce", include_self="include_self"),
    **_methods("self size", "Tensor.expand"),
    **_methods("self repeats", "Tensor.repeat"),
    "squeeze": [function("Tensor.squeeze"), function("Tensor.squeeze", "input dim").when(has_dim)],
    "cat": formula("Tensor.cat(*{tensors}, dim={dim})"),
    "stack": formula("Tensor.stack(*{tensors}, dim={dim})"),
    "Tensor.__getitem__": formula("{self}[{key}]"),
    # Layers
    **_methods("input other", "matmul"),
    **_methods("input", f"relu sigmoid {_F}relu6 {_F}silu {_F}mish {_F}softsign {_F}logsigmoid"),
    **_methods("input", f"{_F}hardswish {_F}hardsigmoid"),
    **_methods("input alpha", f"celu {_F}elu"),
    **_methods("input approximate", f"{_F}gelu"),
    **_methods("input beta", f"{_F}softplus"),
    **_methods("input negative_slope", f"{_F}leaky_relu"),
    **_methods("input min_val max_val", f"{_F}hardtanh"),
    **_methods("input p dim eps", f"{_F}normalize"),
    "conv2d": function("Tensor.conv2d", "input weight bias groups stride dilation padding").when(
        lambda a: a["input"].values.ndim == 4 and not isinstance(a["padding"], str)
    ),
    **_methods("input kernel_size", f"{_F}max_pool2d", **_WINDOW),
    **_methods(
        "input kernel_size", f"{_F}avg_pool2d", **_WINDOW, count_include_pad="count_include_pad"
    ),
}

adapter = Adapter(
    imports="import tinygrad.nn\nfrom tinygrad import Tensor, dtypes",
    module="tinygrad",
    tensor="Tensor({array})",
    numpy="{x}.numpy()",
    dtype="dtypes.{name}",
    cast="{x}.cast({dtype})",
    permute="{x}.permute({dims})",
    expand="{x}.expand({shape})",
    gradients=Vjp("({f})({inputs}).gradient({inputs}, gradient={grad})"),
    evaluate="Tensor.realize(*tinygrad.nn.state.get_parameters({x}))",
    use_device="tinygrad.Context(DEV={device}).__enter__()",
    ops=_OPS,
    refusals=["(?i)not supported", "(?i)unsupported"],
    conventions=[
        Convention("tinygrad has its own rules for the dtype of a result", verdicts="wrong dtype"),
        SUBGRADIENTS,
    ],
    install="tinygrad",
)
