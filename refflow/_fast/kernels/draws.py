"""Calling csrc/kernels/random/draws.c, which advances NumPy's twister in place."""

from __future__ import annotations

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
    """Gives C the address of the generator's state, and holds the generator's lock meanwhile.

    Other threads' draws wait for that lock, and so does a fork. It is why a draw needs Python, and
    cannot be a part of a program.
    """

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        dry_run: bool = False,
    ) -> bool:
        if not _knows_the_twister():
            return False
        twister = attributes["generator"]._engine._bit_generator
        attributes = attributes | {"generator": twister.ctypes.state_address}
        with twister.lock:
            return super().run(primitive, results, operands, attributes, dry_run)


def integer_attributes(
    *, meta: TensorMeta, low: int, high: int, bits: int, generator: int
) -> tuple[Any, ...]:
    """C computes modulo 2⁶⁴, so the start and the size of the range are given as signed words."""
    return meta, _signed(low), _signed(high - low), bits, generator


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


@cache
def _knows_the_twister() -> bool:
    """NumPy gives the state's address, but does not promise that words and position lie so."""
    twister = np.random.MT19937(0)
    state: Any = twister.state["state"]
    expected = [*state["key"].tolist(), state["pos"]]
    found = ffi.cast("uint32_t *", twister.ctypes.state_address)
    is_reachable = hasattr(np.random.RandomState(twister), "_bit_generator")
    return is_reachable and all(found[at] == word for at, word in enumerate(expected))
