"""A program of ONNX operators as plain objects, and the means to write one as formulas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.onnx.errors import Origin

DType = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
TO_THE_END = 2**63 - 1  # as the end of a slice

INPUT, CONSTANT, FAILURE = "input", "constant", "failure"
"""The kinds of `Operator` that are not ONNX's."""

_PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}


@dataclass(eq=False)
class Operator:
    kind: str
    inputs: list[Wire | None]
    attributes: dict[str, Any]
    origin: Origin
    outputs: list[Wire] = field(default_factory=list)


@dataclass(eq=False)
class Wire:
    """A tensor of the program. Arithmetic on it adds operators, as does `apply`."""

    program: Program
    source: Operator
    dtype: DType
    _shape: Shape | None = None
    array: Array | None = None  # the values of a constant
    name: str = ""  # of an input or a parameter
    known: Array | None = None  # its values in this capture, if they are few and follow no input
    notes: dict[str, Any] = field(default_factory=dict)  # from the rule that made it to later ones

    @property
    def shape(self) -> Shape:
        """In this capture. It is known of a primitive's operands, and after the methods below."""
        assert self._shape is not None, f"nobody has stated the shape of this {self.source.kind}"
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    def shaped(self, shape: Iterable[int]) -> Wire:
        self._shape = tuple(shape)
        return self

    def apply(self, kind: str, *others: Any, **attributes: Any) -> Wire:
        """Numbers among the other inputs take this dtype, and sequences of ints are int64."""
        dtype = BOOL if kind in _PREDICATES else self.dtype
        return self.several(kind, [dtype], *others, **attributes)[0]

    def several(
        self, kind: str, dtypes: Sequence[DType], *others: Any, **attributes: Any
    ) -> list[Wire]:
        inputs = [None if each is None else self.like(each) for each in others]
        return self.program.add(kind, [self, *inputs], dtypes, attributes)

    def like(self, other: Any) -> Wire:
        if isinstance(other, Wire):
            return other
        with np.errstate(over="ignore"):
            dtype = INT64 if isinstance(other, Sequence) else self.dtype
            return self.program.constant(np.array(other, dtype))

    def cast(self, dtype: DType) -> Wire:
        if dtype == self.dtype:
            return self
        (made,) = self.several("Cast", [dtype], to=dtype)
        made._shape, made.known = self._shape, self.known
        return made

    def reshape(self, shape: Iterable[int]) -> Wire:
        shape, x = tuple(shape), self
        if 0 in shape:  # to `Reshape`, that would mean the input's size
            return self.program.full(shape, 0, self.dtype)
        if shape != x._shape and x.source.kind == "Reshape":
            x = x.first
        return x if shape == x._shape else x.apply("Reshape", shape).shaped(shape)

    def transpose(self, order: Iterable[int]) -> Wire:
        order, x = list(order), self
        shape = [x.shape[dim] for dim in order]
        if x.source.kind == "Transpose":
            order, x = [x.source.attributes["perm"][dim] for dim in order], x.first
        return x if order == sorted(order) else x.apply("Transpose", perm=order).shaped(shape)

    def movedim(self, sources: Iterable[int], start: int) -> Wire:
        """With those dims side by side from `start` on."""
        moved = list(sources)
        rest = [dim for dim in range(self.ndim) if dim not in moved]
        return self.transpose([*rest[:start], *moved, *rest[start:]])

    @property
    def mT(self) -> Wire:
        return self.movedim([self.ndim - 1], self.ndim - 2)

    def expand(self, shape: Iterable[int]) -> Wire:
        shape = tuple(shape)
        if shape == self._shape:
            return self
        # A 1 keeps a size, and unlike that size it is the same in every capture.
        own = (None,) * (len(shape) - len(self._shape or ())) + (self._shape or ())
        sizes = [1 if size == old else size for size, old in zip(shape, own, strict=True)]
        return self.apply("Expand", sizes).shaped(shape)

    def slice(self, parts: dict[int, range]) -> Wire:
        """Each range is of the positions to keep along its dim, and goes forwards."""
        parts = {dim: part for dim, part in parts.items() if len(part) != self.shape[dim]}
        if not parts:
            return self
        starts, steps = [p.start for p in parts.values()], [p.step for p in parts.values()]
        ends = [
            TO_THE_END if part[-1] + part.step >= self.shape[dim] and len(part) > 1 else part.stop
            for dim, part in parts.items()
        ]
        shape = [len(parts[dim]) if dim in parts else n for dim, n in enumerate(self.shape)]
        return self.apply("Slice", starts, ends, list(parts), steps).shaped(shape)

    def pad(self, before: Sequence[int], after: Sequence[int], value: Any = 0) -> Wire:
        if not any((*before, *after)):
            return self
        shape = map(sum, zip(before, self.shape, after, strict=True))
        padded = self.widened().apply("Pad", [*before, *after], self.like(value).widened())
        return padded.shaped(shape).cast(self.dtype)

    def reduce(self, kind: str, dims: Sequence[int], keep: bool = True) -> Wire:
        if not dims:
            return self
        if kind == "ReduceSum" or self.program.opset >= 18:
            made = self.apply(kind, dims, keepdims=int(keep))
        else:
            made = self.apply(kind, axes=list(dims), keepdims=int(keep))
        if self._shape is not None:
            sizes = enumerate(self._shape)
            made.shaped(1 if dim in dims else n for dim, n in sizes if keep or dim not in dims)
        return made

    def widened(self) -> Wire:
        """Runtimes have few kernels for bools and short integers, so those compute in int32."""
        return self.cast(INT32) if not self.is_float and self.dtype.itemsize < 4 else self

    def at_least_32_bits(self) -> Wire:
        """For sums and squares, which 16-bit floats cannot hold."""
        is_short = self.is_float and self.dtype.itemsize < 4
        return self.cast(FLOAT32) if is_short else self.widened()

    def where(self, chosen: Any, otherwise: Any) -> Wire:
        """Called on the condition. At least one of the choices is a wire."""
        model = chosen if isinstance(chosen, Wire) else otherwise
        return self.several("Where", [model.dtype], model.like(chosen), model.like(otherwise))[0]

    def equals(self, other: Any) -> Wire:
        return self.apply("Equal", other)

    @property
    def first(self) -> Wire:
        """The first input of the operator that made it."""
        assert self.source.inputs[0] is not None
        return self.source.inputs[0]

    def __add__(self, other: Any) -> Wire:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Wire:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Wire:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Wire:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Wire:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Wire:
        return self.like(other) / self

    def __matmul__(self, other: Wire) -> Wire:
        return self.apply("MatMul", other)

    def __neg__(self) -> Wire:
        return self.apply("Neg")

    def __abs__(self) -> Wire:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> Wire:
        return self.apply("Less", other)

    def __gt__(self, other: Any) -> Wire:
        return self.apply("Greater", other)

    def __and__(self, other: Wire) -> Wire:
        return self.apply("And", other)

    def __or__(self, other: Wire) -> Wire:
        return self.apply("Or", other)

    def __xor__(self, other: Wire) -> Wire:
        return self.apply("Xor", other)

    def __invert__(self) -> Wire:
        return self.apply("Not")


