"""Symbolic tracing: a function is called with proxies, which record what is done to them."""

from __future__ import annotations

import builtins
import dis
import inspect
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import wraps
from typing import Any, NoReturn

from refflow import einsum, nn
from refflow.compat.supplied.fx.execution import GraphModule
from refflow.compat.supplied.fx.graph import Graph, Node, map_aggregate
from refflow.core.tensor import Tensor


class TraceError(ValueError):
    """The traced code needs a value, which a proxy does not have."""


class GraphAppendingTracer:
    """Adds a node to a graph for each thing that is done to one of its proxies."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any) -> Node:
        return self.graph.create_node(kind, target, args, kwargs, *rest)

    def create_proxy(
        self,
        kind: str,
        target: Any,
        args: Any,
        kwargs: Any,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Proxy:
        args, kwargs = self.create_arg(args), self.create_arg(kwargs)
        return self.proxy(self.create_node(kind, target, args, kwargs, name, type_expr))

    def proxy(self, node: Node) -> Proxy:
        return Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        return map_aggregate(a, self._leaf)

    def _leaf(self, value: Any) -> Any:
        return value.node if isinstance(value, Proxy) else value


def _tracer_of(arguments: Any) -> Any:
    found: list[Proxy] = []
    map_aggregate(arguments, lambda x: found.append(x) if isinstance(x, Proxy) else None)
    return found[0].tracer if found else None


def _recorded(function: Any) -> Any:
    """Wraps a function so that a call with a proxy becomes one node."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if tracer := _tracer_of((args, kwargs)):
            return tracer.create_proxy("call_function", function, args, kwargs)
        return function(*args, **kwargs)

    return call


def _operators() -> dict[str, Any]:
    binary = "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor"
    others = "eq ne lt le gt ge neg pos abs invert getitem setitem"
    found = {}
    for name in f"{binary} {others}".split():
        found[f"__{name.rstrip('_')}__"] = _recorded(getattr(operator, name))
        if name in binary.split():
            found[f"__r{name.rstrip('_')}__"] = _reflected(_recorded(getattr(operator, name)))
    return found


def _reflected(function: Any) -> Any:
    return lambda self, other: function(other, self)


_Operators: Any = type("_Operators", (), _operators() | {"__hash__": object.__hash__})


