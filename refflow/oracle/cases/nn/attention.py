"""Cases for attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Case, Judged, call
from refflow.oracle.cases.inputs import FLOATS, INF, Draw, Shape, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients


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
    yield from varied(
        draw,
        lambda d: call(d(1, 2, 2, 2), d(1, 2, 3, 2), d(1, 2, 3, 2)),
        (*FLOATS, "int64", "complex64"),
    )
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
            call(draw(2, 6, 1, 4), draw(2, 2, 70, 4), draw(2, 2, 70, 4), enable_gqa=True),
            call(
                draw(2, 4, 1, 16),
                *(draw(2, 1, 70, 16) for _ in "kv"),
                draw(2, 1, 1, 70),
                enable_gqa=True,
            ),
            call(
                draw(1, 4, 1, 4), *(draw(1, 2, 5, 4) for _ in "kv"), draw(4, 1, 5), enable_gqa=True
            ),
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
    """Returns the inputs for three queries and four keys, in two heads."""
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
