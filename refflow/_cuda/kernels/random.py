"""Random numbers from Philox on the GPU, from `cuda_src/random/draws.cuh`.

Each call takes its key from the next two words of the generator. So a seed or a saved state decides
all later draws, and the result does not depend on the GPU or on the grid.
"""

from __future__ import annotations

import struct
from typing import Any

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.elements import Body, Elements
from refflow._cuda.runtime.source import pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.nn import dropout
from refflow.ops.random import distributions, uniform_and_normal

COUNTER_BYTES = 16


def _draw(
    primitive: Primitive,
    name: str,
    parameters: tuple[float, float],
    result: TensorMeta,
    **attributes: Any,
) -> Kernel | None:
    if not (result.dtype.is_floating_point and result.is_dense):
        return None
    counters = pieces(result.numel, COUNTER_BYTES // dtypes.accumulator(result.dtype).itemsize)
    body = Body(
        "random/draws",
        name,
        [result.dtype.name],
        struct.pack("2q2d", result.numel, counters, *parameters),
    )
    elements = Elements(body, (counters,), [result], [(result.dtype.itemsize,), (1,)])
    on_host = backend.fallback(Call(primitive, (result,), (), attributes))
    generator = attributes["generator"]

    def kernel(result: Tensor) -> None:
        if backend.draws_exactly:
            on_host(result)
        else:
            elements.kernel(generator.words(2).tobytes())(result)

    return kernel


@backend.implements(dropout._dropout_mask)
def dropout_mask(result: TensorMeta, **given: Any) -> Kernel | None:
    return _draw(dropout._dropout_mask, "Kept", (given["p"], 0), result, **given)


# `cpu` tensors keep the CPU's stream for these draws, so that a model is initialised as it is on
# the CPU.


@backend.implements(uniform_and_normal._uniform)
def uniform(result: TensorMeta, **given: Any) -> Kernel | None:
    if result.device is CPU:
        return None
    return _draw(
        uniform_and_normal._uniform, "Uniform", (given["low"], given["high"]), result, **given
    )


@backend.implements(uniform_and_normal._normal)
def normal(result: TensorMeta, **given: Any) -> Kernel | None:
    if result.device is CPU:
        return None
    return _draw(
        uniform_and_normal._normal, "Normal", (given["mean"], given["std"]), result, **given
    )


@backend.implements(distributions._unit_draws)
def unit_draws(result: TensorMeta, **given: Any) -> Kernel | None:
    if result.device is CPU:
        return None
    return _draw(distributions._unit_draws, "Uniform", (0, 1), result, **given)
