"""Dropout whose mask is a function of a seed and of each element's position.

A GPU's threads cannot share the CPU generator's stream. So a backend that need not follow it takes
only a seed from it. The gradient computes the mask again, so none is ever stored.
"""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.backend import backend_of
from refflow.core.dispatch.primitive import Effect, Rounding, primitive
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Array
from refflow.ops.random.uniform_and_normal import in_memory_order
from refflow.ops.rules.kernels import has_kernel
from refflow.ops.rules.result_meta import dense_like

_SEED = dense((), dtypes.int64, CPU)
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)


def may_use_seed(x: Tensor) -> bool:
    """Returns whether the backend that computes `x` drops out by a seed."""
    is_fused = x.is_floating_point() and has_kernel(_seeded_dropout, x)
    return is_fused and not backend_of([x._desc]).draws_exactly


def draw_seed(x: Tensor) -> Tensor:
    """Draws a seed from the generator of the device of `x`. It is a number on the host."""
    return _seed(_SEED, generator=generator_for(x._desc, None))


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _seed(*, generator: Generator) -> Array:
    return generator.words(2).view(np.int64)[0]


def seeded_dropout(x: Tensor, seed: Tensor, p: float) -> Tensor:
    meta = dense_like(x)
    return _seeded_dropout(meta, x, seed, p=p, meta=meta)


def _gradient(grad: Tensor, seed: Tensor, p: float, meta: TensorMeta) -> Tensor:
    return _seeded_dropout(meta, grad, seed, p=p, meta=meta)


@primitive(Rounding.POINTWISE, linear_in=["x"], x=_gradient)
def _seeded_dropout(x: Array, seed: Array, *, p: float, meta: TensorMeta) -> Array:
    """Each element of `meta`, in the order of its memory, takes the next of Philox's words."""
    words = _philox(np.arange(-(-meta.numel // 4), dtype=np.uint64), int(seed)).ravel()
    is_kept = in_memory_order(words[: meta.numel] >= int(p * 2**32), meta)
    return x * np.where(is_kept, 1 / (1 - p), 0)


def _philox(counters: Array, key: int) -> Array:
    """Returns four 32-bit words for each counter, by Philox4x32-10 (Salmon and others, 2011)."""
    a, b, c, d = counters % 2**32, counters >> 32, 0 * counters, 0 * counters
    for step in range(10):
        low, high = (
            (key + step * _KEY_STEPS[0]) % 2**32,
            ((key >> 32) + step * _KEY_STEPS[1]) % 2**32,
        )
        of_a, of_c = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a, b, c, d = of_c >> 32 ^ b ^ low, of_c % 2**32, of_a >> 32 ^ d ^ high, of_a % 2**32
    return np.stack([a, b, c, d], -1)
