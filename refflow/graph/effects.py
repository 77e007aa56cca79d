"""What a call did to Python state, in a form that a replay can do again."""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Container
from operator import is_
from typing import Any, NamedTuple

from refflow.graph.places import GONE, Inside, Place, content_of, is_unchanged
from refflow.graph.surroundings import Surroundings
from refflow.graph.trees import Tree, insides

Action = Callable[[Any, Any, Any], None]


class Effect(NamedTuple):
    """A replay calls `action(holder, key, value)`, with a value that is rebuilt from the tree."""

    action: Action
    holder: Any
    key: Any
    tree: Tree


class UnrepeatableError(Exception):
    """A replay could not do the same. Most often the call built state, and the next will not."""


def _assign(holder: Any, key: Any, value: Any) -> None:
    holder[key] = value


def _add(holder: Any, key: Any, value: Any) -> None:
    holder[key] += value


def _extend(holder: Any, key: Any, values: Any) -> None:
    holder[key].extend(values)


def effects_on(
    around: Surroundings, tree_of: Callable[[Any], Tree], read_early: Container[str]
) -> list[Effect]:
    """They come after the kernels, which is too late for the names that are `read_early`."""
    changes = [*_assignments(around), *_additions(around)]
    if any(place.name.partition("[")[0] in read_early for _, place, _ in changes):
        raise UnrepeatableError
    return [Effect(action, x.holder, x.key, tree_of(value)) for action, x, value in changes]


def _assignments(around: Surroundings) -> list[tuple[Action, Place, Any]]:
    found = {x.path: insides(x.value) for x in around.followed}
    replaced = set()  # the containers that no place leads to any more

    def as_found(holder: Any) -> Any:
        return found.get(holder.path, holder) if isinstance(holder, Inside) else holder

    def is_orphan(place: Place) -> bool:
        return isinstance(place.holder, Inside) and place.holder.path in replaced

    for place in around.followed:  # the outer ones come first
        if is_orphan(place) or place.now() is not place.value:
            replaced.add(place.path)
    if any(len(as_found(x.holder)) != x.value for x in around.sizes):
        raise UnrepeatableError
    if any(list(as_found(x.holder)) != x.value for x in around.orders):
        raise UnrepeatableError
    changes: list[tuple[Action, Place, Any]] = []
    for place in around.places:
        now = place._replace(holder=as_found(place.holder)).now()
        if is_unchanged(place.value, now):
            continue
        if now is GONE or is_orphan(place) or id(place.holder) in around.groups:
            raise UnrepeatableError  # a replay's optimizer would read its group too soon
        if not hasattr(place.holder, "__setitem__"):
            raise UnrepeatableError
        changes.append((_assign, place, now))
    return changes


def _additions(around: Surroundings) -> list[tuple[Action, Place, Any]]:
    changes: list[tuple[Action, Place, Any]] = []
    for place in around.counters:
        if type(now := place.now()) is not int:
            raise UnrepeatableError
        changes += [(_add, place, now - place.value)] if now != place.value else []
    for place, length in around.logs.values():
        if place.now() is not place.value:
            raise UnrepeatableError
        changes += [(_extend, place, added)] if (added := place.value[length:]) else []
    return changes


def has_changed_bulk(around: Surroundings) -> bool:
    return any(content_of(place.holder) != place.value for place in around.contents)


def has_moved_on(around: Surroundings) -> bool:
    """Whether the next call starts from other flags or sizes, as after a lazy initialisation."""
    if any(not is_unchanged(x.value, x.now()) for x in around.fixed):
        return True
    return any(len(x.holder) != x.value for x in around.sizes if not isinstance(x.holder, Inside))


# The lists, dicts and objects among the arguments. A replay gives its own the same new content.

REFILLABLE = list, dict, OrderedDict, defaultdict


def snapshot(container: Any) -> list[Any]:
    held = insides(container)
    return [x for item in held.items() for x in item] if isinstance(held, dict) else list(held)


def has_changed(container: Any, before: list[Any]) -> bool:
    now = snapshot(container)
    return len(now) != len(before) or not all(map(is_, now, before))


def refill(container: Any, content: list[Any]) -> None:
    """The inverse of `snapshot`."""
    held = insides(container)
    held.clear()
    if isinstance(held, dict):
        held.update(zip(content[::2], content[1::2], strict=True))
    else:
        held.extend(content)
