"""Modules as functions of their parameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from refflow.core.tensor import Tensor
from refflow.nn import Module
from refflow.nn.utils import stateless
from refflow.ops.shape.joining import stack

Named = Mapping[str, Tensor]


def functional_call(
    module: Module,
    parameter_and_buffer_dicts: Named | Sequence[Named],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls the module with the tensors of one dict, or of several, in place of its own."""
    given = parameter_and_buffer_dicts
    merged: dict[str, Tensor] = {}
    for each in given if isinstance(given, tuple | list) else [given]:
        if not isinstance(each, Mapping):
            raise ValueError(f"functional_call(): expected a dict, not {type(each).__name__}")
        if twice := merged.keys() & each.keys():
            raise ValueError(f"functional_call(): {sorted(twice)} are in more than one dict")
        merged.update(each)
    return stateless.functional_call(
        module, merged, args, kwargs, tie_weights=tie_weights, strict=strict
    )


def stack_module_state(models: Sequence[Module]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of like modules, each stacked into a new leaf for `vmap`."""
    if len({(type(model), model.training) for model in models}) != 1:
        raise RuntimeError("stack_module_state(): expected modules of one class, all in one mode")
    parameters = _stacked([dict(model.named_parameters()) for model in models])
    return parameters, _stacked([dict(model.named_buffers()) for model in models])


def _stacked(states: Sequence[Named]) -> dict[str, Tensor]:
    stacks = {name: stack([state[name] for state in states]) for name in states[0]}
    return {name: x.detach().requires_grad_(x.requires_grad) for name, x in stacks.items()}
