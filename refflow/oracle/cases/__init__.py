"""Edge cases for every op, made from general rules and never from a list of known faults.

The folders mirror those of `refflow/ops/`. Every file in them is imported here, which registers its
generators. A pointwise op or a reduction gets its cases by being named in the list at the top of
`pointwise/elementwise.py` or `reductions/sums.py`.
"""

from __future__ import annotations

import difflib
import importlib
import pkgutil
import zlib
from collections.abc import Sequence
from fnmatch import fnmatchcase

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.oracle.case import Case
from refflow.oracle.cases.derivatives import higher_derivatives
from refflow.oracle.cases.forms import other_forms
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.cases.rules import GENERATORS
from refflow.oracle.outcome import CannotCheckError

# `large.py` and `tiles.py` are imported last, because an op's first case must be a simple one.
_FAMILIES = [each.name for each in pkgutil.walk_packages(__path__, f"{__name__}.")]
for _family in sorted(_FAMILIES, key=lambda name: name.endswith((".large", ".tiles"))):
    importlib.import_module(_family)


def public_ops() -> list[str]:
    """The ops that have cases. A case holds dense tensors, so the sparse ops are left out."""
    public = [op for op in OPS if op.endswith("__") or not op.startswith("Tensor._")]
    return sorted(op for op in public if op == "Tensor.to_dense" or not _is_sparse(op))


def _is_sparse(op: str) -> bool:
    return OPS[op].body.__module__.startswith("refflow.ops.sparse.")


def cases_of(op: str, seed: int = 0) -> list[Case]:
    """Returns an op's cases, the simplest first. They depend only on its name and the seed."""
    draw = Draw(np.random.default_rng([seed, zlib.crc32(op.encode())]))
    own = [
        case.but(op=op, form=op)
        for generator in GENERATORS.get(OPS[op], [])
        for case in generator(draw, op)
    ]
    return [*own, *other_forms(op, own)]


def checked_cases(op: str, seed: int = 0) -> list[Case]:
    """Returns what `check` runs: an op's cases, followed by those of its higher derivatives."""
    cases = cases_of(op, seed)
    return [*cases, *higher_derivatives(cases)]


def select(globs: Sequence[str]) -> list[str]:
    """Returns the ops that a glob matches, by any of their names, with or without its namespace."""
    names = {op: _names(op) for op in public_ops()}
    chosen: set[str] = set()
    for glob in globs:
        matched = {op for op in names if any(fnmatchcase(name, glob) for name in names[op])}
        if not matched:
            near = difflib.get_close_matches(glob, sorted(set().union(*names.values())))
            hint = f"; did you mean {' or '.join(near)}?" if near else ""
            raise CannotCheckError(f"no op matches {glob!r}{hint}")
        chosen |= matched
    return [op for op in names if op in chosen]


def _names(op: str) -> set[str]:
    functions = [op, *(form for form in OPS[op].forms if not form.startswith("Tensor."))]
    return {*functions, *(name.rpartition(".")[2] for name in functions)}
