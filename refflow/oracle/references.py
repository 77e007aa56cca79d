"""Turns what a user gives as a reference into a function of refflow's tensors."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, ModuleType
from typing import Any

from refflow import autograd
from refflow.core.tensor import Tensor
from refflow.core.trees import tree_leaves, tree_map
from refflow.nn import Module
from refflow.oracle.torch_bridge import Bridge

_DEPTH = 3  # How many levels of referenced objects are searched to find a function's framework.


def in_refflow(reference: Callable[..., Any]) -> _Reference:
    return reference if isinstance(reference, _Reference) else _Reference(reference)


def backward_of(
    reference: Callable[..., Any], wrt: Sequence[int | str] | None = None
) -> Callable[..., Any]:
    """Returns a reference for the backward pass of a function or a module.

    The returned function takes the gradient of the output, or a tuple of gradients, followed by the
    inputs. It returns a gradient for each entry of `wrt`. An entry is the position or the keyword
    of an input, or the name of one of the module's parameters. The default is every floating-point
    or complex input, followed by every parameter that requires a gradient.
    """
    return _Backward(reference, wrt)


class _Reference:
    """Calls a user's function or module, whichever framework it is written for."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._bridge = function, Bridge()
        frameworks = set(_frameworks(function, _DEPTH))
        self._is_torch = frameworks == {"torch"}
        self._may_be_torch = "torch" in sys.modules and frameworks != {"refflow"}
        self.keys: list[Any] | None = None  # The keys of the results, if they come in a dict.

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        results = self.run(args, kwargs)[0]
        if isinstance(results, Mapping):
            self.keys = list(results)
        return _dict_as_tuple(results)

    def run(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        """Returns the results, and the parameters of a module by name."""
        if not self._is_torch:
            try:
                return self._run_in_refflow(args, kwargs)
            except (TypeError, RecursionError):
                if not self._may_be_torch:
                    raise
        found = self._bridge.call(self._function, args, kwargs)
        self._is_torch = True
        return found

    def _run_in_refflow(self, args: Any, kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        function = self._function
        if not isinstance(function, Module):
            return function(*args, **kwargs), {}
        # The reference runs many times, and must not change the module's buffers or caches.
        shared = {id(each): each for each in function.parameters()}
        module = copy.deepcopy(function, shared)
        return module(*args, **kwargs), dict(module.named_parameters())


class _Backward(_Reference):
    def __init__(self, function: Callable[..., Any], wrt: Sequence[int | str] | None) -> None:
        super().__init__(function)
        self._wrt = [wrt] if isinstance(wrt, int | str) else wrt

    def __call__(self, grad_output: Any, *args: Any, **kwargs: Any) -> Any:
        def leaf(x: Any) -> Any:
            return x.detach().requires_grad_() if _is_float(x) else x

        args, kwargs = tree_map(leaf, (args, kwargs))
        with autograd.enable_grad():
            results, parameters = self.run(args, kwargs)
        if self._wrt is None:
            trained = [each for each in parameters.values() if each.requires_grad]
            inputs = [*filter(_is_float, tree_leaves([args, kwargs])), *trained]
        else:
            known: dict[Any, Any] = {**parameters, **kwargs, **dict(enumerate(args))}
            for key in self._wrt:
                if not _is_float(known.get(key)):
                    raise ValueError(f"wrt: {key!r} is neither an input of floats nor a parameter")
            inputs = [known[key] for key in self._wrt]
        grads = grad_output if isinstance(grad_output, tuple | list) else [grad_output]
        outputs = [each for each in tree_leaves(_dict_as_tuple(results)) if _is_float(each)]
        if len(grads) > len(outputs):
            raise ValueError(f"got {len(grads)} gradients for {len(outputs)} outputs of floats")
        pairs = [pair for pair in zip(outputs, grads, strict=False) if pair[1] is not None]
        ys, dys = zip(*pairs, strict=True)
        found = autograd.grad(ys, inputs, dys, allow_unused=True, materialize_grads=True)
        return found[0] if len(found) == 1 else found


def _dict_as_tuple(results: Any) -> Any:
    return tuple(results.values()) if isinstance(results, Mapping) else results


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype.is_inexact


def _frameworks(value: Any, depth: int) -> Iterator[str]:
    """Yields "torch" or "refflow" for each object of either framework that `value` refers to."""
    if isinstance(value, ModuleType):
        homes = [value.__name__]
    else:
        homes = [each.__module__ for each in type(value).__mro__]
        homes.append(getattr(value, "__module__", None) or "")
        homes.append(getattr(getattr(value, "__objclass__", None), "__module__", ""))
    if found := {str(home).partition(".")[0] for home in homes} & {"torch", "refflow"}:
        yield from found
    elif depth:
        for each in _referents(value):
            yield from _frameworks(each, depth - 1)


def _referents(value: Any) -> Iterator[Any]:
    if isinstance(value, functools.partial):
        yield from (value.func, *value.args, *value.keywords.values())
    elif inspect.ismethod(value):
        yield from (value.__self__, value.__func__)
    elif inspect.isfunction(value):
        yield from (value.__globals__.get(name) for name in _names(value.__code__))
        yield from (*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values())
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield cell.cell_contents
    elif callable(value) and not isinstance(value, type):
        yield type(value).__call__


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _names(each)
