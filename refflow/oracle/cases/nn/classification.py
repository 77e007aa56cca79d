"""Cases for cross entropy, `nll_loss` and `mse_loss`."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import call
from refflow.oracle.cases.inputs import FLOATS, INF, LONG, Draw, cycle, given, index
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64")
_REDUCTIONS = ("none", "sum")


@cases("nn.functional.nll_loss nn.functional.cross_entropy")
def _classification(draw: Draw, op: str) -> Cases:
    classes, weight = index(2, 0, 3), draw.uniform((4,), 0.5, 2)
    options: list[dict[str, Any]] = [
        *({"reduction": each} for each in _REDUCTIONS),
        {"weight": weight},
        {"ignore_index": 0, "weight": weight},
    ]
    if op.endswith("cross_entropy"):
        options += [{"label_smoothing": 0.2}, {"label_smoothing": 0.2, **options[-1]}]
        shares = draw.uniform((3, 4), 0, 0.5)
        yield from with_gradients(
            "probabilities",
            draw,
            lambda d: [call(d(3, 4), shares), call(d(3, 4), shares, weight, label_smoothing=0.1)],
        )
    yield from varied(draw, lambda draw: call(draw(3, 4), classes), _DTYPES)
    yield from with_gradients(
        "options", draw, lambda d: [call(d(3, 4), classes, **o) for o in options]
    )
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            call(draw(4), given(2, "int64")),
            call(draw(2, 4, 3), draw.indices(4, 2, 3), reduction="none"),
            call(draw(2, 4, 3, 2), draw.indices(4, 2, 3, 2)),
            call(draw(0, 4), index()),
            call(draw(2, 4), index(-100, -100)),
        ],
    )
    yield from with_gradients("wide range", draw, lambda d: [call(d(3, 4, std=100), classes)])
    masked = given([[0, -INF], [-INF, 0]])
    yield from rule("NaN, infinities and zeros", call(masked, index(0, 0), reduction="none"))
    yield from rule("long", call(cycle([-1], (LONG, 2), "float16"), cycle([1], (LONG,), "int64")))
    yield from with_gradients("large", draw, lambda d: [call(d(67, 1001), d.indices(1001, 67))])
    wrong = [index(4, 0, 0), index(-1, 0, 0), index(0, 0), given([0, 0, 0], "int32")]
    yield from invalid(*(call(draw(3, 4), each) for each in wrong))
    yield from invalid(
        call(draw(3, 4), classes, draw(3)), call(draw(3, 4), classes, reduction="max")
    )


@cases("nn.functional.mse_loss")
def _regression(draw: Draw, op: str) -> Cases:
    yield from varied(draw, lambda draw: call(draw(2, 3, 2), draw(2, 3, 2)), _DTYPES)
    yield from with_gradients(
        "options", draw, lambda d: [call(d(2, 3), d(2, 3), reduction=each) for each in _REDUCTIONS]
    )
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(), d()), call(d(0), d(0)), call(d(2, 3), d(3))]
    )
    yield from rule("large offset", call(draw(35, mean=3000), draw(35, mean=3000)))
    yield from rule("long", call(cycle([1], (LONG,), "float16"), cycle([0], (LONG,), "float16")))
    yield from invalid(call(draw(2), draw(3)), call(draw(2), draw(2), reduction="max"))
