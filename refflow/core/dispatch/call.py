"""The description of one call of a primitive, which autograd, modes and backends work from."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.metadata import TensorMeta

if TYPE_CHECKING:
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor.tensor import Tensor

Item = TypeVar("Item")


class Call:
    """A primitive with its attributes, and the metadata of its results and operands.

    `operands` has one entry for each parameter of the primitive: a `TensorMeta`, a tuple of them,
    or None. The *flat* operands are the same entries with the tuples expanded and None left out.
    """

    __slots__ = ("attributes", "operands", "primitive", "results")

    def __init__(
        self,
        primitive: Primitive,
        results: tuple[TensorMeta, ...],
        operands: tuple[Any, ...],
        attributes: Mapping[str, Any],
    ) -> None:
        self.primitive, self.results, self.attributes = primitive, results, attributes
        self.operands = operands

    @property
    def inputs(self) -> list[TensorMeta]:
        """The metadata of the flat operands."""
        return flatten(self.operands)

    @property
    def metas(self) -> tuple[TensorMeta, ...]:
        return (*self.results, *flatten(self.operands))

    def parameter_positions(self) -> list[int]:
        """Returns, for each flat operand, the position of the parameter that it belongs to."""
        positions = []
        for position in range(len(self.operands)):
            operand = self.operands[position]
            if type(operand) is tuple:
                positions += [position] * len(operand)
            elif operand is not None:
                positions.append(position)
        return positions

    @property
    def owners(self) -> list[str]:
        """For each flat operand, the name of the parameter that it belongs to."""
        names = self.primitive.operands
        return [names[position] for position in self.parameter_positions()]

    @property
    def mutated(self) -> list[int]:
        """The positions of the flat operands that the primitive mutates."""
        if not (mutates := self.primitive.mutates):
            return []
        return [at for at, name in enumerate(self.owners) if name in mutates]

    @property
    def is_empty(self) -> bool:
        """Whether the call has no elements to compute and no operands to mutate."""
        for meta in self.results:
            if meta.numel:
                return False
        return not self.mutated

    def group(self, flat: Iterable[Item]) -> list[Any]:
        """Undoes `flatten`: groups one item per flat operand into the primitive's parameters."""
        items = list(flat)
        grouped: list[Any] = []
        taken = 0
        for operand in self.operands:
            if operand is None:
                grouped.append(None)
            elif type(operand) is tuple:
                grouped.append(items[taken : taken + len(operand)])
                taken += len(operand)
            else:
                grouped.append(items[taken])
                taken += 1
        return grouped

    def bind(self, operands: Sequence[Tensor], out: Tensor | None = None) -> Sequence[Tensor]:
        """Runs this call on flat operands. It always returns a sequence of results."""
        results = self.results if out is None else (out,)
        return self.primitive.bind(results, tuple(self.group(operands)), dict(self.attributes))

    def key(self) -> Hashable:
        """Returns a cache key. Two calls have equal keys exactly if a kernel treats them alike."""
        return self.primitive, self.results, self.operands, hashable(self.attributes)


def describe(
    primitive: Primitive, results: Sequence[Any], operands: tuple[Any, ...], attributes: Any
) -> Call:
    """Builds the `Call` for a primitive's arguments. A result may be a tensor or its metadata."""
    call = Call.__new__(Call)
    call.primitive, call.attributes = primitive, attributes
    call.results, call.operands = metas_of(results), metas_of(operands)
    return call


def metas_of(values: Iterable[Any]) -> tuple[Any, ...]:
    """Replaces each tensor by its metadata, and each list by a tuple. None stays as it is."""
    metas = list(values)
    for at in range(len(metas)):
        value = metas[at]
        if isinstance(value, TensorBase):
            tensor = value
            metas[at] = tensor._desc
        elif value is not None and type(value) is not TensorMeta:
            metas[at] = metas_of(value)
    return tuple(metas)


def flatten(grouped: Iterable[Any]) -> list[Any]:
    """Returns the operands as one list, with nested lists expanded and None left out."""
    given = list(grouped)
    for operand in given:
        if operand is None or isinstance(operand, (tuple, list)):
            break
    else:
        return given
    flat: list[Any] = []
    for operand in given:
        if isinstance(operand, (tuple, list)):
            flat.extend(operand)
        elif operand is not None:
            flat.append(operand)
    return flat


def hashable(value: Any) -> Hashable:
    """Returns a cache key for an attribute. It distinguishes 1, 1.0 and True, and 0.0 from -0.0."""
    kind = type(value)
    if kind is int or kind is str or value is None:
        return value  # type: ignore[no-any-return]
    if isinstance(value, (tuple, list)):
        return tuple([hashable(item) for item in value])
    if isinstance(value, dict):
        return tuple([(name, hashable(item)) for name, item in value.items()])
    if kind is slice:
        return "slice", value.start, value.stop, value.step
    return type(value), repr(value) if isinstance(value, (float, complex)) else value  # type: ignore[return-value]
