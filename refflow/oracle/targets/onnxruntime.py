"""ONNX Runtime as a target. Each case is a graph of one node, so no exporter takes part."""

from __future__ import annotations

from typing import Any

from refflow.oracle.targets.adapter import Adapter, Convention
from refflow.oracle.targets.spelling import Arguments, Choices, Spelling, Table, formula, tensors

_IMPORTS = """\
import onnx
import onnxruntime
from onnx import helper


def run(op, *inputs, outputs=1, **attributes):
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feed = {name: np.array(x, order="C") for name, x in zip(names, inputs) if name}
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    given = [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feed.items()]
    wanted = [onnx.ValueInfoProto(name=f"y{i}") for i in range(outputs)]
    node = helper.make_node(op, names, [y.name for y in wanted], **attributes)
    graph = helper.make_graph([node], op, given, wanted)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    results = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    return tuple(results) if outputs > 1 else results[0]
"""

_F = "nn.functional."


def _node(operator: str, operands: str = "input", rest: str = "") -> Spelling:
    """Spells a node whose first inputs are the tensors `operands`. `rest` is Python source."""
    names = operands.split()
    parts = [f'"{operator}"', *(f"{{{name}}}" for name in names), *[rest] * bool(rest)]
    return formula(f"run({', '.join(parts)})").when(tensors(*names))


def _nodes(operands: str, pairs: str, rest: str = "") -> dict[str, Spelling]:
    """Spells several ops. `pairs` has words like "abs:Abs": PyTorch's name, then ONNX's."""
    named = (pair.split(":") for pair in pairs.split())
    return {op: _node(operator, operands, rest) for op, operator in named}


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]


def _axes(dim: Any) -> list[int] | None:
    return None if dim is None else _listed(dim) or None


def _has_dim(given: Arguments) -> bool:
    return isinstance(given["dim"], int)


def _has_floats(given: Arguments) -> bool:
    return all(x.base.dtype.kind == "f" for x in (given["input"], given["other"]))


def _window(operator: str, rank: int, operands: str, rest: str) -> Spelling:
    """Spells a convolution or a pooling over `rank` dims, for inputs that have a batch dim."""

    def each(value: Any) -> list[int] | None:
        sizes = _listed(value) if value else None
        return sizes * rank if sizes and len(sizes) == 1 else sizes

    def fits(given: Arguments) -> bool:
        return given["input"].values.ndim == rank + 2 and not isinstance(given["padding"], str)

    spelling = _node(operator, operands, f"{rest}, pads={{padding}}").when(fits)
    sizes = [name for name in ("kernel_size", "stride", "dilation") if name in spelling.parameters]
    return spelling.converting(
        padding=lambda padding: 2 * (each(padding) or [0] * rank), **dict.fromkeys(sizes, each)
    )


_CONVOLUTION = "{bias}, strides={stride}, dilations={dilation}, group={groups}"
_POOL = "kernel_shape={kernel_size}, strides={stride} or {kernel_size}, ceil_mode={ceil_mode}"
_REDUCTIONS = (
    "sum:ReduceSum mean:ReduceMean prod:ReduceProd amax:ReduceMax amin:ReduceMin "
    "logsumexp:ReduceLogSumExp"
)

