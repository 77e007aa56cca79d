"""Calls the random kernels in draws.c, which advance NumPy's Mersenne Twister in place."""

from __future__ import annotations

import math
from array import array
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from refflow._fast.runtime.message import CKernel
from refflow._fast.runtime.native import ffi

if TYPE_CHECKING:
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor import Tensor
    from refflow.core.tensor.metadata import TensorMeta


class DrawingKernel(CKernel):
    """A kernel that gets the address of the generator's state, and runs under the generator's lock.

    Draws in other threads wait for that lock, and so does a fork. Only Python can take the lock,
    so a draw cannot be part of a program, which runs several kernels in one C call.
    """

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool = False,
    ) -> bool:
        if not _state_layout_is_known():
            return False
        twister = attributes["generator"]._engine._bit_generator
        attributes = attributes | {"generator": twister.ctypes.state_address}
        with twister.lock:
            return super().run(primitive, results, operands, attributes, dry_run)


class RejectionKernel(DrawingKernel):
    """A drawing kernel that can also read and replace the generator's spare normal sample.

    Box-Muller produces two samples at a time, and the generator keeps the unused one. The kernel
    gets the address of a float64 that holds this sample, or NaN if there is none.
    """

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool = False,
    ) -> bool:
        generator = attributes["generator"]
        spare = array("d", [math.nan if generator.spare_normal is None else generator.spare_normal])
        attributes = attributes | {"spare": spare.buffer_info()[0]}
        is_done = super().run(primitive, results, operands, attributes, dry_run)
        generator.spare_normal = None if math.isnan(spare[0]) else spare[0]
        return is_done


def normal_attributes(
    *, meta: TensorMeta, mean: float, std: float, in_blocks: bool, generator: int, spare: int
) -> tuple[Any, ...]:
    return meta, mean, std, in_blocks, spare, generator


def integer_attributes(
    *, meta: TensorMeta, low: int, high: int, bits: int, generator: int
) -> tuple[Any, ...]:
    """Passes the start and size of the range as signed words, since C computes modulo 2⁶⁴."""
    return meta, _signed(low), _signed(high - low), bits, generator


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@cache
def _state_layout_is_known() -> bool:
    """Checks that the generator's state is laid out as C expects, which NumPy does not promise."""
    twister = np.random.MT19937(0)
    state: Any = twister.state["state"]
    expected = [*state["key"].tolist(), state["pos"]]
    found = ffi.cast("uint32_t *", twister.ctypes.state_address)
    is_reachable = hasattr(np.random.RandomState(twister), "_bit_generator")
    return is_reachable and all(found[at] == word for at, word in enumerate(expected))
