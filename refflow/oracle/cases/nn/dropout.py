"""Cases for dropout."""

from __future__ import annotations

from refflow.oracle.case import Judged, call
from refflow.oracle.cases.inputs import FLOATS, INF, NAN, Draw, cycle
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_NATIVE_DROPOUTS = "dropout feature_dropout alpha_dropout feature_alpha_dropout"


@cases(_NATIVE_DROPOUTS + " native_dropout", judged=Judged.SEEDED)
@cases(
    " ".join(f"nn.functional.dropout{rank}" for rank in ("", "1d", "2d", "3d")),
    judged=Judged.SEEDED,
)
@cases("nn.functional.alpha_dropout nn.functional.feature_alpha_dropout", judged=Judged.SEEDED)
def _dropout(draw: Draw, op: str) -> Cases:
    shape = (3, 4, 2) if op.endswith("1d") else (3, 3, 2, 2)
    shapes = [(), (7,), (7, 3), (4, 5, 2), (2, 5, 2, 1, 2), (0, 3, 2)]
    options = [(0.0, True), (1.0, True), (0.5, False)]
    yield from varied(draw, lambda draw: call(draw(*shape), 0.3, True), (*FLOATS, "int64"))
    yield from rule("shapes", *(call(draw(*each), 0.6, True) for each in shapes))
    yield from with_gradients("options", draw, lambda d: [call(d(*shape), *o) for o in options])
    yield from rule("NaN, infinities and zeros", call(cycle([NAN, INF, 1], shape), 0.5, True))
    if op.startswith("nn."):
        yield from rule("options", call(draw(*shape), 0.3, True, inplace=True))
    yield from invalid(call(draw(*shape), 1.5, True), call(draw(*shape), -0.1, True))


@cases(" ".join(name + "_" for name in _NATIVE_DROPOUTS.split()), judged=Judged.SEEDED)
def _dropout_in_place(draw: Draw, op: str) -> Cases:
    yield from rule("dtypes", *(call(draw.but(each)(4, 5, 2), 0.3, True) for each in FLOATS))
    yield from rule("transposed", call(draw.but(layout="transposed")(4, 5, 2), 0.3, True))
    yield from rule("options", call(draw(4, 5), 1.0, True))
    yield from invalid(call(draw(4, 5), 1.5, True))
