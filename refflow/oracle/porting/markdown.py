"""Renders mapping tables as Markdown: on one page, or on a page for each API with an index."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from refflow.oracle.porting.comparison import Likeness
from refflow.oracle.porting.tables import Entry
from refflow.oracle.reports.escaping import code_span, markdown_text

INDEX = "index.md"


def page(entries: Sequence[Entry], target: str) -> str:
    target = markdown_text(target)
    return "\n".join([_overview(entries, target), *(_section(e, target, "##") for e in entries)])


def pages(entries: Sequence[Entry], target: str) -> dict[str, str]:
    """Returns the pages by their file names."""
    target = markdown_text(target)
    listed = [
        (f"[`{e.full_name}`]({_file(e)})", _code(e.twin), _label(e.likeness, target))
        for e in entries
    ]
    index = f"{_overview(entries, target)}\n{_table(('PyTorch', target, 'Class'), listed)}"
    return {INDEX: index} | {_file(each): _section(each, target, "#") for each in entries}


def _overview(entries: Sequence[Entry], target: str) -> str:
    counts = Counter(each.likeness for each in entries)
    lines = [(_label(each, target), str(counts[each])) for each in Likeness if counts[each]]
    return f"# From PyTorch to {target}\n\n{_table(('Class', 'APIs'), lines)}"


def _section(entry: Entry, target: str, level: str) -> str:
    twin = f" Use {_code(entry.twin)}." if entry.twin else ""
    aliases = [f"PyTorch also calls it {', '.join(map(_code, entry.aliases))}."] * bool(
        entry.aliases
    )
    text = " ".join([f"**Class: {_label(entry.likeness, target)}.**{twin}", *entry.notes, *aliases])
    lines = [(_code(row.ours or ""), _code(row.theirs or ""), row.note) for row in entry.rows]
    table = f"\n{_table(('PyTorch', target, 'Note'), lines)}" if lines else ""
    return f"{level} `{entry.full_name}`\n\n{text}\n{table}"


def _table(heads: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        safe = (" ".join(cell.split()).replace("|", r"\|") or "-" for cell in cells)
        return f"| {' | '.join(safe)} |\n"

    return "".join([line(heads), "|---" * len(heads) + "|\n", *map(line, lines)])


def _code(value: object) -> str:
    return code_span(text) if (text := str(value)) else ""


def _label(likeness: Likeness, target: str) -> str:
    return likeness.replace("the target", target)


def _file(entry: Entry) -> str:
    return f"{entry.full_name}.md"
