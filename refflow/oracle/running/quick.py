"""Orders an op's cases for a check that has no time to run them all."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from refflow.oracle.case import Case

SAMPLE = 14  # The number of cases for each op in a quick check.
_SLOW = 20_000  # Cases with more elements than this come last.

# Implementations differ most under these rules, so they get twice as many cases as the others.
_PRIORITY_RULES = (
    "NaN",
    "tiny and huge",
    "0-size",
    "integer",
    "long",
    "kinks",
    "invalid",
    "range",
    "ties",
)


def by_priority(cases: Sequence[Case], seed: int) -> list[int]:
    """Returns the positions of the cases in the order in which to run them.

    The simplest case comes first. After it, the rules take turns, and so do each rule's dtypes.
    """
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
        pace = 0.5 if any(word in rule for word in _PRIORITY_RULES) else 1.0
        # Long sums start with float16, where they fail first, and priority rules with float32.
        first = "float16" if "long" in rule else "float32" if pace < 1 else None
        queue = sorted(
            (depth, first not in kinds, luck[at], at)
            for kinds, positions in by_dtypes.items()
            for depth, at in enumerate(positions)
        )
        turns |= {entry[-1]: turn * pace for turn, entry in enumerate(queue, 1)}
    return sorted(turns, key=lambda at: (at > 0, cases[at].size > _SLOW, turns[at], luck[at]))
