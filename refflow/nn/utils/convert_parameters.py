"""Converts between a list of parameters and one flat vector."""

from __future__ import annotations

from collections.abc import Iterable

from refflow.core.tensor import Tensor
from refflow.ops.shape.joining import cat


def parameters_to_vector(parameters: Iterable[Tensor]) -> Tensor:
    return cat([parameter.reshape(-1) for parameter in parameters])


def vector_to_parameters(vec: Tensor, parameters: Iterable[Tensor]) -> None:
    """Makes each parameter a view of the next part of the vector."""
    if not isinstance(vec, Tensor):
        raise TypeError(f"vector_to_parameters(): vec must be a tensor, not {type(vec).__name__}")
    parameters = list(parameters)
    sizes = [parameter.numel() for parameter in parameters]
    if len(vec) < sum(sizes):
        raise RuntimeError(f"vector_to_parameters(): {len(vec)} values cannot fill {sum(sizes)}")
    for parameter, part in zip(parameters, vec.detach()[: sum(sizes)].split(sizes), strict=True):
        parameter.data = part.view(parameter.shape)
