"""Weight normalisation (Salimans and Kingma, 2016), as a hook."""

from __future__ import annotations

from typing import TypeVar

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.nn.utils.derived import DerivedAttribute
from refflow.ops.linalg.vector_norms import norm_except_dim

Model = TypeVar("Model", bound=Module)


def with_length(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    """Scales each slice along `dim` to its length. A `dim` of -1 means the tensor as a whole."""
    return direction * (length / norm_except_dim(direction, 2, dim))


class WeightNorm(DerivedAttribute):
    _suffixes = ("_g", "_v")
    _label = "weight_norm"

    def __init__(self, name: str, dim: int | None) -> None:
        self.name, self.dim = name, -1 if dim is None else dim

    def compute_weight(self, module: Module) -> Tensor:
        length, direction = (getattr(module, self.name + each) for each in self._suffixes)
        return with_length(direction, length, self.dim)


def weight_norm(module: Model, name: str = "weight", dim: int | None = 0) -> Model:
    """Replaces a parameter by a trained length `<name>_g` and direction `<name>_v`."""
    hook = WeightNorm(name, dim)
    weight = hook._take(module).detach()
    module.register_parameter(f"{name}_g", Parameter(norm_except_dim(weight, 2, hook.dim)))
    module.register_parameter(f"{name}_v", Parameter(weight))
    hook(module, ())
    return module


def remove_weight_norm(module: Model, name: str = "weight") -> Model:
    WeightNorm._remove_from(module, name)
    return module
