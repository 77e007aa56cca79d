"""Cases for order statistics, the other reductions and scans, calculus and the masked ops."""

from __future__ import annotations

from refflow.oracle.case import Judged, Named, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import DTYPES, FLOATS, NAN, Draw, given, index
from refflow.oracle.cases.reductions.sums import along_a_dim, reduction
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, with_gradients
from refflow.oracle.cases.shape.views import BOX

cases("nansum nanmean var_mean std_mean logcumsumexp")(reduction)


@cases("median nanmedian mode kthvalue")
def _ranked(draw: Draw, op: str) -> Cases:
    rank = [1] if op == "kthvalue" else []
    yield from along_a_dim(draw, lambda x, dim: call(x, *rank, dim).but(ties_along=dim))
    yield from with_gradients("keepdim", draw, lambda d: [call(d(2, 4), *rank, 0, True)])
    if op == "kthvalue":
        yield from rule("options", call(draw(2, 5), 4))
        yield from invalid(call(draw(3), 0), call(draw(3), 4))
    elif op != "mode":
        yield from with_gradients(
            "all dims", draw, lambda d: [call(d(2, 3)), call(d.among([1, 2], 9)), call(d(0))]
        )
        yield from rule("all dims", call(given([1.0, NAN, 2.0])), call(index(4, 1)))


@cases("cummax cummin")
def _running(draw: Draw, op: str) -> Cases:
    return along_a_dim(draw, call)


examples(
    "aminmax",
    lambda x: [call(x(*BOX), dim=1), call(x(2, 3), keepdim=True), call(x(), dim=0)],
    lambda x: [call(x(0)), call(x(2, 0), dim=1)],
)
examples(
    "hash_tensor",
    lambda x: [call(x(*BOX), 1), call(x(2, 3), keepdim=True), call(x())],
    lambda x: [call(x(0)), call(x(2), mode=1)],
    differentiable=False,
)
examples("msort", lambda x: [call(x(4, 3)), call(x()), call(x(0, 2))])
examples(
    "quantile nanquantile",
    lambda x: [
        call(x(2, 6), 0.3, 1),
        call(x(2, 3), given([0.0, 0.45, 1.0]), keepdim=True),
        call(x(), 0.5),
        *(
            call(x(2, 6), given([0.3, 0.5]), -1, interpolation=how)
            for how in ("lower", "higher", "midpoint", "nearest")
        ),
    ],
    lambda x: [call(x(0), 0.5), call(x(2), 1.5), call(x(2), 0.5, interpolation="up")],
)

examples(
    "diff",
    lambda x: [
        call(x(2, 5)),
        call(x(4, 2), 2, 0),
        call(x(2, 3), 1, 1, x(2, 1), x(2, 2)),
        call(x(2), 5),
        call(x(2), 0),
    ],
    lambda x: [call(x()), call(x(2), -1), call(x(2, 2), 1, 1, x(2))],
)
examples(
    "trapezoid cumulative_trapezoid",
    lambda x: [
        call(x(2, 4), dx=0.5),
        call(x(4, 2), x(4), dim=0),
        call(x(2, 3), x(1, 3)),
        call(x(2, 1)),
    ],
    lambda x: [call(x(2, 3), x(2)), call(x(2), dim=1)],
)
examples(
    "gradient",
    lambda x: [
        call(x(3, 4), spacing=0.5),
        call(x(2, 4), spacing=[given([0.0, 1.0, 3.0, 3.5])], dim=[1], edge_order=2),
        call(x(3, 3), spacing=[2.0, 3.0], edge_order=2),
        call(x(2)),
    ],
    lambda x: [call(x(1)), call(x(3), edge_order=3), call(x(3), spacing=[1.0, 1.0])],
    finite=True,
)


@cases("linspace logspace")
def _spaced(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(0, 1, 5), call(2.5, -3, 8), call(1, 2, 1), call(1, 2, 0))
    yield from rule("dtypes", *(call(0, 2, 3, dtype=Named(each)) for each in DTYPES))
    yield from rule("options", call(1j, 1, 4), call(given(1.0), given(2.0), 3))
    yield from invalid(
        call(0, 1, -1), call(given([1.0]), 2, 3), call(1j, 2, 3, dtype=Named("float32"))
    )


@cases("range")
def _inclusive(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(1, 4), call(0, 1, 0.3), call(3, -3, -2))
    yield from invalid(call(0, 1, 0), call(1, 0))


@cases("scalar_tensor")
def _scalar(draw: Draw, op: str) -> Cases:
    return rule("plain", call(3), call(NAN), *(call(1, dtype=Named(each)) for each in DTYPES))


@cases("empty_permuted", judged=Judged.LAYOUT)
def _permuted(draw: Draw, op: str) -> Cases:
    yield from rule("plain", call(BOX, (2, 0, 1)), call((), ()))
    yield from invalid(call(BOX, (0, 1)), call(BOX, (0, 1, 1)))


def _masked(names: str, *leading: float, dtypes: tuple[str, ...] = FLOATS) -> None:
    some = given([[True, False, True], [False, True, True]], "bool")
    examples(
        " ".join(f"masked.{name}" for name in names.split()),
        lambda x: [
            call(x(2, 3), *leading, 1, mask=some),
            call(x(2, 2, 3), *leading, -1, mask=some),
            call(x(2, 3), *leading, 0),
        ],
        dtypes=dtypes,
    )


_masked("sum prod cumsum cumprod", dtypes=(*FLOATS, "int32", "complex64"))
_masked("amax amin argmax argmin median", dtypes=(*FLOATS, "int32"))
_masked("mean var std logsumexp softmax log_softmax softmin")
_masked("norm normalize", 2.0)
examples(
    "masked.logaddexp",
    lambda x: [
        call(x(2, 3), x(2, 3), input_mask=x.mask(2, 3)),
        call(x(3), x(3), other_mask=x.mask(3)),
    ],
    dtypes=FLOATS,
)
