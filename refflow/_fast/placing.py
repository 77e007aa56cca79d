"""Which kernels run the primitives that index, pool, resample, draw and optimize."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from refflow._fast import draws, optimizers, pooling, resampling
from refflow.core.backend import Kernel
from refflow.core.primitive import Primitive
from refflow.ops import optimizer_steps, random, sampling
from refflow.ops.nn import blending, patches
from refflow.ops.nn.dropout import _dropout_mask
from refflow.ops.nn.pooling import _max_pool, _max_pool_backward

STEPS = [each for each in vars(optimizer_steps).values() if isinstance(each, Primitive)]

MAKERS: dict[Primitive, Callable[..., Kernel]] = {
    _max_pool: pooling.max_pool,
    _max_pool_backward: pooling.max_pool_backward,
    patches._to_columns: pooling.to_columns,
    patches._from_columns: pooling.from_columns,
    blending._blend: resampling.blend,
    blending._unblend: resampling.unblend,
    blending._window_sum: pooling.window_sum,
    blending._window_spread: resampling.window_spread,
    random._uniform: draws.uniform,
    random._normal: draws.normal,
    random._integers: draws.integers,
    random._permutation: draws.permutation,
    sampling._unit_draws: draws.unit_draws,
    sampling._chosen: draws.chosen,
    _dropout_mask: draws.dropout_mask,
    **{step: partial(optimizers.step, step.name) for step in STEPS},
}
