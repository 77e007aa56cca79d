"""Cases for normalization layers."""

from __future__ import annotations

from typing import Any

import numpy as np

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.inputs import FLOATS, INF, LONG, NAN, Draw, Shape, cycle, given
from refflow.oracle.cases.rules import Cases, cases, invalid, rule, varied, with_gradients

_DTYPES = (*FLOATS, "int64", "complex64")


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
    if op != "native_batch_norm":  # PyTorch's version checks nothing, and reads out of bounds.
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


def _normalising(draw: Draw, x: Input, channels: int, **options: Any) -> Case:
    constant = draw.but(grad=False, layout="contiguous")
    running = constant(channels), constant.uniform((channels,), 1, 2)
    return call(x, *running, draw(channels), draw(channels), **options)


def _batch_norm_mode(draw: Draw, training: bool) -> Cases:
    def of(draw: Draw, *shape: int) -> Case:
        return _normalising(draw, draw(*shape), shape[1], training=training)

    shapes = [(5, 3), (2, 9, 35), (2, 2, 2, 2, 3)]
    yield from varied(draw, lambda draw: of(draw, 2, 3, 2, 2), (*FLOATS, "int64"))
    yield from with_gradients("shapes", draw, lambda d: [of(d, *shape) for shape in shapes])
    yield from rule("0-size", of(draw, 0, 3))
    for each in (draw, draw.but(layout="channels_last")):
        yield from with_gradients("large", each, lambda draw: [of(draw, 3, 35, 23, 29)])


@cases("nn.functional.batch_norm")
def _batch_norm(draw: Draw, op: str) -> Cases:
    yield from _batch_norm_mode(draw, training=False)
    yield from _batch_norm_mode(draw, training=True)
    yield from with_gradients(
        "options",
        draw,
        lambda draw: [
            call(draw(4, 3), None, None, training=True),
            _normalising(draw, draw(4, 3), 3, training=True, momentum=0.7, eps=0.1),
            _normalising(draw, draw.but("float16")(4, 3), 3, training=True),
        ],
    )
    yield from rule("large offset", _normalising(draw, draw(35, 2, mean=3000), 2, training=True))
    yield from rule("ties", _normalising(draw, cycle([3], (4, 2)), 2, training=True))
    yield from invalid(
        _normalising(draw, draw(1, 3), 3, training=True),
        _normalising(draw, draw(2, 4), 3),
        call(draw(4, 3), None, None),
        call(draw(3), None, None, training=True),
    )
