"""Which arguments are known by what they hold, and which by who they are."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from refflow.graph.surroundings import is_record
from refflow.graph.trees import is_data

STRANGERS = 3  # objects of a class that came only once, which show that each call brings its own


class Arguments:
    """An object is known by who it is, unless its class turns out to be a batch of some sort."""

    def __init__(self) -> None:
        self._visits: defaultdict[type, Counter[int]] = defaultdict(Counter)
        self._opened: set[type] = set()
        self._has_given_up = False

    def opens(self, value: Any) -> bool:
        return is_data(value) or type(value) in self._opened

    def note(self, objects: list[Any]) -> None:
        """Those of a captured call. Its key keeps them alive, so their ids stay theirs."""
        for each in filter(is_record, () if self._has_given_up else objects):
            visits = self._visits[type(each)]
            visits[id(each)] += 1
            if list(visits.values()).count(1) >= STRANGERS:
                self._opened.add(type(each))

    def give_up(self) -> bool:
        """From now on no class is opened. Returns whether any was."""
        self._has_given_up, opened, self._opened = True, self._opened, set()
        return bool(opened)
