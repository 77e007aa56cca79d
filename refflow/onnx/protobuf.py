"""Converts a program to ONNX's own messages. No other module imports the `onnx` package."""

from __future__ import annotations

import os
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from refflow.core.interop.arrays import normalize_bools
from refflow.onnx.errors import Origin
from refflow.onnx.program import CONSTANT, INPUT, DType, Node, Program, Var
from refflow.serialization.destination import File, writing
from refflow.version import __version__

NEWEST_OPSET = onnx.defs.onnx_opset_version()
LARGEST_MESSAGE = 2**31 - 2**24  # This is protobuf's limit, less room for the operators.
_LARGEST_INLINE = 1024  # A constant of so many bytes stays when the weights move out.


class ValueInfo(NamedTuple):
    """An input or an output of the file. A size that is dynamic has a name."""

    name: str
    shape: Sequence[int | str]


def model_of(
    program: Program,
    inputs: Sequence[ValueInfo],
    outputs: Sequence[ValueInfo],
    export_params: bool,
    list_params: bool,
) -> onnx.ModelProto:
    """Parameters are among the inputs with `list_params`, and always if they are left out."""
    taken = {port.name for port in (*inputs, *outputs)}
    names = _names(program, outputs, taken)
    opsets = [helper.make_opsetid("", program.opset)]
    model = helper.make_model(
        helper.make_graph([], "main", [], []),
        opset_imports=opsets,
        ir_version=helper.find_min_ir_version_for(opsets),
        producer_name="refflow",
        producer_version=__version__,
    )
    graph = model.graph
    graph.input.extend(map(_described, inputs, program.inputs))
    graph.output.extend(map(_described, outputs, program.outputs))
    weights = []
    for each in program.nodes:
        var = each.outputs[0]
        if each.kind == CONSTANT:
            assert var.array is not None
            if var.name and (list_params or not export_params):
                graph.input.append(_described(ValueInfo(names[var], var.array.shape), var))
            if export_params or not var.name:
                weights.append((var.array, names[var]))
        elif each.kind != INPUT:
            graph.node.append(_node(each, names, program.opset))
    for port, var in zip(outputs, program.outputs, strict=True):
        if names[var] != port.name:
            graph.node.append(helper.make_node("Identity", [names[var]], [port.name]))
    for array, name in weights:
        graph.initializer.add().CopyFrom(
            numpy_helper.from_array(normalize_bools(np.asarray(array, order="C")), name)
        )
    return model


def _names(program: Program, outputs: Sequence[ValueInfo], taken: set[str]) -> dict[Var, str]:
    names = {var: var.name for var in program.inputs}
    for port, var in zip(outputs, program.outputs, strict=True):
        if var.array is None:
            names.setdefault(var, port.name)
    numbers = count()
    for each in program.nodes:
        for var in each.outputs:
            name = var.name
            while var not in names:
                if name and name not in taken:
                    names[var] = name
                    taken.add(name)
                name = f"{var.name or each.kind.lower()}_{next(numbers)}"
    return names


def _code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _described(port: ValueInfo, var: Var) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, _code(var.dtype), list(port.shape))


def _node(each: Node, names: dict[Var, str], opset: int) -> onnx.NodeProto:
    _check_dtypes(each, opset)
    inputs = [names[var] if var else "" for var in each.inputs]
    while not inputs[-1]:
        inputs.pop()
    outputs = [names[var] for var in each.outputs]
    attributes: dict[str, Any] = {
        name: _code(value) if isinstance(value, np.dtype) else value
        for name, value in each.attributes.items()
    }
    return helper.make_node(
        each.kind, inputs, outputs, each.name or f"node_{outputs[0]}", **attributes
    )


def _check_dtypes(each: Node, opset: int) -> None:
    """Checks the input dtypes. ONNX's checker could not name the line of the model."""
    schema = onnx.defs.get_schema(each.kind, opset)
    for formal, var in zip(schema.inputs, each.inputs, strict=False):
        kind = var and onnx.TensorProto.DataType.Name(_code(var.dtype)).lower()
        if var and f"tensor({kind})" not in formal.types:
            raise each.origin.error(
                f"ONNX's {each.kind} does not take {var.dtype.name} in opset {opset}"
            )


def text_of(model: onnx.ModelProto) -> str:
    return "\n".join(
        f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})"
        for node in model.graph.node
    )


def save(model: onnx.ModelProto, f: File, external_data: bool | None) -> None:
    """Writes the model. By default, weights get their own file only if they are too large."""
    is_large = sum(len(each.raw_data) for each in model.graph.initializer) > LARGEST_MESSAGE
    if not (external_data or is_large):
        with writing(f) as file:
            file.write(model.SerializeToString())
        return
    if external_data is False or not isinstance(f, str | os.PathLike):
        raise Origin().error(
            "its weights need a file of their own, and so a path and external_data"
        )
    beside = f"{os.fspath(f)}.data"
    slim = onnx.ModelProto()
    slim.CopyFrom(model)
    with writing(f) as file, writing(beside) as data:
        for tensor in slim.graph.initializer:
            if len(content := tensor.raw_data) > _LARGEST_INLINE:
                place = {"offset": data.tell(), "length": data.write(content)}
                for key, value in {"location": os.path.basename(beside), **place}.items():
                    tensor.external_data.add(key=key, value=str(value))
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.ClearField("raw_data")
        file.write(slim.SerializeToString())
