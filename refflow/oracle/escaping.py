"""A target's text, made fit for a terminal, XML or HTML."""

from __future__ import annotations


def visible(text: str) -> str:
    """Control characters and lone surrogates as Python writes them. XML cannot hold them at all."""
    return "".join(
        each if each.isprintable() or each in "\n\t" else each.encode("unicode_escape").decode()
        for each in text
    )
