"""Cases for embeddings."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.inputs import FLOATS, INF, Draw, given, index
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_IDS = given([[0, 2, 2], [4, 1, 2]], "int64")


@cases("nn.functional.one_hot")
def _one_hot(draw: Draw, op: str) -> Cases:
    yield from varied(
        draw.but("int64"), lambda d: call(d.integers((2, 3), 0, 4), 5), ("int32", "float32")
    )
    yield from rule("shapes", call(_IDS), call(given(2, "int64")), call(index(), 3))
    yield from invalid(
        call(_IDS, 4), call(index(-1)), call(index(-1), 2), call(index()), call(_IDS, 0)
    )


@cases("nn.functional.embedding embedding")
def _embedding(draw: Draw, op: str) -> Cases:
    def of(weight: Input, ids: Input = _IDS, **options: Any) -> Case:
        return call(weight, ids, **options) if op == "embedding" else call(ids, weight, **options)

    options: list[dict[str, Any]] = [
        {"padding_idx": 2},
        {"padding_idx": -1},
        {"scale_grad_by_freq": True},
    ]
    if op != "embedding":
        options += [{"max_norm": 1.2}, {"max_norm": 2.0, "norm_type": 1}]
    others = [given(3, "int64"), index(), given([1, 1], "int32")]
    yield from varied(draw, lambda draw: of(draw(5, 3)), (*FLOATS, "int64", "bool"))
    yield from with_gradients("options", draw, lambda d: [of(d(5, 3), **o) for o in options])
    yield from with_gradients("shapes", draw, lambda d: [of(d(5, 3), ids) for ids in others])
    yield from rule("options", of(draw(5, 3), sparse=True))
    yield from invalid(*(of(draw(5, 3), ids) for ids in (index(5), index(-1), given([1]))))
    yield from invalid(of(draw(5)), of(draw(5, 3), padding_idx=5))


@cases("embedding_renorm_")
def _renorm(draw: Draw, op: str) -> Cases:
    yield from rule("dtypes", *(call(draw.but(each)(5, 3), _IDS, 1.2, 2.0) for each in FLOATS))
    yield from rule(
        "options", call(draw(5, 3), index(-1, 0), 0.5, INF), call(draw(5, 3), index(), 1.0, 1.0)
    )
    yield from invalid(call(draw(5, 3), index(5), 1.0, 2.0), call(draw(5, 3), given([1]), 1.0, 2.0))


@cases("nn.functional.embedding_bag")
def _embedding_bag(draw: Draw, op: str) -> Cases:
    ids, offsets = index(0, 2, 2, 4, 1, 2), index(0, 1, 1, 4)

    def bags(draw: Draw, mode: str) -> list[Case]:
        return [
            call(_IDS, draw(5, 3), mode=mode, padding_idx=-3),
            call(ids, draw(5, 3), offsets, mode=mode),
            call(ids, draw(5, 3), index(0, 2, 6), mode=mode, include_last_offset=True),
            call(given(ids.base, "int32"), draw(5, 3), offsets, mode=mode, max_norm=1.0),
            call(index(), draw(5, 3), index(0, 0), mode=mode),
        ]

    yield from varied(draw, lambda draw: call(_IDS, draw(5, 3)), (*FLOATS, "int64"))
    yield from with_gradients(
        "modes", draw, lambda d: [*bags(d, "sum"), *bags(d, "mean"), *bags(d, "max")]
    )
    yield from with_gradients(
        "weighted",
        draw,
        lambda d: [call(ids, d(5, 3), offsets, mode="sum", per_sample_weights=d(6))],
    )
    tied = draw.but(grad=True).among([-1, -2], 5, 3)
    yield from rule("gradient at kinks and zeros", call(_IDS, tied, mode="max"))
    weight = draw(5, 3)
    yield from invalid(
        call(ids, weight),
        call(_IDS, weight, offsets),
        call(ids, weight, index(1, 2)),
        call(ids, weight, index(0, 7)),
        call(_IDS, draw(4, 3)),
        call(_IDS, weight, mode="min"),
        call(_IDS, weight, per_sample_weights=draw(2, 3)),
        call(_IDS, weight, padding_idx=5),
    )


@cases("embedding_bag")
def _native_embedding_bag(draw: Draw, op: str) -> Cases:
    ids, offsets = index(0, 2, 2, 4, 1, 2), index(0, 1, 1, 4)
    yield from varied(draw, lambda draw: call(draw(5, 3), ids, offsets, mode=1), FLOATS)
    yield from with_gradients("modes", draw, lambda d: [call(d(5, 3), ids, offsets, mode=2)])
    yield from rule("sum", call(draw(5, 3), ids, offsets))
    yield from invalid(call(draw(4, 3), ids, offsets), call(draw(5, 3), ids, index(1)))
