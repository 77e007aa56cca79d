"""A target's text, made fit for a terminal, XML, HTML, Markdown or a comment in Python."""

from __future__ import annotations

import re


def visible(text: str) -> str:
    """Control characters and lone surrogates as Python writes them. XML cannot hold them at all."""
    return "".join(
        each if each.isprintable() or each in "\n\t" else each.encode("unicode_escape").decode()
        for each in text
    )


def one_line(text: str) -> str:
    """`visible`, with line breaks spelt out too, so that the text cannot start a line."""
    return visible(text).replace("\n", r"\n")


def code_span(text: str) -> str:
    """Markdown's inline code, between more backticks than the text has in a row."""
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    margin = " " * ("`" in text)
    return f"{fence}{margin}{one_line(text)}{margin}{fence}"


def markdown_text(text: str) -> str:
    """Escapes whatever could begin markup. An underscore within a word cannot."""
    return re.sub(r"[\\`*\[\]<>&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))
