"""Which of an op's cases to run first, when there is no time for all."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from refflow.oracle.case import Case

SAMPLE = 14  # cases of each op in a quick check
_SLOW = 20_000  # elements; such cases come last

# The rules at whose edges implementations part ways. Each gets two turns for another rule's one.
_SHARP = ("NaN", "tiny and huge", "0-size", "integer", "long", "kinks", "invalid", "range", "ties")


def by_promise(cases: Sequence[Case], seed: int) -> list[int]:
    """Positions: the plainest case, then each rule in turn, and in a rule each dtype in turn."""
    if not cases:
        return []
    random = np.random.default_rng([seed, zlib.crc32(cases[0].op.encode())])
    luck = random.random(len(cases))
    rules: dict[str, dict[tuple[str, ...], list[int]]] = {}
    for at in np.argsort(luck).tolist():
        case = cases[at]
        rule = case.rule if case.form == case.op else "other spellings"
        rules.setdefault(rule, {}).setdefault(case.dtypes, []).append(at)
    turns: dict[int, float] = {}
    for rule, by_dtypes in rules.items():
        pace = 0.5 if any(word in rule for word in _SHARP) else 1.0
        # Long sums break the narrowest float. A sharp rule starts with the commonest.
        first = "float16" if "long" in rule else "float32" if pace < 1 else None
        queue = sorted(
            (depth, first not in kinds, luck[at], at)
            for kinds, positions in by_dtypes.items()
            for depth, at in enumerate(positions)
        )
        turns |= {entry[-1]: turn * pace for turn, entry in enumerate(queue, 1)}
    return sorted(turns, key=lambda at: (at > 0, cases[at].size > _SLOW, turns[at], luck[at]))
