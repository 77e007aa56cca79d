"""Cases for the other ops that read and write by index, and for those that search and count."""

from __future__ import annotations

from refflow.oracle.case import call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import DTYPES, FLOATS, INF, NAN, given, index
from refflow.oracle.cases.shape.views import BOX, SOME_DTYPES

_REAL = [each for each in DTYPES if "complex" not in each]
_PLACES = given([[0, 2, 2], [1, 1, 0]], "int64")
_EDGES = [-1.0, 0.0, 0.0, 1.0, 4.0]

examples(
    "take",
    lambda x: [
        call(x(3, 4), given([[0, -1], [5, 5]], "int64")),
        call(x(), index(0)),
        call(x(0), index()),
    ],
    lambda x: [call(x(2), index(2)), call(x(2), given([0], "int32"))],
    SOME_DTYPES,
)
examples(
    "put",
    lambda x: [
        call(x(3, 4), index(0, -1, 5), x(3)),
        call(x(2, 2), index(1, 1), x(2, 1), True),
        call(x(), index(), x(0)),
    ],
    lambda x: [call(x(2), index(2), x(1)), call(x(2), index(0), x(2))],
    SOME_DTYPES,
)
examples(
    "take_along_dim",
    lambda x: [call(x(2, 3), _PLACES, 1), call(x(1, 3), _PLACES, -1), call(x(2, 3), index(5, 0))],
    lambda x: [call(x(2, 3), index(0), 1), call(x(2), index(2), 0)],
    SOME_DTYPES,
)
examples(
    "gather_nd",
    lambda x: [call(x(*BOX), _PLACES), call(x(3, 2), given([[2], [0]], "int32"))],
    lambda x: [call(x(3, 3), _PLACES), call(x(2), index(2))],
    SOME_DTYPES,
)
examples(
    "index_copy",
    lambda x: [
        call(x(2, 4), 1, index(3, 0), x(2, 2)),
        call(x(), 0, index(0), x()),
        call(x(2), 0, index(), x(0)),
    ],
    lambda x: [
        call(x(2), 0, index(2), x(1)),
        call(x(2), 0, index(0), x(2)),
        call(x(2, 2), 0, index(0), x(1, 3)),
    ],
    SOME_DTYPES,
)
examples(
    "index_fill",
    lambda x: [
        call(x(2, 4), 1, index(-1, 0), 1),
        call(x(3), 0, index(1, 1), x()),
        call(x(), 0, index(0), 2),
    ],
    lambda x: [call(x(2), 0, index(2), 1), call(x(2), 0, index(0), x(1))],
    SOME_DTYPES,
)
examples(
    "masked_scatter",
    lambda x: [
        call(x(2, 3), x.mask(2, 3), x(7)),
        call(x(3), x.mask(2, 1), x(2, 3)),
        call(x(), x.mask(), x(1)),
    ],
    lambda x: [call(x(2), given([True, True], "bool"), x(1)), call(x(2), x(2), x(2))],
    SOME_DTYPES,
)


def _reducing(how: str) -> None:
    examples(
        "scatter_reduce",
        lambda x: [
            call(x(2, 4), 1, _PLACES, x(2, 3), how),
            call(x(2, 4), -1, _PLACES, x(2, 3), how, include_self=False),
            call(x(), 0, given(0, "int64"), x(), how),
        ],
        lambda x: [
            call(x(2, 2), 1, _PLACES, x(2, 3), "sum"),
            call(x(2, 4), 1, _PLACES, x(2, 3), "median"),
        ],
    )
    examples(
        "index_reduce",
        lambda x: [
            call(x(2, 4), 1, index(3, 0, 3), x(2, 3), how),
            call(x(3), 0, index(1, 1), x(2), how, include_self=False),
        ],
        dtypes=_REAL,
    )


for _how in ("sum", "prod", "mean", "amax", "amin"):
    _reducing(_how)
