"""Judges each layer of a second implementation on the inputs that the layer really got."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from refflow.core.trees import tree_map
from refflow.oracle import conversion, matching
from refflow.oracle.bounds.judge import Verdict
from refflow.oracle.bounds.rounding import IEEE, Profile
from refflow.oracle.models import onnx_values, recording
from refflow.oracle.models.recording import Record
from refflow.oracle.outcome import CannotCheckError

PASSED, WRONG, NOT_JUDGED = "passed", "wrong", "not judged"

# Errors this small do no harm to a model. PyTorch's own GELU has them in its lower tail.
_NEGLIGIBLE_ULPS = 16


class Layer(NamedTuple):
    """The verdict on one call of a layer."""

    name: str  # Its dotted path. Layers that were fused are joined by " + ".
    kind: str  # The name of its class.
    status: str
    used: float = 0.0  # The share of its bound that a passing layer uses.
    message: str = ""


@dataclass
class Comparison:
    """The layers in the order in which they finished, so that the whole model is the last."""

    layers: list[Layer]

    @property
    def first_wrong(self) -> Layer | None:
        return next((each for each in self.layers if each.status == WRONG), None)

    @property
    def summary(self) -> str:
        if layer := self.first_wrong:
            return f"The first layer that leaves its bound is {layer.name} ({layer.kind})."
        passed = sum(each.status == PASSED for each in self.layers)
        rest = f" {len(self.layers) - passed} could not be judged." * (passed < len(self.layers))
        return f"{passed} of {len(self.layers)} layers are within their bounds.{rest}"


def compare(model: Any, other: Any, *inputs: Any, profile: Profile = IEEE) -> Comparison:
    """Checks `other` against `model`, a PyTorch or refflow module, one layer at a time.

    `other` is the path of an ONNX file, or a module whose layers have the same names. That module
    may be compiled, ported, on another device or in another dtype. For any other framework, `other`
    is a dict that maps each layer's name to `(inputs, output)`. If `other` is a plain function,
    only its final output is judged.
    """
    if not hasattr(model, "named_modules"):
        raise TypeError(f"compare(): model must be a module, not {type(model).__name__}")
    modules = dict(model.named_modules())
    layers = [_judged(record, modules, other, profile) for record in _records(model, other, inputs)]
    if all(each.status == NOT_JUDGED for each in layers):
        reason = f": {layers[-1].message}" if layers else ""
        raise CannotCheckError(f"no layer could be judged{reason}")
    return Comparison(layers)


def _records(model: Any, other: Any, inputs: Sequence[Any]) -> Iterator[Record]:
    if isinstance(other, str | os.PathLike):
        results, values = onnx_values.run(other, inputs)
        whole = recording.run(model, inputs)
        yield from onnx_values.located(recording.layers(model, inputs), whole, values)
        yield whole._replace(output=results)
    elif isinstance(other, Mapping):
        for name, (args, output) in other.items():
            args = tuple(args) if isinstance(args, tuple | list) else (args,)
            yield Record((name,), args, {}, recording.outputs_of(output))
    else:
        inputs = tree_map(lambda x: _moved(x, _first_weight(other)), tuple(inputs))
        # Hooks may change what a compiler fuses, so the whole model also runs without them.
        whole = recording.run(other, inputs)
        yield from recording.layers(other, inputs)
        yield whole


def _first_weight(module: Any) -> Any:
    parameters = module.parameters() if hasattr(module, "parameters") else ()
    return next((each for each in parameters if each.is_floating_point()), None)


def _moved(x: Any, weight: Any) -> Any:
    """Gives an input the framework, the device and the floating dtype of a model's weights."""
    if weight is None or not conversion.is_array(x):
        return x
    moved = conversion.like(weight.detach(), conversion.as_input(x))
    return moved.to(weight.dtype) if moved.is_floating_point() else moved


def _in_dtype_of(layer: Any, name: str, other: Any) -> Any:
    """Returns the layer, or a copy cast to the dtype of its counterpart in `other`."""
    original = getattr(other, "_orig_mod", other)
    twin = dict(original.named_modules()).get(name) if hasattr(original, "named_modules") else None
    ours, theirs = _first_weight(layer), _first_weight(twin)
    if ours is None or theirs is None:
        return layer
    wanted = str(theirs.dtype).rpartition(".")[2]
    cast = {"float16": "half", "float32": "float", "float64": "double"}.get(wanted, wanted)
    return (
        layer if str(ours.dtype).endswith(f".{wanted}") else getattr(copy.deepcopy(layer), cast)()
    )


def _judged(record: Record, modules: Mapping[str, Any], other: Any, profile: Profile) -> Layer:
    name = " + ".join(record.path) or "the whole model"
    if any(each not in modules for each in record.path):
        return Layer(name, "", NOT_JUDGED, message="the model has no layer of this name")
    layers = [_in_dtype_of(modules[each], each, other) for each in record.path]
    kind = " + ".join(type(each).__name__ for each in layers)
    if record.output is None:
        return Layer(name, kind, NOT_JUDGED, message="its tensors were not found in the graph")
    reference = layers[0]
    if len(layers) > 1:
        framework = next(each for each in type(reference).__mro__ if each.__name__ == "Module")
        reference = type("Fused", (framework,), {"forward": _in_turn})()
        for position, layer in enumerate(layers):
            reference.add_module(str(position), layer)
    try:
        expected = matching.Expected(
            matching.case_of(reference, record.args, record.kwargs), profile
        )
    except (ValueError, TypeError) as error:
        return Layer(name, kind, NOT_JUDGED, message=str(error))
    if (found := expected.judge(record.output)).verdict:
        found = expected.judge(record.output, _NEGLIGIBLE_ULPS)
    if found.verdict is Verdict.SUSPECT or (not found.verdict and expected.blind_spot):
        return Layer(name, kind, NOT_JUDGED, message=found.message or f"{expected.blind_spot}")
    return Layer(name, kind, WRONG if found.verdict else PASSED, found.used, found.message)


def _in_turn(self: Any, *args: Any, **kwargs: Any) -> Any:
    first, *others = self.children()
    result = first(*args, **kwargs)
    for layer in others:
        result = layer(result)
    return result
