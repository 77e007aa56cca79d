"""The commonest calls of the ops that people write kernels for, at sizes that cross tile edges.

Each call is made in every floating dtype, and an op's first call also with transposed inputs. The
sizes are chosen not to be multiples of common tile sizes or vector widths.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, Judged, call
from refflow.oracle.cases.inputs import FLOATS, INF, Draw, given
from refflow.oracle.cases.rules import Cases, cases, rule

RULE = "tile edges"
F = "nn.functional."
ROWS, COLUMNS, DEPTH, LONG_ROW, KEYS = 35, 67, 131, 1031, 261


def _crossing(
    names: str, build: Callable[[Draw], Sequence[Case]], gradient: bool = False, **marks: Any
) -> None:
    """Registers the calls that `build` returns.

    The first is also made with transposed inputs and, if `gradient` is set, with gradients.
    """

    @cases(names, **marks)
    def generate(draw: Draw, op: str) -> Cases:
        for dtype in FLOATS:
            yield from rule(RULE, *build(draw.but(dtype)))
        for dtype in ("float32", "bfloat16"):
            yield from rule(f"{RULE}, transposed", build(draw.but(dtype, "transposed"))[0])
            if gradient:
                yield from rule(f"gradient, {RULE}", build(draw.but(dtype, grad=True))[0])


def _along_each_dim(x: Draw) -> list[Case]:
    return [call(x(ROWS, DEPTH), 1), call(x(DEPTH, ROWS), 0), call(x(3, LONG_ROW), 1)]


def _attention(x: Draw) -> list[Case]:
    def of(queries: int, heads: int = 1, shared: int = 1, **options: Any) -> Case:
        key, value = x(1, shared, KEYS, 16), x(1, shared, KEYS, 16)
        return call(x(1, heads, queries, 16, std=2), key, value, **options)

    def mask(values: Any, dtype: str) -> Input:
        return given(np.broadcast_to(values, (3, KEYS)), dtype)

    is_late = np.arange(KEYS) >= np.array([[DEPTH], [KEYS - 1], [0]])  # This is left padding.
    return [
        call(*(x(1, 1, DEPTH, 16, std=1.5) for _ in "qkv"), is_causal=True),
        of(1, heads=6, shared=2, enable_gqa=True),
        of(3, attn_mask=mask(is_late, "bool")),
        of(3, attn_mask=mask(np.where(is_late[:, ::-1], 0, -INF), x.dtype)),
        of(3, attn_mask=mask(-6e4, x.dtype)),  # This makes every score very negative.
    ]


_crossing(
    f"exp sigmoid relu {F}gelu {F}silu", lambda x: [call(x(ROWS, COLUMNS))], judged=Judged.POINTWISE
)
_crossing(
    "add mul",
    lambda x: [call(x(ROWS, COLUMNS), x(COLUMNS)), call(x(ROWS, COLUMNS), x(ROWS, 1))],
    judged=Judged.POINTWISE,
)
_crossing("sum mean var logsumexp amax argmax cumsum", _along_each_dim)
_crossing("softmax log_softmax", _along_each_dim, gradient=True)
_crossing("topk", lambda x: [call(x(5, LONG_ROW), 33, 1)], ties_along=1)
_crossing("sort", lambda x: [call(x(3, LONG_ROW), 1)], ties_along=1)
_crossing(
    "mm matmul",
    lambda x: [
        call(x(ROWS, DEPTH), x(DEPTH, COLUMNS)),
        call(x(ROWS, DEPTH), x.but(layout="transposed")(DEPTH, COLUMNS)),
        call(x(1, LONG_ROW), x(LONG_ROW, 17)),
    ],
)
_crossing("bmm", lambda x: [call(x(2, ROWS, COLUMNS), x(2, COLUMNS, ROWS))])
_crossing("addmm", lambda x: [call(x(COLUMNS), x(ROWS, DEPTH), x(DEPTH, COLUMNS))])
_crossing(f"{F}linear", lambda x: [call(x(ROWS, DEPTH), x(COLUMNS, DEPTH), x(COLUMNS))], True)
_crossing("conv2d", lambda x: [call(x(1, 17, 9, 19), x(18, 17, 3, 3), x(18), 1, 1)])
_crossing(
    f"{F}layer_norm", lambda x: [call(x(5, LONG_ROW), (LONG_ROW,), x(LONG_ROW), x(LONG_ROW))], True
)
_crossing("rms_norm", lambda x: [call(x(5, LONG_ROW), (LONG_ROW,), x(LONG_ROW))], True)
_crossing(f"{F}cross_entropy", lambda x: [call(x(5, LONG_ROW), x.indices(LONG_ROW, 5))], True)
_crossing(f"{F}scaled_dot_product_attention", _attention, gradient=True)
