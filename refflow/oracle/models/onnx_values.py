"""Finds the inputs and outputs of a PyTorch model's layers among the values of an ONNX graph.

Exporters name nodes in different ways and fold some layers into others. So the search goes by
value: each tensor that PyTorch computed is paired with the graph's tensor that is nearest to it.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.core.trees import tree_leaves, tree_map
from refflow.oracle import conversion
from refflow.oracle.models.recording import Record
from refflow.oracle.outcome import CannotCheckError, Raised

_EQUAL = 1e-6  # Two tensors within this relative distance differ only by rounding.
_SAME = 0.05  # A layer's input matches a tensor of the graph within this relative distance.
# A layer's output counts as absent from the graph if the next layer's output has a match that is
# this many times nearer.
_FAR_NEARER = 30


def run(path: str | os.PathLike[str], inputs: Sequence[Any]) -> tuple[list[Array], list[Array]]:
    """Returns the graph's outputs, and from a second run all the tensors that it computes."""
    try:
        onnx, runtime = map(importlib.import_module, ("onnx", "onnxruntime"))
    except ModuleNotFoundError as error:
        raise CannotCheckError(
            f"{error.name} is missing; run `pip install onnx onnxruntime`"
        ) from None
    arrays = [each for each in tree_leaves(list(inputs)) if conversion.is_array(each)]
    given = [conversion.as_numpy(conversion.as_input(each)) for each in arrays]

    def outputs(model: Any) -> list[Array]:
        session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
        names = [each.name for each in session.get_inputs()]
        if len(names) != len(given):
            raise CannotCheckError(f"{path} takes {len(names)} inputs, but there are {len(given)}")
        return list(session.run(None, dict(zip(names, given, strict=True))))

    try:
        results, model = outputs(os.fspath(path)), onnx.load(os.fspath(path))
        shown = {"", *(each.name for each in model.graph.output)}
        hidden = [name for node in model.graph.node for name in node.output if name not in shown]
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in hidden)
        values = outputs(model.SerializeToString())
    except CannotCheckError:
        raise
    except Exception as error:
        raise CannotCheckError(f"cannot run {path}: {Raised.of(error)}") from None
    return results, [*given, *(each for each in values if isinstance(each, np.ndarray))]


class _Values:
    def __init__(self, values: Sequence[Array]) -> None:
        self._by_size: dict[int, list[Array]] = {}
        for each in values:
            self._by_size.setdefault(each.size, []).append(each)

    def nearest(self, tensors: Any) -> tuple[Any, float]:
        """Replaces each floating-point array by the nearest tensor of the graph.

        It also returns the largest relative distance between an array and its replacement.
        """
        distances = [0.0]

        def swap(tensor: Any) -> Any:
            if not conversion.is_array(tensor):
                return tensor
            own = conversion.as_numpy(conversion.as_input(tensor))
            if own.dtype.kind != "f":  # Masks and positions are often folded into constants.
                return own
            others = [
                x.reshape(own.shape)
                for x in self._by_size.get(own.size, ())
                if x.dtype == own.dtype
            ]
            found = [_distance(own, each) for each in others]
            distances.append(min(found, default=np.inf))
            return others[int(np.argmin(found))] if found else own

        return tree_map(swap, tensors), max(distances)


def _distance(own: Array, other: Array) -> float:
    is_finite = np.isfinite(own)
    a, b = own[is_finite].astype(np.float64), other[is_finite].astype(np.float64)
    distance = np.linalg.norm(a - b) / (np.linalg.norm(a) or 1)
    return float(distance) if np.isfinite(distance) else 1e9  # A tensor with NaN ranks last.


def located(records: Sequence[Record], whole: Record, values: Sequence[Array]) -> Iterator[Record]:
    """Yields PyTorch's records, with their tensors replaced by the graph's.

    `whole` is the record of the whole model.
    """
    graph = _Values(values)
    outputs = [graph.nearest(each.output) for each in records]
    final = graph.nearest(whole.output)[1]
    first: Record | None = None  # The first of some layers that were folded into one.
    for at, (record, (output, distance)) in enumerate(zip(records, outputs, strict=True)):
        start = record if first is None else first._replace(path=(*first.path, *record.path))
        is_folded = (
            at + 1 < len(records)
            and max(outputs[at + 1][1] * _FAR_NEARER, _EQUAL) < distance
            and _feeds(record, records[at + 1])
        )
        first = start if is_folded else None
        if first is None:
            (args, kwargs), offset = graph.nearest((start.args, dict(start.kwargs)))
            is_absent = np.isinf(distance) or max(final * _FAR_NEARER**2, _SAME) < distance
            yield Record(start.path, args, kwargs, None if offset > _SAME or is_absent else output)


def _feeds(record: Record, following: Record) -> bool:
    """Whether a layer's one output is all that the next layer takes."""
    if len(record.output) != 1 or len(following.args) != 1 or following.kwargs:
        return False
    a, b = record.output[0], following.args[0]
    is_inside = record.path[0].startswith(f"{following.path[0]}.")
    return not is_inside and conversion.is_array(b) and a.shape == b.shape and bool((a == b).all())
