"""A line search for the strong Wolfe conditions: Nocedal and Wright, algorithms 3.5 and 3.6."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from refflow.core.tensor import Tensor

_DECREASE, _CURVATURE = 1e-4, 0.9
_MARGIN = 0.1  # Trials stay this fraction of the bracket away from its ends.
_NARROWEST = 1e-9


class Point(NamedTuple):
    """A trial at distance `t` along the line: its loss, its slope and its full gradient."""

    t: float
    loss: float
    slope: float
    grad: Tensor


def _cubic_minimum(a: Point, b: Point, low: float, high: float) -> float:
    """Returns the minimum in [low, high] of the cubic that interpolates two points and slopes."""
    try:
        d1 = a.slope + b.slope - 3 * (a.loss - b.loss) / (a.t - b.t)
        d2 = math.copysign(math.sqrt(d1 * d1 - a.slope * b.slope), b.t - a.t)
        t = b.t - (b.t - a.t) * (b.slope + d2 - d1) / (b.slope - a.slope + 2 * d2)
    except (ValueError, ZeroDivisionError):  # The cubic has no minimum.
        t = math.nan
    return (low + high) / 2 if math.isnan(t) else min(max(t, low), high)


def strong_wolfe(
    probe: Callable[[float], Point], start: Point, t: float, reach: float, budget: int
) -> Point:
    """Returns a point that meets the strong Wolfe conditions, or the best one within `budget`
    trials.

    The first trial is at `t`. `reach` is the most that a unit of `t` moves any coordinate.
    """

    def is_too_high(point: Point) -> bool:
        return point.loss > start.loss + _DECREASE * point.t * start.slope

    def is_flat(point: Point) -> bool:
        return abs(point.slope) <= -_CURVATURE * start.slope

    # Expand the step until a minimum is bracketed.
    last, point, used = start, probe(t), 0
    while used < budget:
        if is_too_high(point) or (used > 1 and point.loss >= last.loss):
            break
        if is_flat(point):
            return point
        if point.slope >= 0:
            break
        t = _cubic_minimum(last, point, point.t + 0.01 * (point.t - last.t), point.t * 10)
        last, point, used = point, probe(t), used + 1
    else:
        last = start

    # Narrow the bracket.
    best, other = (last, point) if last.loss <= point.loss else (point, last)
    was_near_end = False
    for _ in range(budget - used):
        low, high = sorted((best.t, other.t))
        if (high - low) * reach < _NARROWEST:
            break
        t, margin = _cubic_minimum(best, other, low, high), _MARGIN * (high - low)
        is_near_end = min(high - t, t - low) < margin
        if is_near_end and (was_near_end or not low < t < high):
            t, is_near_end = high - margin if high - t < t - low else low + margin, False
        was_near_end, point = is_near_end, probe(t)
        if is_too_high(point) or point.loss >= best.loss:
            best, other = (point, best) if point.loss < best.loss else (best, point)
        elif is_flat(point):
            return point
        else:
            best, other = point, best if point.slope * (other.t - best.t) >= 0 else other
    return best
