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
from refflow.onnx.program import CONSTANT, INPUT, DType, Operator, Program, Wire
from refflow.serialization.destination import File, writing
from refflow.version import __version__

NEWEST_OPSET = onnx.defs.onnx_opset_version()
LARGEST_MESSAGE = 2**31 - 2**24  # This is protobuf's limit, less room for the operators.
_LARGEST_INLINE = 1024  # A constant of so many bytes stays when the weights move out.


class Port(NamedTuple):
    """An input or an output of the file. A size that is dynamic has a name."""

    name: str
    shape: Sequence[int | str]


def model_of(
    program: Program,
    inputs: Sequence[Port],
    outputs: Sequence[Port],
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
    for each in program.operators:
        wire = each.outputs[0]
        if each.kind == CONSTANT:
            assert wire.array is not None
            if wire.name and (list_params or not export_params):
                graph.input.append(_described(Port(names[wire], wire.array.shape), wire))
            if export_params or not wire.name:
                weights.append((wire.array, names[wire]))
        elif each.kind != INPUT:
            graph.node.append(_node(each, names, program.opset))
    for port, wire in zip(outputs, program.outputs, strict=True):
        if names[wire] != port.name:
            graph.node.append(helper.make_node("Identity", [names[wire]], [port.name]))
    for array, name in weights:
        graph.initializer.add().CopyFrom(
            numpy_helper.from_array(normalize_bools(np.asarray(array, order="C")), name)
        )
    return model


def _names(program: Program, outputs: Sequence[Port], taken: set[str]) -> dict[Wire, str]:
    names = {wire: wire.name for wire in program.inputs}
    for port, wire in zip(outputs, program.outputs, strict=True):
        if wire.array is None:
            names.setdefault(wire, port.name)
    numbers = count()
    for each in program.operators:
        for wire in each.outputs:
            name = wire.name
            while wire not in names:
                if name and name not in taken:
                    names[wire] = name
                    taken.add(name)
                name = f"{wire.name or each.kind.lower()}_{next(numbers)}"
    return names


def _code(dtype: DType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def _described(port: Port, wire: Wire) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, _code(wire.dtype), list(port.shape))


def _node(each: Operator, names: dict[Wire, str], opset: int) -> onnx.NodeProto:
    _check_dtypes(each, opset)
    inputs = [names[wire] if wire else "" for wire in each.inputs]
    while not inputs[-1]:
        inputs.pop()
    outputs = [names[wire] for wire in each.outputs]
    attributes: dict[str, Any] = {
        name: _code(value) if isinstance(value, np.dtype) else value
        for name, value in each.attributes.items()
    }
    return helper.make_node(
        each.kind, inputs, outputs, each.name or f"node_{outputs[0]}", **attributes
    )


def _check_dtypes(each: Operator, opset: int) -> None:
    """The checker would find these too, but could not say which line of the model is the cause."""
    schema = onnx.defs.get_schema(each.kind, opset)
    for formal, wire in zip(schema.inputs, each.inputs, strict=False):
        kind = wire and onnx.TensorProto.DataType.Name(_code(wire.dtype)).lower()
        if wire and f"tensor({kind})" not in formal.types:
            raise each.origin.error(
                f"ONNX's {each.kind} does not take {wire.dtype.name} in opset {opset}"
            )


def text_of(model: onnx.ModelProto) -> str:
    return "\n".join(
        f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})"
        for node in model.graph.node
    )


def save(model: onnx.ModelProto, f: File, external_data: bool | None) -> None:
    """With None, the weights get a file of their own only if one file cannot hold them."""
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
