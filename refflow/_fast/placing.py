"""Which kernels run the primitives that index, pool, resample, draw and optimize."""

from __future__ import annotations

from collections.abc import Callable

from refflow._fast import draws
from refflow.core.backend import Kernel
from refflow.core.primitive import Primitive
from refflow.ops import random, sampling
from refflow.ops.nn.dropout import _dropout_mask

MAKERS: dict[Primitive, Callable[..., Kernel]] = {
    random._uniform: draws.uniform,
    random._normal: draws.normal,
    random._integers: draws.integers,
    random._permutation: draws.permutation,
    sampling._unit_draws: draws.unit_draws,
    sampling._chosen: draws.chosen,
    _dropout_mask: draws.dropout_mask,
}
