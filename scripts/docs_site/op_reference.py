"""A page for each op, from what `refflow explain` shows."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from html import escape
from pathlib import PurePosixPath

from refflow.oracle.cases import public_ops
from refflow.oracle.reports.explanation import Explanation, Source, explain


def pages() -> dict[str, str]:
    found = [explain(name) for name in public_ops()]
    return {"ops/index.md": _index(found)} | {f"ops/{_file(x)}": _page(x) for x in found}


def _file(op: Explanation) -> str:
    """`t` and `T` must differ on a file system that ignores case."""
    return re.sub("[A-Z]", lambda letter: f"{letter[0].lower()}-", op.name) + ".md"


def _index(found: list[Explanation]) -> str:
    families = defaultdict(list)
    for op in found:
        family = PurePosixPath(op.source.place.partition(":")[0].removeprefix("refflow/ops/"))
        families[str(family.with_suffix(""))].append(f"[`{op.name}`]({_file(op)})")
    lines = ["# Op reference", "Each page is computed from the op's definition. By file:"]
    lines += [f"**{name}**: {', '.join(links)}" for name, links in sorted(families.items())]
    return "\n\n".join(lines)


def _page(op: Explanation) -> str:
    parts = [f"# `{op.name}`", _code(f"{op.name}{op.signature}"), op.doc]
    parts.append("Spelled " + ", ".join(f"`{each}`" for each in op.spellings) + ".")
    parts.append(_table("Inputs", "Result", op.grouped_dtypes()))
    parts.append(_table("0-d or empty input", "Outcome", op.edges.items()))
    details = [_source(op.source)]
    for part in op.parts:
        details += [f"**Primitive** `{part}`", *map(_source, (*part.gradients, part.body))]
    # The search is for names and descriptions. Source would match everything.
    parts += ['<div data-search-exclude markdown="1">', *details, "</div>"]
    return "\n\n".join(filter(None, parts))


def _code(text: str, title: str = "") -> str:
    return f'```python title="{title}"\n{text.rstrip()}\n```'


def _source(source: Source) -> str:
    return _code(source.text, source.place)


def _table(left: str, right: str, rows: Iterable[tuple[str, str]]) -> str:
    body = "".join(f"<tr><td>{escape(a)}</td><td>{escape(b)}</td></tr>" for a, b in rows)
    head = f"<tr><th>{left}</th><th>{right}</th></tr>"
    return body and f"<div data-search-exclude><table>{head}{body}</table></div>"
