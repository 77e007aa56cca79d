"""Calls a module with other tensors in place of its parameters and buffers."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module


def functional_call(
    module: Module,
    parameters_and_buffers: Mapping[str, Tensor],
    args: Any = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tie_weights: bool = True,
    strict: bool = False,
) -> Any:
    """Calls the module with the given tensors, by dotted name, and then restores its own.

    With `tie_weights`, a tensor that the module holds under several names is replaced under all of
    them. With `strict`, the names must be exactly those of the module.
    """
    own = dict[str, Tensor](module.named_parameters(remove_duplicate=False))
    own.update(module.named_buffers(remove_duplicate=False))
    given = _with_ties(own, parameters_and_buffers) if tie_weights else parameters_and_buffers
    if strict and own.keys() != given.keys():
        raise RuntimeError(
            f"functional_call(): missing {sorted(own.keys() - given.keys())}, "
            f"unexpected {sorted(given.keys() - own.keys())}"
        )
    with contextlib.ExitStack() as undo:
        for target, tensor in given.items():
            if tensor is not None and not isinstance(tensor, Tensor):
                raise TypeError(f"functional_call(): {target} is {type(tensor).__name__}")
            path, _, name = target.rpartition(".")
            owner = module.get_submodule(path)
            table = getattr(owner, owner._table_with(name) or "__dict__")
            if name in table:
                undo.callback(table.__setitem__, name, table[name])
            else:
                undo.callback(table.pop, name, None)
            table[name] = tensor
        args = () if args is None else args if isinstance(args, tuple) else (args,)
        return module(*args, **(kwargs or {}))


def _with_ties(own: dict[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    chosen: dict[int, Tensor] = {}
    for name in own.keys() & given.keys():
        if chosen.setdefault(id(own[name]), given[name]) is not given[name]:
            raise ValueError(
                f"functional_call(): {name} and a name tied to it got different tensors"
            )
    return {name: chosen[id(x)] for name, x in own.items() if id(x) in chosen} | dict(given)