class Proxy(_Operators):  # type: ignore[misc]
    """Stands for the value of a node."""

    def __init__(self, node: Node, tracer: Any = None) -> None:
        self.node, self.tracer = node, tracer or GraphAppendingTracer(node.graph)

    def __repr__(self) -> str:
        return f"Proxy({self.node.name})"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _Attribute(self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", "__call__", (self, *args), kwargs)

    def __iter__(self) -> Iterator[Any]:
        """Supports `a, b = proxy`, where the caller's bytecode tells the length."""
        frame = sys._getframe(1)
        code = frame.f_code.co_code
        if dis.opname[code[frame.f_lasti]] != "UNPACK_SEQUENCE":
            raise TraceError("a proxy cannot be iterated over, since its length is unknown")
        return iter([self[at] for at in range(code[frame.f_lasti + 1])])

    def __bool__(self) -> NoReturn:
        raise TraceError("a proxy cannot decide control flow, since its value is unknown")

    def __len__(self) -> NoReturn:
        raise RuntimeError("a proxy has no length; call torch.fx.wrap('len') to record len")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is einsum and isinstance(args[-1], list | tuple) and len(args) == 2:
            args = args[0], *args[1]  # Passes that edit a graph expect the operands one by one.
        return _recorded(func)(*args, **(kwargs or {}))


class _Attribute(Proxy):
    """An attribute of a proxy. It gets a node only if it is not called as a method."""

    def __init__(self, root: Proxy, attr: str) -> None:
        self.root, self.attr, self.tracer = root, attr, root.tracer

    def __getattr__(self, name: str) -> Any:
        if name != "node":
            return super().__getattr__(name)
        self.node = _recorded(getattr)(self.root, self.attr).node
        return self.node

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", self.attr, (self.root, *args), kwargs)


_wrapped: list[tuple[dict[str, Any], str]] = []
_running: list[Tracer] = []


def wrap(fn_or_name: Any) -> Any:
    """Makes tracers record calls of a function in the caller's module, and not look into them."""
    _wrapped.append((sys._getframe(1).f_globals, getattr(fn_or_name, "__name__", fn_or_name)))
    return fn_or_name


def is_fx_tracing() -> bool:
    return bool(_running)


class Tracer(GraphAppendingTracer):
    """Traces a module or a function. Meanwhile, no other thread may call a module."""

    root: nn.Module
    _paths: dict[int, str]  # The path of each module and tensor in the root, by its id.

    def __init__(
        self,
        autowrap_modules: Sequence[Any] = (math,),
        autowrap_functions: Sequence[Any] = (),
        param_shapes_constant: bool = False,
    ) -> None:
        self._autowrap_modules, self._patches = autowrap_modules, ExitStack()
        public = [x for each in autowrap_modules for n, x in vars(each).items() if n[0] != "_"]
        self._autowrap_ids = {id(x) for x in (*public, *autowrap_functions) if inspect.isroutine(x)}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return type(m).__module__.startswith("refflow.nn.") and not isinstance(m, nn.Sequential)

    def path_of_module(self, mod: nn.Module) -> str:
        if id(mod) not in self._paths:
            raise NameError(f"the {type(mod).__name__} is not a submodule of the traced module")
        return self._paths[id(mod)]

    def call_module(self, m: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.is_leaf_module(m, path := self.path_of_module(m)):
            return self.create_proxy("call_module", path, args, kwargs)
        return forward(*args, **kwargs)

    def _leaf(self, value: Any) -> Any:
        """Refers to a tensor or a module by its path. A tensor that has none joins the root."""
        if not isinstance(value, Tensor | nn.Module):
            return super()._leaf(value)
        if id(value) not in self._paths:
            count = sum(name.startswith("_tensor_constant") for name in vars(self.root))
            self._paths[id(value)] = f"_tensor_constant{count}"
            vars(self.root)[self._paths[id(value)]] = value
        return self.create_node("get_attr", self._paths[id(value)], (), {})

    def trace(self, root: Any, concrete_args: dict[str, Any] | None = None) -> Graph:
        """Records a call in which each argument is a proxy, unless `concrete_args` gives it."""
        is_module = isinstance(root, nn.Module)
        self.root, function = (root, root.forward) if is_module else (nn.Module(), root)
        self.graph = Graph(tracer_cls=type(self))
        members = *self.root.named_modules(), *self.root.named_parameters()
        self._paths = {id(x): path for path, x in (*members, *self.root.named_buffers())}
        args, kwargs = self._inputs(function, concrete_args or {})
        with self._patches:
            _running.append(self)
            self._patches.callback(_running.pop)
            self._intercept(function)
            result = function(*args, **kwargs)
        self.create_node("output", "output", (self.create_arg(result),), {})
        return self.graph

    def _inputs(self, function: Any, concrete: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args, kwargs = [], {}
        for name, each in inspect.signature(function).parameters.items():
            if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
                raise TraceError(f"refflow cannot trace a function with the variadic {each}")
            defaults = () if each.default is each.empty else (each.default,)
            proxy = self.create_proxy("placeholder", name, defaults, {})
            proxy.node.meta["kind"] = each.kind
            if each.kind is each.KEYWORD_ONLY:
                kwargs[name] = concrete.get(name, proxy)
            else:
                args.append(concrete.get(name, proxy))
        return args, kwargs

    def _intercept(self, function: Any) -> None:
        """Until the trace ends, takes over calls of modules, parameters and wrapped functions."""
        call, look_up = nn.Module.__call__, getattr(nn.Module, "__getattr__")  # noqa: B009

        def traced_call(module: Any, *args: Any, **kwargs: Any) -> Any:
            self._autowrap(getattr(module.forward, "__globals__", {}))
            return self.call_module(module, lambda *a, **k: call(module, *a, **k), args, kwargs)

        def traced_attribute(module: Any, name: str) -> Any:
            try:
                value = object.__getattribute__(module, name)
            except AttributeError:
                value = look_up(module, name)
            if isinstance(value, nn.Parameter) and id(value) in self._paths:
                return self.create_proxy("get_attr", self._paths[id(value)], (), {})
            return value

        for name, hook in ("__call__", traced_call), ("__getattribute__", traced_attribute):
            if name in vars(nn.Module):
                self._patches.callback(setattr, nn.Module, name, vars(nn.Module)[name])
            else:
                self._patches.callback(delattr, nn.Module, name)
            setattr(nn.Module, name, hook)
        for namespace, name in _wrapped:
            self._record_calls(namespace, name)
        self._autowrap(getattr(function, "__globals__", {}))
        for module in self._autowrap_modules:
            self._autowrap(vars(module))

    def _autowrap(self, namespace: dict[str, Any]) -> None:
        for name in [name for name, x in namespace.items() if id(x) in self._autowrap_ids]:
            self._record_calls(namespace, name)

    def _record_calls(self, namespace: dict[str, Any], name: str) -> None:
        if name in namespace:
            self._patches.callback(namespace.__setitem__, name, namespace[name])
            namespace[name] = _recorded(namespace[name])
        elif hasattr(builtins, name):
            self._patches.callback(namespace.pop, name)
            namespace[name] = _recorded(getattr(builtins, name))


def symbolic_trace(root: Any, concrete_args: dict[str, Any] | None = None) -> GraphModule:
    tracer = Tracer()
    graph = tracer.trace(root, concrete_args)
    return GraphModule(tracer.root, graph)
