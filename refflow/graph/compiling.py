"""`refflow.compile`: PyTorch's arguments, and the wrapper that a module gets."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from refflow.graph.compiled import GRAPH_LIMIT, Compiled
from refflow.graph.nodes import Graph
from refflow.nn.modules.module import Module

_MODES = None, "default", "lite", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"


def compile(
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: str | Callable[..., Any] | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    shapes_spec: Any = None,
) -> Any:
    """A function or a module that does what `model` does, by replaying a graph where it can.

    Code that cannot be captured runs eagerly with one warning, or raises if `fullgraph`. Each new
    shape, dtype or mode is captured anew, up to `recompile_limit` graphs. The other arguments
    tune PyTorch's compiler, and change nothing here. Without `model` it returns a decorator.
    """
    if mode is not None and options is not None:
        raise RuntimeError("compile(): give either mode or options, not both")
    if mode not in _MODES:
        raise RuntimeError(f"compile(): mode must be one of {_MODES}, not {mode!r}")
    if callable(backend):
        raise NotImplementedError("compile(): refflow makes no FX graphs to give to a backend")
    limit = GRAPH_LIMIT if recompile_limit is None else recompile_limit
    if type(limit) is not int or limit < 1:
        raise ValueError(f"compile(): recompile_limit must be a positive int, not {limit!r}")
    if model is None:
        return partial(compile, fullgraph=fullgraph, disable=disable, recompile_limit=limit)
    if not callable(model):
        raise TypeError(f"compile(): expected a function or a module, not {type(model).__name__}")
    if disable or isinstance(model, Compiled | OptimizedModule):
        return model
    compiled = Compiled(model, fullgraph, limit)
    return OptimizedModule(model, compiled) if isinstance(model, Module) else compiled


class OptimizedModule(Module):
    """It shares all with the original, whose keys in a `state_dict` begin with `_orig_mod.`"""

    def __init__(self, original: Module, compiled: Compiled) -> None:
        super().__init__()
        vars(self).update(forward=compiled)
        vars(self).pop("training", None)  # so that the original's is found
        self._modules["_orig_mod"] = original

    @property
    def graphs(self) -> list[Graph]:
        return list(vars(self)["forward"].graphs)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("training", None)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        original = vars(self).get("_modules", {}).get("_orig_mod")
        if original is None:  # it is being built or unpickled
            raise AttributeError(name)
        return original if name == "_orig_mod" else getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "_orig_mod" or not vars(self).get("_modules"):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)
