"""Pytrees: nested containers, which are split into their leaves and their structure."""

from __future__ import annotations

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from refflow.core.tensor.base import TensorBase

Context = Any
"""What is needed besides the children to rebuild a container, such as the keys of a dict."""

IsLeaf = Callable[[Any], bool] | None


class NodeDef(NamedTuple):
    type: Any
    flatten_fn: Callable[[Any], tuple[list[Any], Context]]
    unflatten_fn: Callable[[Iterable[Any], Context], Any]


SUPPORTED_NODES: dict[Any, NodeDef] = {}


def register_pytree_node(cls: Any, flatten_fn: Any, unflatten_fn: Any, **for_export: Any) -> None:
    """Treats instances of exactly this class as containers instead of leaves."""
    if cls in SUPPORTED_NODES:
        raise ValueError(f"register_pytree_node(): {cls} is registered already")
    SUPPORTED_NODES[cls] = NodeDef(cls, flatten_fn, unflatten_fn)


def flatten_dict(mapping: Any) -> tuple[list[Any], Context]:
    return list(mapping.values()), list(mapping)


def unflatten_dict(values: Iterable[Any], keys: Context) -> dict[Any, Any]:
    return dict(zip(keys, values, strict=True))


register_pytree_node(tuple, lambda x: (list(x), None), lambda items, _: tuple(items))
register_pytree_node(list, lambda x: (list(x), None), lambda items, _: list(items))
register_pytree_node(deque, lambda x: (list(x), x.maxlen), deque)
register_pytree_node(NamedTuple, lambda x: (list(x), type(x)), lambda items, kind: kind(*items))
register_pytree_node(dict, flatten_dict, unflatten_dict)
register_pytree_node(OrderedDict, flatten_dict, lambda *parts: OrderedDict(unflatten_dict(*parts)))
register_pytree_node(
    defaultdict,
    lambda x: (list(x.values()), (x.default_factory, list(x))),
    lambda values, context: defaultdict(context[0], unflatten_dict(values, context[1])),
)


@dataclass(frozen=True)
class TreeSpec:
    """The structure of a tree, without its leaves. A leaf has the `type` None."""

    type: Any = None
    context: Context = None
    children_specs: tuple[TreeSpec, ...] = ()

    def is_leaf(self) -> bool:
        return self.type is None

    @property
    def num_leaves(self) -> int:
        return 1 if self.is_leaf() else sum(child.num_leaves for child in self.children_specs)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        leaves = list(leaves)
        if len(leaves) != self.num_leaves:
            raise ValueError(f"the tree has {self.num_leaves} leaves, not {len(leaves)}")
        return self._filled(iter(leaves))

    def _filled(self, leaves: Iterator[Any]) -> Any:
        if self.is_leaf():
            return next(leaves)
        children = [child._filled(leaves) for child in self.children_specs]
        return SUPPORTED_NODES[self.type].unflatten_fn(children, self.context)

    def flatten_up_to(self, tree: Any) -> list[Any]:
        """Returns the subtrees of `tree` that are at the positions of this structure's leaves."""
        if self.is_leaf():
            return [tree]
        if _kind(tree) is not self.type:
            raise ValueError(f"expected a {self.type.__name__}, not {type(tree).__name__}")
        children, context = SUPPORTED_NODES[self.type].flatten_fn(tree)
        if self.type is dict and set(context) == set(self.context):
            children, context = [tree[key] for key in self.context], self.context
        if context != self.context or len(children) != len(self.children_specs):
            raise ValueError(f"two {self.type.__name__}s differ in their length or their keys")
        pairs = zip(self.children_specs, children, strict=True)
        return [part for spec, child in pairs for part in spec.flatten_up_to(child)]


_LEAF = TreeSpec()


def _kind(tree: Any) -> Any:
    is_named = isinstance(tree, tuple) and hasattr(tree, "_fields")
    return NamedTuple if is_named and type(tree) not in SUPPORTED_NODES else type(tree)


def tree_flatten(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    """Returns the leaves in depth-first order, and the structure. None counts as a leaf."""
    leaves: list[Any] = []
    return leaves, _structure(tree, is_leaf, leaves)


def _structure(tree: Any, is_leaf: IsLeaf, leaves: list[Any]) -> TreeSpec:
    node = SUPPORTED_NODES.get(_kind(tree))
    if node is None or (is_leaf and is_leaf(tree)):
        leaves.append(tree)
        return _LEAF
    children, context = node.flatten_fn(tree)
    return TreeSpec(node.type, context, tuple([_structure(x, is_leaf, leaves) for x in children]))


def tree_unflatten(leaves: Iterable[Any], treespec: TreeSpec) -> Any:
    return treespec.unflatten(leaves)


def tree_leaves(tree: Any, is_leaf: IsLeaf = None) -> list[Any]:
    return tree_flatten(tree, is_leaf)[0]


def tree_structure(tree: Any, is_leaf: IsLeaf = None) -> TreeSpec:
    return tree_flatten(tree, is_leaf)[1]


def tree_map(func: Callable[..., Any], tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    """Applies `func` to each leaf, together with the matching subtrees of the other trees."""
    leaves, spec = tree_flatten(tree, is_leaf)
    return spec._filled(iter([*map(func, leaves, *map(spec.flatten_up_to, rests))]))


def tree_map_only(kinds: Any, func: Callable[[Any], Any], tree: Any, is_leaf: IsLeaf = None) -> Any:
    """Like `tree_map`, but only for leaves of the given classes, or that a predicate accepts."""
    is_test = callable(kinds) and not isinstance(kinds, type)
    chosen = kinds if is_test else lambda leaf: isinstance(leaf, kinds)
    return tree_map(lambda leaf: func(leaf) if chosen(leaf) else leaf, tree, is_leaf=is_leaf)


def walk_leaves(
    tree: Any, is_leaf: IsLeaf = None, path: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yields each leaf with its path, which is the tuple of keys and indices that lead to it.

    Nothing is rebuilt, so unlike `tree_flatten` this enters every tuple, list and mapping, whatever
    its class.
    """
    if not isinstance(tree, (tuple, list, Mapping)) or (is_leaf and is_leaf(tree)):
        yield path, tree
        return
    for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
        yield from walk_leaves(child, is_leaf, (*path, key))


def tensors_in(tree: Any) -> list[Any]:
    """Returns the tensors in an op's arguments or results, inside tuples, lists, dicts
    and slices.
    """
    found: list[Any] = []
    _visit(tree, found, None)
    return found


def replace_tensors(tree: Any, tensors: Iterable[Any]) -> Any:
    """Returns the tree with its tensors replaced, in the order in which `tensors_in` lists them."""
    return _visit(tree, None, iter(tensors))


def _visit(tree: Any, found: list[Any] | None, others: Iterator[Any] | None) -> Any:
    if isinstance(tree, TensorBase):
        return next(others) if found is None else found.append(tree)  # type: ignore[arg-type]
    if type(tree) is slice:
        return slice(*[_visit(x, found, others) for x in (tree.start, tree.stop, tree.step)])
    if type(tree) is dict:
        return {name: _visit(item, found, others) for name, item in tree.items()}
    if isinstance(tree, (tuple, list)):
        items = [_visit(item, found, others) for item in tree]
        return getattr(tree, "_make", type(tree))(items) if found is None else None
    return tree
