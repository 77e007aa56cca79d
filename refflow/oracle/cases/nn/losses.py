"""Cases for the losses other than those in `classification.py`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import FLOATS, Draw, cycle, given, index

Inputs = Callable[[Draw], list[Any]]


def _loss(
    name: str,
    inputs: Inputs,
    *options: dict[str, Any],
    wrong: Inputs | None = None,
    finite: bool = False,
) -> None:
    """Yields a separate call for each option and each reduction."""
    every = [{}, {"reduction": "none"}, {"reduction": "sum"}, *options]
    examples(
        f"nn.functional.{name}",
        lambda x: [call(*inputs(x), **each) for each in every],
        lambda x: [call(*inputs(x), reduction="max"), *([call(*wrong(x))] if wrong else [])],
        FLOATS,
        finite,
    )


def _shares(x: Draw, *shape: int) -> Input:
    return x.uniform(shape, 0.05, 0.95)


def _signs(x: Draw, *shape: int) -> Input:
    return x.but(grad=False).among([1, -1], *shape)


_WEIGHT = given([0.5, 1.0, 3.0])

_loss(
    "l1_loss",
    lambda x: [x(2, 3), x(2, 3)],
    {"weight": cycle([1, 2], (2, 3))},
    wrong=lambda x: [x(2), x(3)],
)
_loss("smooth_l1_loss", lambda x: [x(2, 3), x(2, 3)], {"beta": 0.0}, {"beta": 2.5}, {"beta": -1.0})
_loss(
    "huber_loss",
    lambda x: [x(2, 3), x(2, 3)],
    {"delta": 0.3},
    {"delta": 0.0},
    {"weight": cycle([1, 2], (2, 3))},
)
_loss(
    "binary_cross_entropy",
    lambda x: [_shares(x, 2, 3), _shares(x, 2, 3)],
    {"weight": _WEIGHT},
    wrong=lambda x: [given([2.0]), given([1.0])],
)
examples(
    "nn.functional.binary_cross_entropy",
    lambda x: [call(given([0, 0, 1, 1], grad=x.grad), given([0, 1, 0, 1]), reduction="none")] * 2,
    lambda x: [call(_shares(x, 2), _shares(x, 2, 1))],
    ["float32"],
)
_loss(
    "binary_cross_entropy_with_logits",
    lambda x: [x(2, 3, std=5), _shares(x, 2, 3)],
    {"weight": _WEIGHT},
    {"pos_weight": _WEIGHT},
    wrong=lambda x: [x(2), x(2, 1)],
    finite=True,
)
_loss("soft_margin_loss", lambda x: [x(2, 3), _signs(x, 2, 3)])
_loss(
    "kl_div",
    lambda x: [x(2, 3), _shares(x, 2, 3)],
    {"reduction": "batchmean"},
    {"log_target": True},
)
_loss(
    "poisson_nll_loss",
    lambda x: [_shares(x, 2, 3), x.uniform((2, 3), 1.5, 5)],
    {"full": True},
    {"log_input": False},
)
_loss(
    "gaussian_nll_loss",
    lambda x: [x(2, 3), x(2, 3), _shares(x, 2, 1)],
    {"full": True},
    {"eps": 0.5},
    wrong=lambda x: [x(2), x(2), given([-1.0, 1.0])],
)
_loss(
    "margin_ranking_loss",
    lambda x: [x(5), x(5), _signs(x, 5)],
    {"margin": 0.7},
    wrong=lambda x: [x(2), x(2, 1), x(2)],
)
_loss("hinge_embedding_loss", lambda x: [x(2, 3), _signs(x, 2, 3)], {"margin": 0.2})
_loss(
    "cosine_embedding_loss",
    lambda x: [x(4, 3), x(4, 3), _signs(x, 4)],
    {"margin": -0.3},
    wrong=lambda x: [x(2), x(2), x(2)],
)
_loss(
    "triplet_margin_loss",
    lambda x: [x(3, 2), x(3, 2), x(3, 2)],
    {"p": 1, "swap": True},
    {"margin": 0.0},
)
_loss(
    "triplet_margin_with_distance_loss",
    lambda x: [x(3, 2), x(3, 2), x(3, 2)],
    {"swap": True},
    wrong=lambda x: [x(2), x(2), x(1, 2)],
)
_loss(
    "multi_margin_loss",
    lambda x: [x(4, 3), index(2, 0, 1, 1)],
    {"p": 2, "margin": 0.5, "weight": _WEIGHT},
    {"p": 3},
    wrong=lambda x: [x(1, 3), index(3)],
    finite=True,
)
_loss(
    "multilabel_margin_loss",
    lambda x: [x(2, 4), given([[3, 0, -1, 1], [-1, 2, 2, 2]], "int64")],
    wrong=lambda x: [x(2), index(2, 0)],
    finite=True,
)
_loss("multilabel_soft_margin_loss", lambda x: [x(2, 3), _shares(x, 2, 3)], {"weight": _WEIGHT})
_loss(
    "linear_cross_entropy",
    lambda x: [x(4, 2), x(3, 2), index(2, 0, 1, 1)],
    {"weight": _WEIGHT, "ignore_index": 0},
    {"linear_bias": _WEIGHT, "label_smoothing": 0.1},
    finite=True,
)


def _ctc(x: Draw) -> list[Case]:
    logs, padded = x.uniform((5, 2, 3), -2, -0.5), given([[1, 1, 2], [2, 0, 0]], "int64")
    return [
        call(logs, padded, (5, 3), (3, 1)),
        call(logs, index(1, 1, 2, 2), index(5, 3), index(3, 1), reduction="none"),
        call(logs, padded, (3, 3), (3, 0), reduction="sum", zero_infinity=True),
        call(
            x.uniform((4, 3), -2, -0.5), index(0, 1), given(4, "int64"), given(2, "int64"), blank=2
        ),
    ]


examples(
    "nn.functional.ctc_loss",
    _ctc,
    lambda x: [
        call(x(2, 1, 3), index(1), (3,), (1,)),
        call(x(2, 1, 3), index(1), (2,), (1,), blank=3),
    ],
    FLOATS[:2],
    finite=True,
)


def _numbered(name: str, inputs: Inputs, *options: Any, **keywords: Any) -> None:
    """Yields calls of the top-level form, which takes the reduction as a trailing number."""
    examples(
        name,
        lambda x: [
            call(*inputs(x), *options, *number, **keywords) for number in ([1], [0], [2], [3], [])
        ],
        lambda x: [call(*inputs(x), *options, "mean")],
        FLOATS[:2],
        finite=True,
    )


_numbered("binary_cross_entropy_with_logits", lambda x: [x(2, 3), _shares(x, 2, 3)], None, _WEIGHT)
examples(
    "binary_cross_entropy_with_logits",
    lambda x: [call(x(3), _shares(x, 2, 3), _WEIGHT)],
    lambda x: [call(x(2, 3), _shares(x, 3))],
    FLOATS[:2],
    finite=True,
    differentiable=False,
)
_numbered("kl_div", lambda x: [x(2, 3), x(2, 3)], log_target=True)
_numbered("poisson_nll_loss", lambda x: [_shares(x, 3), x.uniform((3,), 2, 5)], False, True, 0.1)
_numbered("margin_ranking_loss", lambda x: [x(5), x(5), _signs(x, 5)], 0.7)
_numbered("hinge_embedding_loss", lambda x: [x(2, 3), _signs(x, 2, 3)], 0.2)
_numbered("cosine_embedding_loss", lambda x: [x(4, 3), x(4, 3), _signs(x, 4)], -0.3)
_numbered("triplet_margin_loss", lambda x: [x(3, 2), x(3, 2), x(3, 2)], 0.5, 1, 0.1, True)
_numbered("triplet_margin_loss", lambda x: [x(3, 2), x(3, 2), x(3, 2)], -0.1, 2, 0.1, False)
_numbered("ctc_loss", lambda x: list(_ctc(x)[0].args), 0)
