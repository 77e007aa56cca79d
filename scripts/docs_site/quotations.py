"""Puts today's source into a page.

A line that is only a link with a title, as `[text](../refflow/ops/shape/views.py "view")`, is
a quotation. Each word of the title is a function, a class or `Class.method`; `header` is a C file's
opening comment, and `~word` is each line that has the word. In the repository it stays a link.
"""

from __future__ import annotations

import ast
import re
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
_QUOTATION = re.compile(r'^(\[.*\]\((\S+)) "(.+)"\)$', re.MULTILINE)
_LANGUAGES = {".py": "python", ".c": "c", ".h": "c", ".cu": "cpp", ".cuh": "cpp"}


def with_quotations(markdown: str, folder: Path) -> str:
    def quoted(link: re.Match[str]) -> str:
        path = (folder / link[2]).resolve()
        code = "\n\n".join(_excerpt(path, name) for name in link[3].split())
        return f"{fenced(code, path)}\n\n<small>[{path.relative_to(ROOT)}]({link[2]})</small>"

    return _QUOTATION.sub(quoted, markdown)


def fenced(code: str, path: Path) -> str:
    return f"```{_LANGUAGES.get(path.suffix, 'text')}\n{code.rstrip()}\n```"


def _excerpt(path: Path, name: str) -> str:
    text = path.read_text("utf-8")
    if name.startswith("~"):
        found = "\n".join(line for line in text.splitlines() if re.search(rf"\b{name[1:]}\b", line))
    elif path.suffix == ".py":
        found = _definition(text, name)
    else:
        function = rf"^(//.*\n)*\w.*\b{name}\((.*\n)*?}}$"
        match = re.search(r"\A(//.*\n)+" if name == "header" else function, text, re.MULTILINE)
        found = match[0] if match else ""
    if not found:
        raise LookupError(f"{path.relative_to(ROOT)} has no {name} to quote")
    return textwrap.dedent(found).rstrip()


def _definition(text: str, name: str) -> str:
    scope: ast.AST | None = ast.parse(text)
    for part in name.split("."):
        members = getattr(scope, "body", ())
        scope = next((each for each in members if getattr(each, "name", "") == part), None)
    if not isinstance(scope, ast.FunctionDef | ast.ClassDef):
        return ""
    first = min(each.lineno for each in (scope, *scope.decorator_list))
    return "\n".join(text.splitlines()[first - 1 : scope.end_lineno])
