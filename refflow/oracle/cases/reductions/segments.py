"""Cases for the ops on runs of unequal lengths."""

from __future__ import annotations

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import FLOATS, Draw, given, index


def _segments(x: Draw) -> list[Case]:
    lengths, rows = index(3, 0, 2), given([[1, 3], [4, 0]], "int32")
    tied = given([1, 2, 2, 4, 0], grad=x.grad)
    return [
        each
        for reduce in ("sum", "mean", "prod", "max", "min")
        for each in (
            call(x(5, 2), reduce, lengths=lengths),
            call(x(5, 2), reduce, lengths=lengths, initial=0.5),
            call(x(2, 4, 3), reduce, lengths=rows, axis=1),
            call(x(5), reduce, offsets=index(0, 2, 2, 5)),
            call(x(5), reduce, lengths=index(1, 2), unsafe=True),
            call(x(0, 2), reduce, lengths=index(0, 0)),
            call(tied, reduce, lengths=lengths, initial=2),
        )
    ]


examples(
    "segment_reduce",
    _segments,
    lambda x: [
        call(x(3), "sum"),
        call(x(3), "median", lengths=index(3)),
        call(x(3), "sum", indices=index(0, 0, 1)),
        call(x(3), "sum", lengths=index(1, 1)),
        call(x(3), "sum", lengths=index(4, -1)),
        call(x(3), "sum", lengths=index(3), axis=1),
        call(x(2, 3), "sum", lengths=index(3), axis=1),
    ],
    (*FLOATS, "int64"),
)


def _ends(*values: int) -> Input:
    return given(values, "int32")


def _groups(x: Draw) -> list[Case]:
    """Yields only dense and aligned rows, since PyTorch accepts no others."""
    x, offs = x.but(layout="contiguous"), _ends(3, 3, 8)
    return [
        call(x(8, 8), x(3, 8, 16), offs=offs),
        call(x(3, 4, 8), x(8, 8), offs=offs),
        call(x(4, 8), x(8, 4), offs=offs),
        call(x(2, 4, 8), x(2, 8, 4)),
    ]


examples(
    "nn.functional.grouped_mm",
    _groups,
    lambda x: [
        call(x(4, 4), x(4, 4)),
        call(x(4), x(4, 4), offs=_ends(4)),
        call(x(4, 4), x(4, 4), offs=index(4)),
        call(x(4, 4), x(2, 4, 4), offs=_ends(4)),
        call(x(1, 4, 4), x(1, 4, 4), offs=_ends(4)),
        call(x(1, 4, 4), x(1, 4, 4), bias=x(4)),
    ],
    FLOATS,
)