_OPS: Table = {
    **_nodes("input", "abs:Abs neg:Neg sign:Sign reciprocal:Reciprocal sqrt:Sqrt exp:Exp log:Log"),
    **_nodes("input", "sin:Sin cos:Cos tan:Tan asin:Asin acos:Acos atan:Atan erf:Erf"),
    **_nodes("input", "sinh:Sinh cosh:Cosh tanh:Tanh asinh:Asinh acosh:Acosh atanh:Atanh"),
    **_nodes("input", "floor:Floor ceil:Ceil round:Round isnan:IsNaN isinf:IsInf"),
    **_nodes("input", "logical_not:Not bitwise_not:BitwiseNot sigmoid:Sigmoid relu:Relu selu:Selu"),
    **_nodes("input", f"{_F}softplus:Softplus {_F}softsign:Softsign {_F}mish:Mish"),
    **_nodes("input", f"{_F}hardswish:HardSwish"),
    **_nodes("input other", "add:Add sub:Sub mul:Mul maximum:Max minimum:Min matmul:MatMul"),
    **_nodes("input other", "eq:Equal lt:Less le:LessOrEqual gt:Greater ge:GreaterOrEqual"),
    **_nodes("input other", "logical_and:And logical_or:Or logical_xor:Xor"),
    **_nodes("input other", "bitwise_and:BitwiseAnd bitwise_or:BitwiseOr bitwise_xor:BitwiseXor"),
    "div": _node("Div", "input other").when(_has_floats),
    "fmod": _node("Mod", "input other", "fmod=1"),
    "remainder": _node("Mod", "input other").when(lambda given: not _has_floats(given)),
    "pow": _node("Pow", "input exponent"),
    "where": _node("Where", "condition input other"),
    f"{_F}hardsigmoid": _node("HardSigmoid", rest="alpha=1 / 6"),
    f"{_F}gelu": _node("Gelu", rest="approximate={approximate}"),
    **_nodes("input", f"{_F}elu:Elu celu:Celu", "alpha=float({alpha})"),
    f"{_F}leaky_relu": _node("LeakyRelu", rest="alpha=float({negative_slope})"),
    **_nodes("input", "softmax:Softmax log_softmax:LogSoftmax", "axis={dim}"),
    **{
        op: spelling.converting(dim=_axes)
        for op, spelling in _nodes("input", _REDUCTIONS, "{dim}, keepdims={keepdim}").items()
    },
    "linalg.vector_norm": _node("ReduceL2", "x", "{dim}, keepdims={keepdim}").converting(dim=_axes),
    "argmax": _node("ArgMax", rest="axis={dim}, keepdims={keepdim}").when(_has_dim),
    "argmin": _node("ArgMin", rest="axis={dim}, keepdims={keepdim}").when(_has_dim),
    "cumsum": _node("CumSum", rest="{dim}"),
    "topk": _node("TopK", rest="[{k}], outputs=2, axis={dim}, largest={largest}"),
    "tril": _node("Trilu", rest="{diagonal}, upper=0"),
    "triu": _node("Trilu", rest="{diagonal}"),
    "det": _node("Det", "A"),
    "addmm": _node("Gemm", "mat1 mat2 input", "alpha={alpha}, beta={beta}").converting(
        alpha=float, beta=float
    ),
    "cat": formula('run("Concat", *{tensors}, axis={dim})'),
    "unsqueeze": _node("Unsqueeze", rest="[{dim}]"),
    "gather": _node("GatherElements", "input index", "axis={dim}"),
    "index_select": _node("Gather", "input index", "axis={dim}").when(
        lambda given: given["index"].values.ndim == 1
    ),
    "scatter_add": _node("ScatterElements", "input index src", 'axis={dim}, reduction="add"').when(
        lambda given: given["index"].values.shape == given["src"].values.shape
    ),
    f"{_F}layer_norm": _node(
        "LayerNormalization", "input weight", "{bias}, axis=-len({normalized_shape}), epsilon={eps}"
    ),
    f"{_F}grid_sample": _node(
        "GridSample",
        "input grid",
        "mode={mode}, padding_mode={padding_mode}, align_corners={align_corners}",
    ).converting(mode=Choices(bilinear="linear", nearest="nearest", bicubic="cubic")),
    **{f"conv{n}d": _window("Conv", n, "input weight", _CONVOLUTION) for n in (1, 2, 3)},
    **{
        f"{_F}max_pool{n}d": _window("MaxPool", n, "input", f"{_POOL}, dilations={{dilation}}")
        for n in (1, 2, 3)
    },
    **{
        op: _window("AveragePool", n, "input", f"{_POOL}, count_include_pad={{count_include_pad}}")
        for n, op in enumerate(("avg_pool1d", f"{_F}avg_pool2d", f"{_F}avg_pool3d"), 1)
    },
}

adapter = Adapter(
    imports=_IMPORTS,
    module="onnxruntime",
    tensor="np.asarray({array})",
    dtype="np.dtype('{name}')",
    dtypes={"bfloat16": "np.bfloat16"},  # NumPy has none, so ONNX Runtime cannot be given one.
    ops=_OPS,
    refusals=["NOT_IMPLEMENTED", "Type Error", "bound to different types", "MLDataType for"],
    conventions=[
        Convention("ONNX has its own rules for the dtype of a result", verdicts="wrong dtype"),
        Convention(
            "A 0-d tensor has no axis 0 or -1",
            verdicts="unexpected error",
            rule="*0-d*, one element",
        ),
    ],
    install="onnx onnxruntime",
)
