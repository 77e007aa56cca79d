"""A list of ONNX operators as plain objects, and the `Var`s with which rules write formulas."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.onnx.errors import Origin
from refflow.onnx.size_lowering import SizeLowering
from refflow.onnx.sizes.expressions import is_at_least, is_symbol, maximum, minimum

DType = np.dtype[Any]

BOOL, INT32, INT64 = np.dtype(np.bool_), np.dtype(np.int32), np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
TO_THE_END = 2**63 - 1  # A slice with this end takes all that remains.

INPUT, CONSTANT, FAILURE = "input", "constant", "failure"
"""The kinds of `Node` that are not ONNX's."""

_PREDICATES = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Var | None]
    attributes: dict[str, Any]
    origin: Origin
    outputs: list[Var] = field(default_factory=list)
    name: str = ""  # The node's name in the file, if it matters.


@dataclass(eq=False)
class Var:
    """A tensor of the program. Arithmetic on it adds operators, as does `apply`."""

    program: Program
    source: Node
    dtype: DType
    _shape: Shape | None = None
    array: Array | None = None  # The values of a constant.
    name: str = ""  # The name of an input or a parameter.
    known: Array | None = None  # Its values, if they are few and are the same in every run.
    notes: dict[str, Any] = field(default_factory=dict)  # Hints for later rules.

    @property
    def shape(self) -> Shape:
        """The symbolic shape. It is known for a primitive's operands, and after most methods."""
        assert self._shape is not None, f"nobody has stated the shape of this {self.source.kind}"
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "biu"

    def shaped(self, shape: Iterable[int]) -> Var:
        self._shape = tuple(shape)
        return self

    def apply(self, kind: str, *others: Any, **attributes: Any) -> Var:
        """Numbers among the other inputs take this dtype, and sequences of ints are int64."""
        dtype = BOOL if kind in _PREDICATES else self.dtype
        return self.several(kind, [dtype], *others, **attributes)[0]

    def several(
        self, kind: str, dtypes: Sequence[DType], *others: Any, **attributes: Any
    ) -> list[Var]:
        inputs = [None if each is None else self.like(each) for each in others]
        return self.program.add(kind, [self, *inputs], dtypes, attributes)

    def like(self, other: Any) -> Var:
        if isinstance(other, Var):
            return other
        if isinstance(other, Sequence):
            return self.program.sizes.vector(other)
        return self.program.full((), other, self.dtype)

    def cast(self, dtype: DType) -> Var:
        if dtype == self.dtype:
            return self
        (made,) = self.several("Cast", [dtype], to=dtype)
        made._shape, made.known = self._shape, self.known
        return made

    def reshape(self, shape: Iterable[int]) -> Var:
        shape, x = tuple(shape), self
        if 0 in shape:  # `Reshape` would read a 0 as the input's size.
            return self.program.full(shape, 0, self.dtype)
        if shape != x._shape and x.source.kind == "Reshape":
            x = x.first
        if shape == x._shape:
            return x
        # In `Reshape`, 0 stands for the input's size and -1 for what remains. That spares the file
        # from computing those sizes, but -1 is ambiguous beside a size that can be 0.
        own = (*(x._shape or ()), *[None] * len(shape))
        sizes = [0 if is_symbol(n) and n == old else n for n, old in zip(shape, own, strict=False)]
        options = {}
        if all(is_at_least(size, 1) for size in shape) or self.program.opset < 14:
            if others := [dim for dim, size in enumerate(sizes) if is_symbol(size)]:
                rest = [size for dim, size in enumerate(shape) if dim != others[-1]]
                sizes[others[-1]] = (
                    -1 if all(is_at_least(n, 1) for n in rest) else sizes[others[-1]]
                )
        elif any(map(is_symbol, sizes)):
            sizes, options = list(shape), {"allowzero": 1}
        return x.apply("Reshape", sizes, **options).shaped(shape)

    def transpose(self, order: Iterable[int]) -> Var:
        order, x = list(order), self
        shape = [x.shape[dim] for dim in order]
        if x.source.kind == "Transpose":
            order, x = [x.source.attributes["perm"][dim] for dim in order], x.first
        return x if order == sorted(order) else x.apply("Transpose", perm=order).shaped(shape)

    def movedim(self, sources: Iterable[int], start: int) -> Var:
        """Moves those dims side by side, from position `start` on."""
        moved = list(sources)
        rest = [dim for dim in range(self.ndim) if dim not in moved]
        return self.transpose([*rest[:start], *moved, *rest[start:]])

    @property
    def mT(self) -> Var:
        return self.movedim([self.ndim - 1], self.ndim - 2)

    def expand(self, shape: Iterable[int]) -> Var:
        shape = tuple(shape)
        if shape == self._shape:
            return self
        # A 1 keeps a size, which the file then need not compute.
        own = (None,) * (len(shape) - len(self._shape or ())) + (self._shape or ())
        sizes = [1 if size == old else size for size, old in zip(shape, own, strict=True)]
        return self.apply("Expand", sizes).shaped(shape)

    def slice(self, parts: dict[int, slice], shape: Sequence[int] | None = None) -> Var:
        """Applies a forward slice along some dims. The result's `shape` may be known already."""
        lengths = {dim: resolve_slice(part, self.shape[dim])[1] for dim, part in parts.items()}
        shape = shape or [lengths.get(dim, size) for dim, size in enumerate(self.shape)]
        parts = {dim: part for dim, part in parts.items() if lengths[dim] != self.shape[dim]}
        if not parts:
            return self
        starts = [0 if part.start is None else part.start for part in parts.values()]
        ends = [TO_THE_END if part.stop is None else part.stop for part in parts.values()]
        steps = [1 if part.step is None else part.step for part in parts.values()]
        return self.apply("Slice", starts, ends, list(parts), steps).shaped(shape)

    def pad(self, before: Sequence[int], after: Sequence[int], value: Any = 0) -> Var:
        if all(width == 0 for width in (*before, *after)):
            return self
        shape = map(sum, zip(before, self.shape, after, strict=True))
        padded = self.widened().apply("Pad", [*before, *after], self.like(value).widened())
        return padded.shaped(shape).cast(self.dtype)

    def reduce(self, kind: str, dims: Sequence[int], keep: bool = True) -> Var:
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

    def widened(self) -> Var:
        """Runtimes have few kernels for bools and short integers, so those compute in int32."""
        return self.cast(INT32) if not self.is_float and self.dtype.itemsize < 4 else self

    def at_least_32_bits(self) -> Var:
        """Widens 16-bit floats, which cannot hold sums and squares."""
        is_short = self.is_float and self.dtype.itemsize < 4
        return self.cast(FLOAT32) if is_short else self.widened()

    def where(self, chosen: Any, otherwise: Any) -> Var:
        """Selects elements by this condition. At least one of the choices must be a variable."""
        model = chosen if isinstance(chosen, Var) else otherwise
        return self.several("Where", [model.dtype], model.like(chosen), model.like(otherwise))[0]

    def equals(self, other: Any) -> Var:
        return self.apply("Equal", other)

    @property
    def first(self) -> Var:
        """The first input of the operator that made it."""
        assert self.source.inputs[0] is not None
        return self.source.inputs[0]

    def __add__(self, other: Any) -> Var:
        return self.apply("Add", other)

    def __sub__(self, other: Any) -> Var:
        return self.apply("Sub", other)

    def __rsub__(self, other: float) -> Var:
        return self.like(other) - self

    def __mul__(self, other: Any) -> Var:
        return self.apply("Mul", other)

    def __truediv__(self, other: Any) -> Var:
        return self.apply("Div", other)

    def __rtruediv__(self, other: float) -> Var:
        return self.like(other) / self

    def __matmul__(self, other: Var) -> Var:
        return self.apply("MatMul", other)

    def __neg__(self) -> Var:
        return self.apply("Neg")

    def __abs__(self) -> Var:
        return self.apply("Abs")

    def __lt__(self, other: Any) -> Var:
        return self.apply("Less", other)

    def __gt__(self, other: Any) -> Var:
        return self.apply("Greater", other)

    def __and__(self, other: Var) -> Var:
        return self.apply("And", other)

    def __or__(self, other: Var) -> Var:
        return self.apply("Or", other)

    def __xor__(self, other: Var) -> Var:
        return self.apply("Xor", other)

    def __invert__(self) -> Var:
        return self.apply("Not")


