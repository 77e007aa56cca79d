"""What a primitive declares about itself, for the code that must treat all primitives alike."""

from __future__ import annotations

from enum import Enum, auto


class Rounding(Enum):
    """How a primitive rounds. It decides the reference's precision and the oracle's error bound.

    Primitives of the first three classes work element by element. They broadcast their operands,
    and can write their result with any strides, even over one of their operands.
    """

    POINTWISE = auto()  # a rounded function of each element: `exp`, `add`
    DECISION = auto()  # a decision that is taken in the operands' dtype: `eq`, `floor`
    SELECTION = auto()  # the value of one operand, cast if need be: `copy`, `where`, `maximum`
    EXACT = auto()  # no arithmetic on the operands: `gather`, `amax`, `sort`, views
    SUM = auto()  # a sum of products: `sum`, `matmul`, convolution
    REDUCTION = auto()  # any other rounded function over the attribute `dims`: `prod`, `softmax`
    SOLVE = auto()  # backward-stable linear algebra on the last two dims: `inv`
    INHERITED = auto()  # for a decomposition, that of the ops in its body

    @property
    def computes(self) -> bool:
        """Whether it rounds, so that the reference should run it in float64."""
        return self in (Rounding.POINTWISE, Rounding.SUM, Rounding.REDUCTION, Rounding.SOLVE)

    @property
    def elementwise(self) -> bool:
        return self in (Rounding.POINTWISE, Rounding.DECISION, Rounding.SELECTION)


class Effect(Enum):
    """Why a primitive must not be skipped, repeated or reordered."""

    RANDOM = auto()  # It draws from a random generator.
    COMMUNICATION = auto()  # It exchanges values with other processes.
    CALLBACK = auto()  # It calls back into Python.
