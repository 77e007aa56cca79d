"""What one run of a reference reveals about its structure: which values are rounded, and where."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary, WeakSet

from refflow.core.dispatch.call import Call
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Storage
from refflow.ops.linalg.matmul import _matmul
from refflow.ops.nn.linear import _linear
from refflow.ops.pointwise import arithmetic, division
from refflow.oracle.bounds.rounding import CONVOLUTIONS

ADDITIONS = {arithmetic._add, arithmetic._add_scaled, arithmetic._sub}
SCALINGS = {arithmetic._mul, arithmetic._neg, division._div}
PRODUCTS = {_matmul, _linear, *CONVOLUTIONS}

_STEP_COST = 4000  # The fixed cost of a step in Python, counted in elements.


class Dataflow:
    """Follows the steps of a run, a storage at a time."""

    def __init__(self) -> None:
        self.steps = 0
        self.roundings = 0  # The number of steps that compute a rounded result.
        self.work = 0  # An estimate of the run's cost, in elements.
        self.has_narrow_steps = False  # Whether a step rounds to 16 bits or fewer.
        self.has_jumps = False  # Whether a decision depends on a rounded value.
        self.has_indices = False  # Whether a step searches floats and yields positions.
        self._computed: WeakSet[Storage] = WeakSet()
        self._additions: set[int] = set()
        self._consumed: set[int] = set()
        # For each storage, the additions whose results it holds, perhaps scaled or rearranged.
        self._sources: WeakKeyDictionary[Storage, set[int]] = WeakKeyDictionary()

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether a tensor depends on a step that rounds."""
        return tensor._storage in self._computed

    @property
    def final_additions(self) -> set[int]:
        """The additions that reach a result or a matrix product with only scaling on the way.

        An addition that feeds another is an accumulator, and one that feeds a function such as
        `sin` or `exp` is an angle or an exponent. Neither of those is final.
        """
        return self._additions - self._consumed

    def add_decision(self, call: Call, depends_on_rounding: bool) -> None:
        if call.primitive.elementwise:
            self.has_jumps |= depends_on_rounding
        else:
            self.has_indices |= any(meta.dtype.is_inexact for meta in call.inputs)
        self._count(call)

    def add_step(
        self,
        call: Call,
        written: Sequence[Tensor],
        operands: Sequence[Tensor],
        rounds: bool,
        is_cast: bool,
    ) -> None:
        primitive = call.primitive
        self.roundings += rounds
        if rounds or is_cast:
            self.has_narrow_steps |= any(is_narrow(each.dtype) for each in written)
        if rounds or is_cast or any(map(self.is_computed, operands)):
            self._computed.update(each._storage for each in written)
        sources = set[int]().union(*(self._sources.get(each._storage, ()) for each in operands))
        if primitive in ADDITIONS:
            self._consumed |= sources
            self._additions.add(self.steps)
            sources = {self.steps}
        elif rounds and primitive not in SCALINGS:
            if primitive not in PRODUCTS:
                self._consumed |= sources
            sources = set()
        if sources:
            self._sources.setdefault(written[0]._storage, set()).update(sources - self._consumed)
        self._count(call)

    def _count(self, call: Call) -> None:
        self.steps += 1
        self.work += _STEP_COST + max(meta.numel for meta in call.metas)


def is_narrow(dtype: dtypes.dtype) -> bool:
    """Whether a dtype holds floats of 16 bits or fewer."""
    return dtype.is_inexact and dtype.to_real().itemsize <= 2
