"""How a primitive treats numbers."""

from __future__ import annotations

from enum import Enum, auto


class Kind(Enum):
    """What a primitive does to numbers. The reference's precision follows, and the oracle's bound.

    The first three work element by element, broadcast their operands, and accept any layout for
    their result, even that of an operand which they overwrite.
    """

    POINTWISE = auto()  # a rounded function: `exp`, `add`
    COMPARES = auto()  # a decision, taken in the stated dtype: `eq`, `floor`, `floor_divide`
    SELECTS = auto()  # an operand's value, at most rounded: `copy`, `where`, `maximum`
    MOVES = auto()  # operands' values in other places, or their indices: `gather`, `amax`, `sort`
    SUMS = auto()  # sums of products, linear in each operand: `sum`, `matmul`, convolution
    REDUCES = auto()  # any other rounded function over the attribute `dims`: `prod`, `softmax`
    SOLVES = auto()  # backward-stable linear algebra on the last two dims: `inv`
    DRAWS = auto()  # random numbers, from the host's generator
    COMMUNICATES = auto()  # values from other processes, which all call it in one order
    VIEW = auto()  # no numbers at all
    FORMULA = auto()  # whatever the ops in its body do

    @property
    def computes(self) -> bool:
        """Whether it rounds, so that the reference should run it in float64."""
        return self in (Kind.POINTWISE, Kind.SUMS, Kind.REDUCES, Kind.SOLVES)

    @property
    def elementwise(self) -> bool:
        return self in (Kind.POINTWISE, Kind.COMPARES, Kind.SELECTS)
