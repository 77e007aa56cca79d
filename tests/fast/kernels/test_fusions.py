"""The kernels of a graph's fusions, against their formulas on the reference."""

import random

import pytest
from fast.differential import KernelsOnly

import refflow
from refflow._fast import backend
from refflow.core.dispatch.backend import using
from refflow.ops.fusions import Link, Number, _chain, _layer
from refflow.ops.nn import activations, relu
from refflow.ops.pointwise import arithmetic, comparison, hyperbolic, selection
from refflow.ops.rules.windows import Window
from refflow.testing import assert_close

FLOAT = refflow.float32
ACTIVATIONS = [
    ((), None),
    ((), Link(relu._relu, FLOAT, (0,))),
    ((), Link(activations._silu, FLOAT, (0,))),
    ((Number(-1.0, FLOAT), Number(2.0, FLOAT)), Link(selection._clamp, FLOAT, (0, 1, 2))),
]


def on_both(fusion, *operands, **attributes):
    strict = KernelsOnly()
    with refflow.no_grad():
        with refflow.set_backend("reference"):
            expected = fusion.body(*operands, **attributes)
        with using(strict):
            actual = fusion.into(expected._desc, *operands, **attributes)
    assert fusion in strict.ran
    return actual, expected


def layer(choose, window, channels, filters, size, spoil=None, scale=1):
    """Small integers, whose direct sums are exact. The weights are odd multiples of `scale`."""
    width = backend.panel_width
    x = refflow.randint(-2, 3, (choose.randint(1, 2), *size, channels)).float().permute(0, 3, 1, 2)
    panels = refflow.randint(-2, 3, (-(-filters // width), *window.kernel, channels, width)).float()
    panels = (2 * panels + 1) * scale
    bias = choose.choice([None, refflow.randint(-9, 9, (filters,)).float()])
    shape = len(x), *window.output(size), filters
    residual = choose.choice([None, refflow.randint(-9, 9, shape).float().permute(0, 3, 1, 2)])
    numbers, activation = choose.choice(ACTIVATIONS)
    if spoil:
        x[0, 0, 3, 3] = spoil
    attributes = {"window": window, "filters": filters, "numbers": numbers}
    return on_both(_layer, x, panels, bias, residual, activation=activation, **attributes)


def test_layers_of_any_geometry(isa):
    choose = random.Random(0)
    for _ in range(40):
        window = Window(
            *([tuple(choose.choices(x, k=2)) for x in ([1, 2, 5], [1, 2], [0, 1, 3], [1, 1, 2])])
        )
        size = tuple(extent + choose.randrange(12) for extent in window.extent)
        channels, filters = choose.choice([1, 3, 15, 17, 90]), choose.choice([1, 20, 64, 97])
        assert_close(*layer(choose, window, channels, filters, size))


@pytest.mark.parametrize("spoil", [None, None, None, 2.0**30, refflow.nan, refflow.inf])
def test_layers_that_suit_winograd(isa, spoil, request):
    window = Window((3, 3), (1, 1), (1, 1), (1, 1))
    choose = random.Random(request.node.name)
    actual, expected = layer(choose, window, 70, 41, (11, 14), spoil, scale=0.375)
    terms = 9 * 70 * 4  # the most that a sum of magnitudes can be
    rtol = 2**-18 if spoil else 0  # for the outputs that hold the outlier
    assert_close(actual, expected, rtol=rtol, atol=terms * 2**-20, equal_nan=True)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64])
@pytest.mark.parametrize("shape", [(), (5,), (300, 257)])
def test_a_chain_of_broadcast_and_transposed_arrays(isa, dtype, shape):
    x, y = refflow.randn(shape, dtype=dtype), refflow.randn(shape[::-1], dtype=dtype).t()
    arrays = [x, y, refflow.randn(shape[-1:], dtype=dtype)]
    links = (
        Link(arithmetic._mul, dtype, (0, 3)),
        Link(hyperbolic._tanh, dtype, (4,)),
        Link(comparison._gt, refflow.bool, (1, 2)),
        Link(selection._where, dtype, (6, 5, 4)),
    )
    assert_close(*on_both(_chain, arrays, numbers=(Number(0.25, dtype),), links=links))