examples(
    "argwhere",
    lambda x: [call(x.among([0, 0, 1, 2], 3, 4)), call(x()), call(x(0, 2))],
    dtypes=SOME_DTYPES,
)
examples(
    "nonzero_static",
    lambda x: [
        call(x.among([0, 1], 3, 4), size=4),
        call(x(2), size=3, fill_value=7),
        call(x(), size=2),
    ],
    lambda x: [call(x(2), size=-1)],
    SOME_DTYPES,
)
examples(
    "unravel_index",
    lambda x: [call(x.indices(24, 2, 3), BOX), call(given(5, "int32"), 7), call(index(), (2, 2))],
    lambda x: [call(x(2), (2,)), call(index(0), (-1,))],
    ["float32"],
)

examples(
    "searchsorted",
    lambda x: [
        call(given(_EDGES, x.dtype), x(2, 3)),
        call(given([_EDGES] * 2), x.among(_EDGES, 2, 4), right=True),
        call(given(_EDGES), 0.0, side="right", out_int32=True),
        call(given([2.0, 0.0, 1.0]), x(4), sorter=index(1, 2, 0)),
        call(given([]), x(2)),
        call(index(0, 1), x(3)),
    ],
    lambda x: [call(x(2, 2), x(3, 2)), call(x(), x(1)), call(given(_EDGES), x(1), side="up")],
    [each for each in DTYPES if each != "uint8"],
)
examples(
    "bucketize",
    lambda x: [
        call(x(2, 3), given(_EDGES)),
        call(x.among(_EDGES, 7), given(_EDGES), right=True),
        call(1, given(_EDGES)),
    ],
    lambda x: [call(x(2), x(2, 2))],
)
examples(
    "isin",
    lambda x: [
        call(x.among([1, 2, 3], 2, 4), x.among([1, 3], 3)),
        call(x(3), 1, invert=True),
        call(2, index(2, 3)),
        call(x(2), x(0)),
        call(given([NAN]), given([NAN])),
    ],
)
examples(
    "unique unique_consecutive",
    lambda x: [
        call(x.among([0, 1, 3], 3, 5), return_inverse=True, return_counts=True),
        call(x.among([0, 1], 9, 2), dim=0, return_inverse=True, return_counts=True),
        call(x.among([0, 1], 2, 7), dim=-1),
        call(x(), return_inverse=True),
        call(x(0), return_counts=True),
    ],
    lambda x: [call(x(2), dim=1)],
    _REAL,
    differentiable=False,
)
examples(
    "bincount",
    lambda x: [
        call(x.among([0, 1, 5], 9)),
        call(index(1, 1, 3), x(3), 6),
        call(index(0, 2), index(4, 5)),
        call(index(), minlength=2),
    ],
    lambda x: [call(index(-1)), call(given([[1]], "int64")), call(index(1), x(2))],
    differentiable=False,
)
examples(
    "histc",
    lambda x: [
        call(x(5, 7), 4, -1, 1),
        call(x(35), 5),
        call(given([2.0, 2.0]), 3),
        call(x(0), 2),
        call(given([0.1 * n for n in range(11)]), 10, 0, 1),
    ],
    lambda x: [call(x(2), 0), call(x(2), 2, 1, 0), call(given([INF]))],
    differentiable=False,
)
examples(
    "histogram",
    lambda x: [
        call(x(5, 7), 4, range=(-1.0, 1.0)),
        call(x(9), 3, weight=x(9)),
        call(x(9), given([-1.0, 0.5, 2.0]), density=True),
        call(x(0), 2),
    ],
    lambda x: [call(x(2), 0), call(x(2), 2, weight=x(3))],
    FLOATS[:2],
    differentiable=False,
)
examples(
    "histogramdd",
    lambda x: [
        call(x(9, 2), [2, 3], range=(-1.0, 1.0, -2.0, 2.0)),
        call(x(2, 5, 2), 2, weight=x.uniform((2, 5), 1, 2), density=True),
        call(x(9, 1), [given([-1.0, 0.0, 2.0])]),
    ],
    lambda x: [call(x(3), 2), call(x(3, 2), [2])],
    FLOATS[:2],
    differentiable=False,
)
