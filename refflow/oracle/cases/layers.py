"""Cases for embeddings, normalisation within a sample, dropout and attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, Judged, call
from refflow.oracle.cases.inputs import FLOATS, INF, LONG, NAN, Draw, Shape, cycle, given, index
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "complex64")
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


@cases("nn.functional.layer_norm layer_norm native_layer_norm rms_norm")
def _layer_norm(draw: Draw, op: str) -> Cases:
    def of(x: Input, shape: Shape, weight: Input | None = None, bias: Input | None = None) -> Case:
        return call(x, shape, weight) if op == "rms_norm" else call(x, shape, weight, bias, 1e-5)

    yield from varied(draw, lambda d: of(d(2, 2, 2, 3), (3,), d(3), d(3)), _DTYPES)
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            of(draw(5), (5,), draw(5), draw(5)),
            of(draw(2, 3, 4), (3, 4), draw(3, 4)),
            of(draw(2, 3), (3,), None, draw(3)),
            of(draw(0, 3), (3,), draw(3), draw(3)),
            of(draw(2, 0), (0,)),
            of(draw.but("float16")(4, 3), (3,), draw(3), draw(3)),
        ],
    )
    yield from with_gradients("large", draw, lambda d: [of(d(67, 771), (771,), d(771), d(771))])
    yield from rule("large offset", of(draw(2, 35, mean=3000), (35,)))
    yield from rule("ties", of(cycle([3], (2, 4)), (4,)), of(cycle([0], (2, 4)), (4,)))
    yield from rule("long", of(cycle([100, 101], (LONG,), "float16"), (LONG,)))
    yield from rule("NaN, infinities and zeros", of(given([[NAN, 1], [INF, 1], [0, 1]]), (2,)))
    x = draw(2, 3)
    yield from invalid(of(x, ()), of(x, (2,)), of(x, (1, 2, 3)), of(x, (3,), draw(2)))


@cases("nn.functional.group_norm group_norm native_group_norm")
def _group_norm(draw: Draw, op: str) -> Cases:
    def of(x: Input, groups: int, weight: Input | None = None, bias: Input | None = None) -> Case:
        if op != "native_group_norm":
            return call(x, groups, weight, bias)
        batch, channels, *size = x.values.shape
        return call(x, weight, bias, batch, channels, int(np.prod(size)), groups, 1e-5)

    yield from varied(draw, lambda d: of(d(2, 4, 2, 2), 2, d(4), d(4)), (*FLOATS, "int64"))
    yield from with_gradients(
        "shapes",
        draw,
        lambda draw: [
            of(draw(3, 6), 2),
            of(draw(2, 3, 35), 3, draw(3)),
            of(draw(2, 2, 2, 2, 3), 1, draw(2), draw(2)),
            of(draw(0, 4, 3), 2, draw(4), draw(4)),
            of(draw.but("float16")(2, 4, 3), 2, draw(4), draw(4)),
        ],
    )
    yield from rule("large offset", of(draw(2, 4, 35, mean=3000), 2))
    yield from invalid(of(draw(2, 4, 3), 3), of(draw(2, 4, 3), 2, draw(3)), of(draw(1, 2), 2))


@cases("nn.functional.instance_norm instance_norm batch_norm native_batch_norm")
def _channel_norm(draw: Draw, op: str) -> Cases:
    def of(
        draw: Draw, shape: Shape, training: bool = True, tracks: bool = True, channels: int = 3
    ) -> Case:
        constant = draw.but(grad=False, layout="contiguous")
        running = (constant(3), constant.uniform((3,), 1, 2)) if tracks else (None, None)
        x, parameters = draw(*shape), (draw(channels), draw(channels))
        if op.startswith("nn."):
            return call(x, *running, *parameters, training)
        unused = () if op.startswith("native") else (False,)
        return call(x, *parameters, *running, training, 0.3, 1e-3, *unused)

    yield from varied(draw, lambda draw: of(draw, (2, 3, 2, 2)), (*FLOATS, "int64"))
    yield from with_gradients(
        "options",
        draw,
        lambda draw: [
            of(draw, (2, 3, 35)),
            of(draw, (2, 3, 5), training=False),
            of(draw, (1, 3, 2, 2, 3), tracks=False),
            of(draw, (2, 3, 0), tracks=False),
        ],
    )
    if op != "native_batch_norm":  # PyTorch's checks nothing, and reads out of bounds
        yield from invalid(of(draw, (2, 3, 4), False, False), of(draw, (2, 3, 4), channels=2))


@cases("batch_norm_update_stats")
def _update_stats(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, *shape: int) -> Case:
        dense = draw.but(layout="contiguous")
        return call(draw(*shape), dense(3), dense.uniform((3,), 1, 2), 0.25)

    made = varied(draw, lambda draw: of(draw, 2, 3, 2, 2), FLOATS)
    yield from (case for case in made if not case.has_gradient)
    yield from rule("no running statistics", call(draw(4, 3), None, None, 0.1))
    yield from invalid(of(draw, 0, 3))


@cases("nn.functional.local_response_norm")
def _local_response_norm(draw: Draw, op: str) -> Cases:
    shapes = [(2, 5, 3), (1, 2, 2, 2, 3), (2, 0, 3)]
    yield from varied(draw, lambda draw: call(draw(1, 4, 2, 3), 3, alpha=0.5), (*FLOATS, "int64"))
    yield from with_gradients(
        "shapes", draw, lambda d: [call(d(*shape), 4, 2.0, 0.5, 1.5) for shape in shapes]
    )
    yield from invalid(call(draw(2, 3), 2), call(draw(2, 3, 2), 0))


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


@cases("nn.functional.scaled_dot_product_attention")
def _attention(draw: Draw, op: str) -> Cases:
    def of(
        draw: Draw, batch: Shape = (2, 2), keys: int = 5, width: int = 4, **options: Any
    ) -> Case:
        shared = options.pop("shared", batch)
        return call(
            draw(*batch, 3, 4), draw(*shared, keys, 4), draw(*shared, keys, width), **options
        )

    unseen = given([[0, 0, 0, 0, 0], [1, 0, 1, 1, 0], [0, 0, 0, 0, 1]], "bool")
    yield from varied(draw, lambda d: call(d(1, 2, 2, 2), d(1, 2, 3, 2), d(1, 2, 3, 2)), _DTYPES)
    yield from with_gradients(
        "options",
        draw,
        lambda draw: [
            of(draw, scale=0.1),
            of(draw, is_causal=True),
            of(draw, (), 2, 6, is_causal=True),
            of(draw, attn_mask=unseen),
            of(draw, (2,), attn_mask=given(np.where(unseen.base, 0.5, -INF))),
            of(draw, attn_mask=draw(2, 1, 3, 5)),
            of(draw, (2, 4), shared=(2, 2), enable_gqa=True),
            of(draw, (2, 3), shared=(1, 3)),
            of(draw, (0, 2)),
            of(draw, keys=0),
            of(draw, dropout_p=0.4).but(judged=Judged.SEEDED),
        ],
    )
    yield from rule("wide range", call(draw(3, 4, std=30), draw(5, 4, std=30), draw(5, 4)))
    yield from rule("large", call(draw(1, 2, 67, 33), draw(1, 2, 129, 33), draw(1, 2, 129, 33)))
    yield from invalid(
        call(draw(3, 4), draw(5, 3), draw(5, 4)),
        call(draw(3, 4), draw(5, 4), draw(4, 4)),
        call(draw(4), draw(4), draw(4)),
        call(draw(3, 4), draw.but("float64")(5, 4), draw(5, 4)),
        of(draw, (2, 4), shared=(2, 2)),
        of(draw, (2, 4), shared=(2, 3), enable_gqa=True),
        of(draw, (), attn_mask=unseen, is_causal=True),
        of(draw, attn_mask=draw(4, 5)),
        of(draw, attn_mask=draw.but("int64")(3, 5)),
    )


def _heads(draw: Draw, batch: Shape = (2,), width: int = 4, **options: Any) -> Case:
    """Three queries and four keys, in two heads."""
    operands = draw(3, *batch, width), draw(4, *batch, width), draw(4, *batch, width)
    defaults = {
        "embed_dim_to_check": width,
        "num_heads": 2,
        "in_proj_weight": draw(3 * width, width, std=0.5),
        "in_proj_bias": None,
        "bias_k": None,
        "bias_v": None,
        "add_zero_attn": False,
        "dropout_p": 0.0,
        "out_proj_weight": draw(width, width),
        "out_proj_bias": draw(width),
    }
    return call(*operands, **(defaults | options))


@cases("nn.functional.multi_head_attention_forward")
def _multi_head_attention(draw: Draw, op: str) -> Cases:
    causal = given(np.triu(np.ones((3, 4)), 1), "bool")
    padding = given([[0, 0, 0, 1], [0, 1, 0, 1]], "bool")

    def options(draw: Draw) -> list[dict[str, Any]]:
        extra = {"bias_k": draw(1, 1, 4), "bias_v": draw(1, 1, 4), "add_zero_attn": True}
        separate = {f"{name}_proj_weight": draw(4, 4, std=0.5) for name in "qkv"}
        return [
            {"in_proj_bias": draw(12), "average_attn_weights": False},
            {"attn_mask": causal, "is_causal": True},
            {"attn_mask": causal, "key_padding_mask": padding, **extra},
            {"attn_mask": draw(4, 3, 4)},
            {"batch": (), "key_padding_mask": given([0, 1, 0, 0], "bool")},
            {"use_separate_proj_weight": True, **separate},
            {"static_k": draw(4, 5, 2), "static_v": draw(4, 5, 2)},
            {"dropout_p": 0.5, "training": False},
        ]

    yield from varied(draw, lambda draw: _heads(draw, (1,), 2), FLOATS)
    yield from with_gradients("options", draw, lambda d: [_heads(d, **o) for o in options(d)])
    yield from rule("options", *(_heads(draw, need_weights=False, **o) for o in options(draw)))
    dropping = [_heads(draw, dropout_p=0.4, need_weights=each) for each in (False, True)]
    yield from rule("seeded", *(each.but(judged=Judged.SEEDED) for each in dropping))
    wrong: list[dict[str, Any]] = [
        {"num_heads": 3},
        {"embed_dim_to_check": 5},
        {"is_causal": True},
        {"in_proj_weight": None},
        {"attn_mask": draw(4, 4)},
        {"attn_mask": draw.but("int64")(3, 4)},
        {"key_padding_mask": draw(2, 3)},
        {"bias_k": draw(1, 1, 4)},
    ]
    yield from invalid(*(_heads(draw, **each) for each in wrong))
