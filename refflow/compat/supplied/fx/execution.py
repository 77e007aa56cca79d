"""Runs a graph node by node. No Python source is generated from it."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from functools import reduce
from typing import Any, NamedTuple

from refflow import nn
from refflow.compat.supplied.fx.graph import Graph, Node, map_aggregate, map_arg
from refflow.core.tensor import Tensor


def _fetch(root: Any, path: str) -> Any:
    return reduce(getattr, path.split("."), root)


def _assign(root: Any, path: str, value: Any) -> None:
    """Sets a dotted attribute, and creates empty modules on the way to it."""
    *parents, last = path.split(".")
    for name in parents:
        if not hasattr(root, name):
            setattr(root, name, nn.Module())
        root = getattr(root, name)
    if getattr(root, last, None) is value:
        return
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        root.register_buffer(last, value)
    else:
        setattr(root, last, value)


def _copy_attr(from_module: Any, to_module: Any, target: str) -> None:
    _assign(to_module, target, _fetch(from_module, target))


class GraphModule(nn.Module):
    """A module whose forward runs a graph. It shares with `root` what the graph refers to."""

    def __init__(self, root: Any, graph: Graph, class_name: str = "GraphModule") -> None:
        super().__init__()
        self.training = getattr(root, "training", True)
        for node in graph.nodes:
            if node.op in ("get_attr", "call_module"):
                value = root[node.target] if isinstance(root, dict) else _fetch(root, node.target)
                _assign(self, node.target, value)
        self.graph, self.meta, graph.owning_module = graph, dict[str, Any](), self

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [_parameter(node) for node in self.graph.find_nodes(op="placeholder")]
        bound = inspect.Signature(inputs).bind(*args, **kwargs)
        bound.apply_defaults()
        return Interpreter(self).run(*bound.arguments.values())

    def recompile(self) -> None:
        """Checks the graph. Edits to it take effect without this call."""
        self.graph.lint()

    def add_submodule(self, target: str, m: nn.Module) -> bool:
        _assign(self, target, m)
        return True


def _parameter(node: Node) -> inspect.Parameter:
    name, kinds = node.target.lstrip("*"), inspect.Parameter
    stars = len(node.target) - len(name)
    kind = (kinds.POSITIONAL_OR_KEYWORD, kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)[stars]
    kind = node.meta.get("kind", kind)
    return inspect.Parameter(name, kind, default=node.args[0] if node.args else kinds.empty)


class Interpreter:
    """Runs each node through the method that is named after its `op`, which a subclass may wrap."""

    def __init__(
        self, module: Any, garbage_collect_values: bool = True, graph: Graph | None = None
    ) -> None:
        self.module, self.graph = module, graph or module.graph
        self.garbage_collect_values = garbage_collect_values
        self.env: dict[Node, Any] = {}
        self.args_iter: Iterator[Any] = iter(())

    @property
    def submodules(self) -> dict[str, nn.Module]:
        return dict(self.module.named_modules())

    def run(self, *args: Any, initial_env: dict[Node, Any] | None = None) -> Any:
        self.env, self.args_iter, nodes = initial_env or {}, iter(args), self.graph.nodes
        last_users = {each: node for node in nodes for each in node.all_input_nodes}
        for node in nodes:
            if node not in self.env:
                self.env[node] = self.run_node(node)
            if node.op == "output":
                return self.env[node]
            for each in node.all_input_nodes:
                if self.garbage_collect_values and last_users[each] is node:
                    del self.env[each]
        return None

    def run_node(self, n: Node) -> Any:
        return getattr(self, n.op)(n.target, *self.fetch_args_kwargs_from_env(n))

    def fetch_args_kwargs_from_env(self, n: Node) -> Any:
        return map_arg((n.args, n.kwargs), self.env.__getitem__)

    def fetch_attr(self, target: str) -> Any:
        return _fetch(self.module, target)

    def placeholder(self, target: str, args: Any, kwargs: Any) -> Any:
        for value in self.args_iter:
            return value
        if not args:
            raise RuntimeError(f"run(): the input {target!r} is missing")
        return args[0]

    def get_attr(self, target: str, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return target(*args, **kwargs)

    def call_method(self, target: str, args: Any, kwargs: Any) -> Any:
        return getattr(args[0], target)(*args[1:], **kwargs)

    def call_module(self, target: str, args: Any, kwargs: Any) -> Any:
        return self.fetch_attr(target)(*args, **kwargs)

    def output(self, target: str, args: Any, kwargs: Any) -> Any:
        return args[0]


class TensorMetadata(NamedTuple):
    shape: Any
    dtype: Any
    requires_grad: bool
    stride: tuple[int, ...]


class ShapeProp(Interpreter):
    """Runs a graph, and notes what each node returned in its `meta`."""

    def run_node(self, n: Node) -> Any:
        result, tensors = super().run_node(n), []

        def describe(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            tensors.append(x)
            return TensorMetadata(x.shape, x.dtype, x.requires_grad, x.stride())

        described, n.meta["type"] = map_aggregate(result, describe), type(result)
        if tensors:
            n.meta["tensor_meta"] = described
        return result

    def propagate(self, *args: Any) -> Any:
        return self.run(*args)