def resolve_slice(part: slice, size: int) -> tuple[int, int]:
    """Returns the start and the length of a forward slice, clamped to a size as Python does."""

    def clamped(bound: Any, default: int) -> Any:
        if bound is None or is_at_least(bound, 0):
            return default if bound is None else minimum(bound, size)
        if is_at_least(-bound, 1):
            return maximum(bound + size, 0)
        is_negative = minimum(maximum(-bound, 0), 1)
        return minimum(maximum(bound + is_negative * size, 0), size)

    start, stop = clamped(part.start, 0), clamped(part.stop, size)
    step = 1 if part.step is None else part.step
    return start, (maximum(stop - start, 0) + step - 1) // step


def broadcast(*shapes: Shape) -> Shape:
    """Returns the broadcast of shapes that an op has already checked."""
    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in columns)[::-1]


def inverse_order(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def concat(parts: Sequence[Var], dim: int) -> Var:
    first, *rest = parts
    shape = [*first.shape[:dim], sum(part.shape[dim] for part in parts), *first.shape[dim + 1 :]]
    return first.apply("Concat", *rest, axis=dim).shaped(shape) if rest else first


class Program:
    """A list of operators, in which each comes after those whose outputs it takes."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[Node] = []
        self.inputs: list[Var] = []
        self.outputs: list[Var] = []
        self.origin = Origin()  # New nodes get this origin.
        self.sizes = SizeLowering(self)

    def add(
        self,
        kind: str,
        inputs: list[Var | None],
        dtypes: Sequence[DType],
        attributes: dict[str, Any],
    ) -> list[Var]:
        made = Node(kind, inputs, attributes, self.origin)
        made.outputs = [Var(self, made, dtype) for dtype in dtypes]
        self.nodes.append(made)
        return made.outputs

    def input(self, name: str, dtype: DType, shape: Shape) -> Var:
        (var,) = self.add(INPUT, [], [dtype], {})
        var.name = name
        self.inputs.append(var)
        return var.shaped(shape)

    def constant(self, array: Array, name: str = "") -> Var:
        (var,) = self.add(CONSTANT, [], [array.dtype], {})
        var.array, var.name = array, name
        return var.shaped(array.shape)

    def full(self, shape: Shape, value: float, dtype: DType) -> Var:
        if is_symbol(value):
            return self.sizes.scalar(value, dtype).expand(shape)  # type: ignore[arg-type]
        with np.errstate(over="ignore"):
            return self.constant(np.array(value, dtype)).expand(shape)

    def arange(self, end: int) -> Var:
        return self.constant(np.array(0, INT64)).apply("Range", end, 1).shaped([end])

    def failure(self, reason: str, dtype: DType, operands: Sequence[Var] = ()) -> Var:
        """Stands for a tensor that ONNX cannot compute. An operand's failure is reported first."""
        return self.add(FAILURE, list(operands), [dtype], {"reason": reason})[0]

    def prune(self) -> None:
        """Drops what no output depends on. Raises if a failure is left."""
        needed = {var.source for var in (*self.inputs, *self.outputs)}
        for each in reversed(self.nodes):
            if each in needed:
                needed.update(var.source for var in each.inputs if var)
        self.nodes = [each for each in self.nodes if each in needed]
        for each in self.nodes:
            if each.kind == FAILURE:
                raise each.origin.error(each.attributes["reason"])
