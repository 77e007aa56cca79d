"""Cases for the other random ops."""

from __future__ import annotations

from functools import partial

from refflow.oracle.case import Judged, call
from refflow.oracle.cases.examples import examples
from refflow.oracle.cases.inputs import FLOATS, given

drawn = partial(examples, finite=True, judged=Judged.SEEDED, differentiable=False)

drawn(
    "bernoulli",
    lambda x: [call(x.uniform((5, 7), 0, 1)), call(x(9), 0.3), call(x.uniform((), 0, 1))],
    lambda x: [call(given([1.5])), call(x(2), -0.1)],
    FLOATS,
)
drawn(
    "Tensor.bernoulli_",
    lambda x: [call(x(5, 7), 0.3), call(x(2, 9), x.uniform((9,), 0, 1)), call(x(0))],
    lambda x: [call(x(2), 2.0)],
)
drawn(
    "Tensor.exponential_ Tensor.geometric_",
    lambda x: [call(x(5, 7), 0.3), call(x(), 0.5)],
    lambda x: [call(x(2), -1.0)],
    (*FLOATS, "int32"),
)
drawn(
    "Tensor.cauchy_ Tensor.log_normal_",
    lambda x: [call(x(5, 7), 0.5, 0.25), call(x())],
    lambda x: [call(x(2), 0.0, -1.0)],
    (*FLOATS, "int32"),
)
drawn(
    "Tensor.random_",
    lambda x: [call(x(5, 7)), call(x(9), 5), call(x(9), -3, 2**20)],
    lambda x: [call(x(2), 3, 3)],
)
drawn(
    "randint_like",
    lambda x: [call(x(5, 7), 2), call(x(9), -3, 5), call(x(0), 1)],
    lambda x: [call(x(2), 0)],
)
drawn(
    "normal",
    lambda x: [
        call(x(5, 7), 2.0),
        call(1.0, x.uniform((3,), 1, 2)),
        call(x(2, 1), x.uniform((3,), 1, 2)),
        call(1.0, 2.0, (2, 3)),
    ],
    lambda x: [call(x(2), -1.0), call(0.0, given([-1.0]))],
    FLOATS,
)
drawn(
    "multinomial",
    lambda x: [
        call(x.uniform((3, 9), 0, 1), 4),
        call(x.uniform((2, 5), 0, 1), 35, True),
        call(given([0.0, 1.0]), 1),
    ],
    lambda x: [
        call(given([1.0]), 2),
        call(given([-1.0, 2.0]), 1),
        call(given([0.0]), 1),
        call(x(2, 2, 2), 1),
    ],
    FLOATS[:2],
)
drawn(
    "poisson",
    lambda x: [call(x.uniform((5, 7), 0, 30)), call(x(0))],
    lambda x: [call(given([-1.0]))],
    FLOATS,
    judged=Judged.LAYOUT,
)
drawn(
    "binomial",
    lambda x: [call(x.among([0, 5, 90], 2, 7), x.uniform((2, 7), 0, 1))],
    dtypes=FLOATS[:2],
    judged=Judged.LAYOUT,
)
drawn(
    "_standard_gamma _sample_dirichlet",
    lambda x: [call(x.uniform((5, 7), 0.1, 30)), call(x.uniform((5, 7), 0.2, 2)), call(x(0))],
    dtypes=FLOATS[:2],
)
