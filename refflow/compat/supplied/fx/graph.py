"""A list of nodes, each of which is an input, an attribute, a call or the output."""

from __future__ import annotations

import builtins
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partialmethod
from typing import Any

_KINDS = "placeholder", "get_attr", "call_function", "call_method", "call_module", "output"


def map_aggregate(a: Any, fn: Callable[[Any], Any]) -> Any:
    """Applies a function to everything inside nested tuples, lists, dicts and slices."""
    if isinstance(a, tuple):
        items = tuple(map_aggregate(each, fn) for each in a)
        return type(a)(*items) if hasattr(a, "_fields") else items
    if isinstance(a, list):
        return [map_aggregate(each, fn) for each in a]
    if isinstance(a, dict):
        return {key: map_aggregate(each, fn) for key, each in a.items()}
    if isinstance(a, slice):
        return slice(*map_aggregate((a.start, a.stop, a.step), fn))
    return fn(a)


def map_arg(a: Any, fn: Callable[[Node], Any]) -> Any:
    return map_aggregate(a, lambda each: fn(each) if isinstance(each, Node) else each)


class Node:
    """One step of a graph. Assigning to `args` or `kwargs` updates the `users` of other nodes."""

    def __init__(self, graph: Graph, name: str, op: str, target: Any, type: Any = None) -> None:
        self.graph, self.name, self.op, self.target, self.type = graph, name, op, target, type
        self.meta: dict[str, Any] = {}
        self.users: dict[Node, None] = {}
        self.all_input_nodes: list[Node] = []
        self._arguments: Any = (), {}

    def _link(self, args: Any, kwargs: Any) -> None:
        inputs: dict[Node, None] = {}
        map_arg((args, kwargs), inputs.setdefault)
        for each in self.all_input_nodes:
            del each.users[self]
        for each in inputs:
            each.users[self] = None
        self._arguments, self.all_input_nodes = (tuple(args), dict(kwargs)), list(inputs)

    args = property(lambda self: self._arguments[0], lambda self, x: self._link(x, self.kwargs))
    kwargs = property(lambda self: self._arguments[1], lambda self, x: self._link(self.args, x))
    next = property(lambda self: self._neighbour(1))
    prev = property(lambda self: self._neighbour(-1))

    def _neighbour(self, step: int) -> Node | None:
        at = self.graph._nodes.index(self) + step
        return self.graph._nodes[at] if 0 <= at < len(self.graph._nodes) else None

    def update_arg(self, idx: int, arg: Any) -> None:
        args = list(self.args)
        args[idx] = arg
        self.args = args

    def update_kwarg(self, key: str, arg: Any) -> None:
        self.kwargs = self.kwargs | {key: arg}

    def replace_input_with(self, old_input: Node, new_input: Node) -> None:
        self._link(*map_arg(self._arguments, lambda x: new_input if x is old_input else x))

    def replace_all_uses_with(
        self, replace_with: Node, delete_user_cb: Callable[[Node], bool] | None = None
    ) -> list[Node]:
        changed = list(filter(delete_user_cb, self.users))
        for user in changed:
            user.replace_input_with(self, replace_with)
        return changed

    def is_impure(self) -> bool:
        """Whether the node matters even if nothing uses its value."""
        name = str(getattr(self.target, "__name__", self.target))
        writes = name.endswith("_") and not name.endswith("__") and self.op != "get_attr"
        return self.op in ("placeholder", "output") or writes or name in ("setitem", "_assert")

    def format_node(self) -> str:
        target = getattr(self.target, "__name__", self.target)
        return f"{self.name} = {self.op}[{target}](args={self.args}, kwargs={self.kwargs})"

    def __repr__(self) -> str:
        return self.name


