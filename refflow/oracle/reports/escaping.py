"""Escapes a target's text for a terminal, XML, HTML, Markdown or a Python comment."""

from __future__ import annotations

import re


def visible(text: str) -> str:
    """Escapes control characters and lone surrogates as Python does. XML cannot hold them."""
    return "".join(
        each if each.isprintable() or each in "\n\t" else each.encode("unicode_escape").decode()
        for each in text
    )


def one_line(text: str) -> str:
    """Escapes as `visible` does, and line breaks too."""
    return visible(text).replace("\n", r"\n")


def code_span(text: str) -> str:
    """Formats inline code for Markdown, with more backticks than the text has in a row."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    margin = " " * ("`" in text)
    return f"{fence}{margin}{one_line(text)}{margin}{fence}"


def markdown_text(text: str) -> str:
    """Escapes whatever could begin markup. An underscore within a word cannot."""
    return re.sub(r"[\\`*\[\]<>&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
