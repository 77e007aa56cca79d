"""The properties that a primitive declares, for code that treats all primitives alike."""

from __future__ import annotations

from enum import Enum, auto


class Rounding(Enum):
    """How a primitive rounds. This decides the reference's precision and the oracle's error bound.

    `POINTWISE`, `DECISION` and `SELECTION` primitives are elementwise. They broadcast their
    operands, and can write their result with any strides, even over one of their operands.
    """

    POINTWISE = auto()  # A rounded function of each element, such as `exp` or `add`.
    DECISION = auto()  # A decision made in the operands' own dtype, such as `eq` or `floor`.
    SELECTION = auto()  # The value of one operand, cast if necessary: `copy`, `where`, `maximum`.
    EXACT = auto()  # No arithmetic on the operands: `gather`, `amax`, `sort` and views.
    SUM = auto()  # A sum of products: `sum`, `matmul` and convolution.
    REDUCTION = auto()  # Any other rounded function over the attribute `dims`: `prod`, `softmax`.
    SOLVE = auto()  # Backward-stable linear algebra on the last two dims, such as `inv`.
    INHERITED = auto()  # A decomposition, which rounds as the ops in its body do.

    @property
    def computes(self) -> bool:
        """Whether the primitive rounds, so that the reference should run it in float64."""
        return self in (Rounding.POINTWISE, Rounding.SUM, Rounding.REDUCTION, Rounding.SOLVE)

    @property
    def elementwise(self) -> bool:
        return self in (Rounding.POINTWISE, Rounding.DECISION, Rounding.SELECTION)


class Effect(Enum):
    """A side effect, because of which a primitive must not be skipped, repeated or reordered."""

    RANDOM = auto()  # It draws from a random generator.
    COMMUNICATION = auto()  # It exchanges values with other processes.
    CALLBACK = auto()  # It calls back into Python.