class Graph:
    """Nodes in the order in which they run. New ones go last, except in an `inserting_` block."""

    def __init__(self, owning_module: Any = None, tracer_cls: Any = None) -> None:
        self.owning_module, self._tracer_cls = owning_module, tracer_cls
        self._nodes: list[Node] = []
        self._names: Counter[str] = Counter(dict.fromkeys(vars(builtins), 0))
        self._place: Callable[[], int] | None = None

    @property
    def nodes(self) -> list[Node]:
        """A copy of the list, so that a loop over it may edit the graph."""
        return list(self._nodes)

    def create_node(
        self,
        op: str,
        target: Any,
        args: Any = None,
        kwargs: Any = None,
        name: str | None = None,
        type_expr: Any = None,
    ) -> Node:
        if op not in _KINDS:
            raise ValueError(f"create_node(): op must be one of {_KINDS}, not {op!r}")
        name = self._unique(name or getattr(target, "__name__", str(target)))
        node = Node(self, name, op, target, type_expr)
        node._link(args or (), kwargs or {})
        self._nodes.insert(self._place() if self._place else len(self._nodes), node)
        return node

    def _unique(self, wanted: str) -> str:
        name = stem = re.sub(r"\W+|^(?=\d)", "_", re.sub(r"^__(.*)__$", r"\1", wanted))
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}_{self._names[stem]}"
        self._names[name] = 0
        return name

    call_function = partialmethod(create_node, "call_function")
    call_method = partialmethod(create_node, "call_method")
    call_module = partialmethod(create_node, "call_module")

    def placeholder(self, name: str, type_expr: Any = None, default_value: Any = ...) -> Node:
        defaults = () if default_value is ... else (default_value,)
        return self.create_node("placeholder", name, defaults, type_expr=type_expr)

    def get_attr(self, qualified_name: str, type_expr: Any = None) -> Node:
        return self.create_node("get_attr", qualified_name, type_expr=type_expr)

    def output(self, result: Any, type_expr: Any = None) -> Node:
        return self.create_node("output", "output", (result,), type_expr=type_expr)

    def node_copy(self, node: Node, arg_transform: Callable[[Node], Any] = lambda x: x) -> Node:
        args, kwargs = map_arg(node._arguments, arg_transform)
        copy = self.create_node(node.op, node.target, args, kwargs, node.name, node.type)
        copy.meta = dict(node.meta)
        return copy

    def graph_copy(self, g: Graph, val_map: dict[Node, Node]) -> Any:
        """Copies the nodes of another graph that are not in `val_map`, and returns its output."""
        for node in g.nodes:
            if node.op == "output":
                return map_arg(node.args[0], val_map.__getitem__)
            if node not in val_map:
                val_map[node] = self.node_copy(node, val_map.__getitem__)
        return None

    def find_nodes(self, *, op: str, target: Any = None, sort: bool = True) -> list[Node]:
        return [x for x in self._nodes if x.op == op and target in (None, x.target)]

    def erase_node(self, to_erase: Node) -> None:
        if to_erase.users:
            raise RuntimeError(f"erase_node(): {to_erase} is still used by {[*to_erase.users]}")
        to_erase._link((), {})
        self._nodes.remove(to_erase)

    def inserting_before(self, n: Node | None = None) -> AbstractContextManager[None]:
        return self._insert_at(lambda: self._nodes.index(n) if n else 0)

    def inserting_after(self, n: Node | None = None) -> AbstractContextManager[None]:
        return self._insert_at(lambda: self._nodes.index(n) + 1 if n else len(self._nodes))

    def _insert_at(self, place: Callable[[], int]) -> AbstractContextManager[None]:
        """Moves the insertion point at once. A `with` block moves it back when it ends."""
        outer, self._place = self._place, place

        @contextmanager
        def block() -> Iterator[None]:
            try:
                yield
            finally:
                self._place = outer

        return block()

    def eliminate_dead_code(self, is_impure_node: Any = Node.is_impure) -> bool:
        count = len(self._nodes)
        for node in reversed(self.nodes):
            if not node.users and not (is_impure_node or Node.is_impure)(node):
                self.erase_node(node)
        return len(self._nodes) < count

    def lint(self) -> None:
        """Checks that each node comes after those that it uses."""
        seen: set[Node] = set()
        for node in self._nodes:
            if late := [each for each in node.all_input_nodes if each not in seen]:
                raise RuntimeError(f"lint(): {node} uses {late[0]} before it is defined")
            seen.add(node)

    def __str__(self) -> str:
        return "\n    ".join(["graph():", *(node.format_node() for node in self._nodes)])

    def __getstate__(self) -> list[Any]:
        """Refers to nodes by name, so that copying a long graph needs no deep recursion."""
        return [
            (x.op, x.target, map_arg(x._arguments, lambda x: _Name(x.name)), x.name, x.meta)
            for x in self._nodes
        ] or [None]

    def __setstate__(self, state: list[Any]) -> None:
        vars(self).update(vars(Graph()))
        made: dict[str, Node] = {}
        for op, target, arguments, name, meta in filter(None, state):
            args, kwargs = map_aggregate(arguments, lambda x: made[x] if type(x) is _Name else x)
            made[name] = self.create_node(op, target, args, kwargs, name)
            made[name].meta = meta


class _Name(str):
    """Stands for a node in the state of a graph."""
