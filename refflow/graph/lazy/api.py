"""`refflow.compile` with PyTorch's arguments, and the functions of `torch.compiler`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

from refflow.core.dispatch.queues import forbids_breaks
from refflow.core.state import thread
from refflow.graph.ir import Graph
from refflow.graph.lazy.function import Compiled
from refflow.graph.lazy.queue import SegmentQueue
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
    """Returns a function or a module that does what `model` does, with fewer and faster kernels.

    The Python code runs in every call, so results and side effects are those of eager code. With
    `fullgraph`, it is an error to compute anything after reading a computed value in Python.
    `recompile_limit` bounds the number of graphs for each stretch of the code. The other arguments
    tune PyTorch's compiler, and change nothing here. Without `model`, this returns a decorator.
    """
    if mode is not None and options is not None:
        raise RuntimeError("compile(): give either mode or options, not both")
    if mode not in _MODES:
        raise RuntimeError(f"compile(): mode must be one of {_MODES}, not {mode!r}")
    if callable(backend):
        raise NotImplementedError("compile(): refflow makes no FX graphs to give to a backend")
    limit = recompile_limit
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValueError(f"compile(): recompile_limit must be a positive int, not {limit!r}")
    if model is None:
        return partial(compile, fullgraph=fullgraph, disable=disable, recompile_limit=limit)
    if not callable(model):
        raise TypeError(f"compile(): expected a function or a module, not {type(model).__name__}")
    if disable or isinstance(model, Compiled | OptimizedModule):
        return model
    compiled = Compiled(model, fullgraph, limit)
    return OptimizedModule(model, compiled) if isinstance(model, Module) else compiled


def disable(fn: Any = None, recursive: bool = True, *, reason: str | None = None) -> Any:
    """Decorates a function so that its kernels run at once, even inside compiled code."""
    if fn is None:
        return disable
    if isinstance(fn, type):
        fn.__call__ = disable(fn.__call__)  # type: ignore[method-assign]
        return fn
    if isinstance(fn, Module):
        return OptimizedModule(fn, disable(fn.__call__))

    @wraps(fn)
    def run_eagerly(*args: Any, **kwargs: Any) -> Any:
        queue = thread.queue
        if not isinstance(queue, SegmentQueue):
            return fn(*args, **kwargs)
        graph_break()
        try:
            thread.queue = None
            return fn(*args, **kwargs)
        finally:
            thread.queue = queue

    return run_eagerly


def graph_break() -> None:
    """Ends the current segment of a compiled function."""
    if isinstance(queue := thread.queue, SegmentQueue):
        queue.end_segment("asks for a graph break")


def is_compiling() -> bool:
    """Whether the running code must not read values: under `fullgraph`, `nn.Graph` or export.

    In other compiled code it is False, so that libraries take the same paths as they do eagerly.
    """
    return forbids_breaks()


class OptimizedModule(Module):
    """A compiled module. It shares its state with the original, under the prefix `_orig_mod.`"""

    def __init__(self, original: Module, compiled: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(forward=compiled)
        vars(self).pop("training", None)  # `__getattr__` then reads the original's mode.
        self._modules["_orig_mod"] = original

    @property
    def graphs(self) -> list[Graph]:
        return list(getattr(vars(self)["forward"], "graphs", ()))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).pop("training", None)

    def __len__(self) -> int:
        return len(self._orig_mod)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        original = vars(self).get("_modules", {}).get("_orig_mod")
        if original is None:  # It is being built or unpickled.
            raise AttributeError(name)
        return original if name == "_orig_mod" else getattr(original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or name == "_orig_mod" or not vars(self).get("_modules"):
            super().__setattr__(name, value)
        else:
            setattr(self._orig_mod, name, value)
