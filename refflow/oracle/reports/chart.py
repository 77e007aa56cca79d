"""Plots error against input as SVG. Both axes are logarithmic, and have a position for 0."""

from __future__ import annotations

import html
import math
from collections.abc import Sequence

from refflow.oracle.reports.plots import Plot, Point

_WIDTH, _HEIGHT = 400, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 44, 380, 38, 172
_INFINITE = 24  # The vertical position of errors that are not finite.
_SMALLEST_ERROR = 0.1  # In ulp.


class _Scale:
    """A symmetric logarithmic scale from the coordinate `start` to the coordinate `end`.

    `least` is the smallest magnitude that must be drawn apart from 0.
    """

    def __init__(self, values: Sequence[float], least: float, start: int, end: int) -> None:
        self._least, self._start, self._end = math.floor(math.log10(least)) - 1, start, end
        decades = [self._decades(each) for each in values]
        self._low = math.floor(min(decades))
        self._high = max(math.ceil(max(decades)), self._low + 1)

    def _decades(self, value: float) -> float:
        size = max(math.log10(abs(value)) - self._least, 0) if value else 0
        return math.copysign(size, value)

    def _place(self, decades: float) -> int:
        part = (decades - self._low) / (self._high - self._low)
        return round(self._start + part * (self._end - self._start))

    def __call__(self, value: float) -> int:
        return self._place(self._decades(value))

    def ticks(self) -> list[tuple[int, str]]:
        step = math.ceil((self._high - self._low) / 6)
        chosen = [each for each in range(self._low, self._high + 1) if each % step == 0]
        return [(self._place(each), self._label(each)) for each in chosen]

    def _label(self, decades: int) -> str:
        power = abs(decades) + self._least
        size = f"{10.0**power:g}" if abs(power) < 4 else f"1e{power}"
        return "−" * (decades < 0) + size if decades else "0"


def render(plot: Plot) -> str:
    every = [*plot.points, *plot.blamed]
    inputs = [x for x, _ in every]
    across = _Scale(inputs, min((abs(x) for x in inputs if x), default=1), _LEFT, _RIGHT)
    errors = [0, 10, *(error for _, error in every if math.isfinite(error))]
    up = _Scale(errors, _SMALLEST_ERROR, _BOTTOM, _TOP)

    def dots(points: Sequence[Point], kind: str) -> str:
        places = ((across(x), up(y) if math.isfinite(y) else _INFINITE) for x, y in points)
        return (
            f'<path class="{kind}" d="{"".join(f"M{x} {y}h0" for x, y in dict.fromkeys(places))}"/>'
        )

    levels = up.ticks() + [(_INFINITE, "∞")] * any(math.isinf(y) for _, y in every)
    parts = [
        f'<path class="grid" d="M{_LEFT} {y}H{_RIGHT}"/>'
        f'<text x="{_LEFT - 8}" y="{y + 3}" text-anchor="end">{label}</text>'
        for y, label in levels
    ]
    parts += [f'<text x="{x}" y="{_BOTTOM + 16}">{label}</text>' for x, label in across.ticks()]
    title = html.escape(f"Error in {plot.dtype} ulps, against the {plot.along}")
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">'
        f'<text class="title" x="{_WIDTH // 2}" y="11">{title}</text>{"".join(parts)}'
        f"{dots(plot.points, 'dots')}{dots(plot.blamed, 'blamed')}"
        f'<text x="{_WIDTH // 2}" y="{_HEIGHT - 5}">Red: the worst of each failing case</text>'
        "</svg>"
    )
