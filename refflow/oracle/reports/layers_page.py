"""Renders a comparison of two models as one HTML page that needs no other file."""

from __future__ import annotations

import html
from importlib import resources

from refflow.oracle.models.comparing import NOT_JUDGED, PASSED, WRONG, Comparison, Layer
from refflow.oracle.reports.escaping import visible

_TONES = {PASSED: "passed", WRONG: "wrong", NOT_JUDGED: "unsupported"}


def render(comparison: Comparison, title: str) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text("utf-8")
    first = comparison.first_wrong
    rows = "\n".join(_row(each, is_first=each is first) for each in comparison.layers)
    link = ' <a href="#first">Go to it.</a>' * (first is not None)
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>refflow compare: {_text(title)}</title>
<style>{style}</style>
</head>
<body>
<header><div>
<h1><span>refflow compare</span> {_text(title)}</h1><p>{_text(comparison.summary)}{link}</p>
</div></header>
<main><section id="findings"><article>
{rows}
</article></section></main>
</body>
</html>
"""


def _text(text: str) -> str:
    return html.escape(visible(text))


def _row(layer: Layer, is_first: bool) -> str:
    badge = f'<span class="badge {_TONES[layer.status]}">{layer.status}</span>'
    meter = f'<meter value="{layer.used:.3f}"></meter>' * (layer.status == PASSED)
    detail = layer.message or f"It uses {layer.used:.0%} of its bound."
    marks = ' id="first" open' * is_first
    return f"""<details{marks}>
<summary>{badge} <code>{_text(layer.name)}</code> {meter} <span>{_text(layer.kind)}</span></summary>
<div><pre><code>{_text(detail)}</code></pre></div>
</details>"""
