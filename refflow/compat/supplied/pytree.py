"""`torch.utils._pytree`: refflow's trees, with paths and the helpers that libraries use."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from refflow.core import trees
from refflow.core.trees import IsLeaf, TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only


@dataclasses.dataclass(frozen=True)
class SequenceKey:
    idx: int

    def __str__(self) -> str:
        return f"[{self.idx!r}]"

    def get(self, sequence: Any) -> Any:
        return sequence[self.idx]


@dataclasses.dataclass(frozen=True)
class MappingKey:
    key: Any

    def __str__(self) -> str:
        return f"[{self.key!r}]"

    def get(self, mapping: Any) -> Any:
        return mapping[self.key]


@dataclasses.dataclass(frozen=True)
class GetAttrKey:
    name: str

    def __str__(self) -> str:
        return f".{self.name}"

    def get(self, obj: Any) -> Any:
        return getattr(obj, self.name)


class _IsLeaf(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, TreeSpec) and instance.is_leaf()

    def __call__(cls) -> TreeSpec:
        return TreeSpec()


class LeafSpec(metaclass=_IsLeaf):
    """The structure of a single leaf."""


KeyPath = tuple[Any, ...]

_with_keys: dict[Any, Callable[[Any], tuple[list[Any], Any]]] = {}


def register_pytree_node(
    cls: Any, flatten_fn: Any, unflatten_fn: Any, *, flatten_with_keys_fn: Any = None, **others: Any
) -> None:
    trees.register_pytree_node(cls, flatten_fn, unflatten_fn)
    if flatten_with_keys_fn is not None:
        _with_keys[cls] = flatten_with_keys_fn


def register_dataclass(cls: Any, *, serialized_type_name: str | None = None) -> None:
    """Makes a dataclass a container of those of its fields that are not None."""
    fields = [field.name for field in dataclasses.fields(cls) if field.init]

    def flatten(x: Any) -> tuple[list[Any], list[str]]:
        return trees.flatten_dict({n: getattr(x, n) for n in fields if getattr(x, n) is not None})

    def unflatten(values: Any, present: list[str]) -> Any:
        return cls(**dict.fromkeys(fields) | trees.unflatten_dict(values, present))

    def with_keys(x: Any) -> tuple[list[Any], list[str]]:
        values, present = flatten(x)
        return list(zip(map(GetAttrKey, present), values, strict=True)), present

    register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=with_keys)


def _dict_flatten_with_keys(mapping: Any) -> tuple[list[Any], Any]:
    return [(MappingKey(key), value) for key, value in mapping.items()], list(mapping)


def tree_is_leaf(tree: Any, is_leaf: IsLeaf = None) -> bool:
    return trees._kind(tree) not in trees.SUPPORTED_NODES or bool(is_leaf and is_leaf(tree))


def _keyed_children(tree: Any) -> list[tuple[Any, Any]]:
    kind = trees._kind(tree)
    if kind in _with_keys:
        return _with_keys[kind](tree)[0]
    if kind is NamedTuple:
        return list(zip(map(GetAttrKey, tree._fields), tree, strict=True))
    if kind.__module__ not in ("builtins", "collections"):
        raise ValueError(f"{kind} was registered without a flatten_with_keys_fn")
    if isinstance(tree, dict):
        return _dict_flatten_with_keys(tree)[0]
    return [(SequenceKey(index), child) for index, child in enumerate(tree)]


def _walk(tree: Any, is_leaf: IsLeaf, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if tree_is_leaf(tree, is_leaf):
        yield path, tree
    else:
        for key, child in _keyed_children(tree):
            yield from _walk(child, is_leaf, (*path, key))


def tree_leaves_with_path(tree: Any, is_leaf: IsLeaf = None) -> list[tuple[KeyPath, Any]]:
    return list(_walk(tree, is_leaf, ()))


def tree_flatten_with_path(tree: Any, is_leaf: IsLeaf = None) -> tuple[list[Any], TreeSpec]:
    return tree_leaves_with_path(tree, is_leaf), tree_flatten(tree, is_leaf)[1]


def tree_map_with_path(func: Any, tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    paths = iter([path for path, _ in _walk(tree, is_leaf, ())])
    return tree_map(lambda *leaves: func(next(paths), *leaves), tree, *rests, is_leaf=is_leaf)


def keystr(kp: KeyPath) -> str:
    return "".join(map(str, kp))


def key_get(obj: Any, kp: KeyPath) -> Any:
    for key in kp:
        obj = key.get(obj)
    return obj


def tree_map_(func: Any, tree: Any, *rests: Any, is_leaf: IsLeaf = None) -> Any:
    tree_map(func, tree, *rests, is_leaf=is_leaf)
    return tree


def tree_map_only_(kinds: Any, func: Any, tree: Any, is_leaf: IsLeaf = None) -> Any:
    tree_map_only(kinds, func, tree, is_leaf)
    return tree


def _test_leaves(combine: Any, kinds: Any, pred: Any, tree: Any, is_leaf: IsLeaf = None) -> Any:
    return combine(pred(x) for x in tree_leaves(tree, is_leaf) if isinstance(x, kinds))


def _broadcast_to_and_flatten(tree: Any, treespec: TreeSpec, is_leaf: IsLeaf = None) -> Any:
    """Repeats each leaf of a prefix for the leaves below it. Returns None if it is no prefix."""
    values, prefix = tree_flatten(tree, is_leaf)
    try:
        parts: Sequence[Any] = prefix.flatten_up_to(treespec.unflatten([0] * treespec.num_leaves))
    except ValueError:
        return None
    return [x for x, part in zip(values, parts, strict=True) for _ in tree_leaves(part)]


def names() -> dict[str, Any]:
    public = "SUPPORTED_NODES", "Context", "NodeDef", "TreeSpec"
    found = {name: x for name, x in vars(trees).items() if name in public or name[:5] == "tree_"}
    found |= {name: x for name, x in globals().items() if name.startswith(("tree_", "register_"))}
    helpers = _broadcast_to_and_flatten, _dict_flatten_with_keys, key_get, keystr
    found |= {each.__name__: each for each in (*helpers, GetAttrKey, MappingKey, SequenceKey)}
    for kind in list, tuple, dict:
        node = trees.SUPPORTED_NODES[kind]
        found[f"_{kind.__name__}_flatten"], found[f"_{kind.__name__}_unflatten"] = node[1:]
    for combine in all, any:
        found[f"tree_{combine.__name__}"] = partial(_test_leaves, combine, object)
        found[f"tree_{combine.__name__}_only"] = partial(_test_leaves, combine)
    found |= {
        "KeyPath": KeyPath,
        "LeafSpec": LeafSpec,
        "PyTree": Any,
        "_get_node_type": trees._kind,
        "_is_leaf": tree_is_leaf,
        "_private_register_pytree_node": register_pytree_node,
        "_register_pytree_node": register_pytree_node,
        "arg_tree_leaves": lambda *args, **kwargs: tree_leaves((args, kwargs)),
        "tree_iter": lambda tree, is_leaf=None: iter(tree_leaves(tree, is_leaf)),
        "treespec_leaf": TreeSpec,
    }
    return {f"utils._pytree.{name}": value for name, value in found.items()}