def concat(parts: Sequence[Wire], dim: int) -> Wire:
    first, *rest = parts
    shape = [*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :]]
    return first.apply("Concat", *rest, axis=dim).shaped(shape) if rest else first


class Program:
    """Operators, each after those whose outputs it takes."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.operators: list[Operator] = []
        self.inputs: list[Wire] = []
        self.outputs: list[Wire] = []
        self.origin = Origin()  # of the operators that are being added

    def add(
        self,
        kind: str,
        inputs: list[Wire | None],
        dtypes: Sequence[DType],
        attributes: dict[str, Any],
    ) -> list[Wire]:
        made = Operator(kind, inputs, attributes, self.origin)
        made.outputs = [Wire(self, made, dtype) for dtype in dtypes]
        self.operators.append(made)
        return made.outputs

    def input(self, name: str, dtype: DType, shape: Shape) -> Wire:
        (wire,) = self.add(INPUT, [], [dtype], {})
        wire.name = name
        self.inputs.append(wire)
        return wire.shaped(shape)

    def constant(self, array: Array, name: str = "") -> Wire:
        (wire,) = self.add(CONSTANT, [], [array.dtype], {})
        wire.array, wire.name = array, name
        return wire.shaped(array.shape)

    def full(self, shape: Shape, value: float, dtype: DType) -> Wire:
        return self.constant(np.array(value, dtype)).expand(shape)

    def arange(self, end: int) -> Wire:
        return self.constant(np.array(0, INT64)).apply("Range", end, 1).shaped([end])

    def failure(self, reason: str, dtype: DType) -> Wire:
        """Stands for a tensor that ONNX cannot compute."""
        return self.add(FAILURE, [], [dtype], {"reason": reason})[0]

    def prune(self) -> None:
        """Drops what no output depends on. Raises if a failure is left."""
        needed = {wire.source for wire in (*self.inputs, *self.outputs)}
        for each in reversed(self.operators):
            if each in needed:
                needed.update(wire.source for wire in each.inputs if wire)
        self.operators = [each for each in self.operators if each in needed]
        for each in self.operators:
            if each.kind == FAILURE:
                raise each.origin.error(each.attributes["reason"])
