"""Converts a case to an entry of the manifest, and the tensors that go with it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.core.tensor import dtypes
from refflow.oracle.bounds.elements import same
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.bounds.truth import Truth
from refflow.oracle.case import Case, Input, Judged, Named, cotangent
from refflow.oracle.golden.answers import answers
from refflow.oracle.golden.files import Stored
from refflow.oracle.outcome import Value
from refflow.oracle.reports.repro import differentiated

_OF_NUMBERS = {"bool": "bool", "int": "int64", "float": "float64", "complex": "complex128"}


class OnlyInPythonError(Exception):
    """The case is about Python's own objects or rules, which the format cannot express."""


def entry(case: Case, id: str, profile: Profile) -> tuple[dict[str, Any], dict[str, Stored]]:
    fields: dict[str, Any] = {"op": case.op, "rule": case.rule, "arguments": _arguments(case)}
    fields["inputs"] = {name: _input(x) for name, x in case.inputs.items()}
    fields["outputs"] = {}
    tensors = {f"{id}/{name}": Stored.of(x.values, x.dtype) for name, x in case.inputs.items()}
    truth = Truth(case, profile=profile)
    outcome = truth.outcome
    if outcome.unsupported or (outcome.raised and outcome.raised.is_not_implemented):
        # PyTorch has not implemented the call, so there is no expected result.
        raise OnlyInPythonError
    if outcome.raised:
        fields["error"] = {"class": outcome.raised.classes[0], "message": outcome.raised.message}
        return fields, tensors
    if backward := differentiated(outcome):
        label, _ = backward
        grad = cotangent(outcome.results[label].array.shape, outcome.results[label].dtype)
        fields["backward"] = label
        tensors[f"{id}/grad_output"] = Stored.of(grad.values, grad.dtype)
    has_one_answer = case.judged in (Judged.VALUES, Judged.POINTWISE)
    for label, value in outcome.values.items():
        if label in case.inputs and _is_unchanged(case.inputs[label], value):
            continue
        dtype = _dtype(value)
        fields["outputs"][label] = {"dtype": dtype, "shape": list(value.array.shape)}
        if not has_one_answer:
            fields["outputs"][label]["any_values"] = True
            continue
        stated = dtypes.BY_NAME[dtype]
        widest = dtypes.widest(stated).name if stated.is_inexact else dtype
        parts, described = answers(truth, label)
        fields["outputs"][label] |= described
        for part, array in parts.items():
            kept_as = widest if part in ("truth", "also") else array.dtype.name
            tensors[f"{id}/{label}/{part}"] = Stored.of(np.asarray(array), kept_as)
    # In a file of tensors, an empty tuple would look like a missing answer.
    if not fields["outputs"]:
        raise OnlyInPythonError
    return fields, tensors


def _is_unchanged(x: Input, after: Value) -> bool:
    return x.values.shape == after.array.shape and bool(same(x.values, after.array).all())


def _dtype(value: Value) -> str:
    name = _OF_NUMBERS.get(value.dtype.removeprefix("Python's "), value.dtype)
    if name not in dtypes.BY_NAME:
        raise OnlyInPythonError
    return name


def _input(x: Input) -> dict[str, Any]:
    fields: dict[str, Any] = {"dtype": x.dtype, "shape": list(x.values.shape)}
    if x.view and x.view.method != "conj":
        seen = x.view.of_array(x.base.copy())
        fields["strides"] = [each // seen.itemsize for each in seen.strides]
    return fields | ({"requires_grad": True} if x.requires_grad else {})


def _arguments(case: Case) -> dict[str, Any]:
    """Returns the arguments by name and with defaults, so that a reader needs no signature."""
    names = {x: name for name, x in case.inputs.items()}
    if case.function:  # A user's function has its positional arguments listed by number.
        named = {**{str(at): x for at, x in enumerate(case.args)}, **case.kwargs}
        return {name: _encoded(value, names) for name, value in named.items()}
    signature = OPS[case.op].signature
    try:
        given = signature.bind(*case.args, **case.kwargs).arguments
    except TypeError:
        raise OnlyInPythonError from None
    arguments = {}
    for name, parameter in signature.parameters.items():
        if name in given:
            arguments[name] = _encoded(given[name], names)
        else:
            with suppress(OnlyInPythonError):
                arguments[name] = _encoded(parameter.default, names)
    return arguments


def _encoded(value: Any, names: Mapping[Input, str]) -> Any:
    if isinstance(value, Input):
        return {"tensor": names[value]}
    if isinstance(value, Named | dtypes.dtype):
        return {"name": value.name}
    if isinstance(value, list | tuple):
        return [_encoded(item, names) for item in value]
    if isinstance(value, slice):
        return {"slice": _encoded([value.start, value.stop, value.step], names)}
    if isinstance(value, complex):
        return {"complex": _encoded([value.real, value.imag], names)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is ...:
        return {"name": "ellipsis"}
    if value is None or isinstance(value, int | float | str):
        return value
    if str(value).startswith("torch."):  # One of PyTorch's dtypes, given to a user's function.
        return {"name": str(value).removeprefix("torch.")}
    raise OnlyInPythonError
