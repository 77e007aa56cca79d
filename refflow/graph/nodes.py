"""A graph: a list of primitives, each with the memory that it reads and writes.

Views need no node. A tensor is a buffer, an offset and a layout, so a view is only another way to
name a buffer, and a write through one is a node whose result lies in a buffer that exists already.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from refflow.core.dispatch.backend import Backend
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import dtypes
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Storage, storage_of


@dataclass(eq=False, slots=True)
class Buffer:
    """A storage of the captured code. It gets its memory in each replay, unless it is constant."""

    nbytes: int
    device: device
    constant: Storage | None = None

    @property
    def as_bytes(self) -> Value:
        return Value(self, 0, dense([self.nbytes], dtypes.uint8, self.device))


class Value(NamedTuple):
    """A tensor of the captured code."""

    buffer: Buffer
    offset: int  # in bytes. In an input, from the first element of the tensor that is given
    meta: TensorMeta

    @staticmethod
    def new(meta: TensorMeta) -> Value:
        return Value(Buffer(meta.nbytes, meta.device), 0, meta)

    @staticmethod
    def zeros(shape: Sequence[int], like: TensorMeta) -> Value:
        """A constant."""
        size = like.dtype.itemsize
        zero = Buffer(size, like.device, storage_of(bytes(size)))
        return Value(zero, 0, like.restrided(shape, [0] * len(shape)))

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Value:
        offset = self.offset + shift * self.meta.dtype.itemsize
        return Value(self.buffer, offset, self.meta.restrided(shape, strides))

    @property
    def is_whole(self) -> bool:
        """Whether it is all of its buffer."""
        meta = self.meta
        return not self.offset and meta.nbytes == self.buffer.nbytes and meta.is_dense


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One call of a primitive. The operands come flat, as a kernel takes them."""

    call: Call
    backend: Backend
    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    line: str = ""  # of the user's code, as "file:number"

    @property
    def primitive(self) -> Primitive:
        return self.call.primitive

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.results, *self.operands

    @property
    def writes(self) -> list[Value]:
        return [*self.results, *(self.operands[at] for at in self.call.mutated)]

    @property
    def is_pure(self) -> bool:
        """Whether it depends on its operands alone, and changes nothing but its results."""
        return not self.call.mutated and self.primitive.effect is None

    @property
    def arguments(self) -> dict[str, Any]:
        """The operands by name, each a value, a list of values or None."""
        return dict(zip(self.primitive.operands, self.call.group(self.operands), strict=True))

    @property
    def has_kernel(self) -> bool:
        """Whether its backend computes it, and not the reference."""
        return not self.call.is_empty and self.backend.find(self.call) is not None

    def beside(
        self, primitive: Primitive, results: Sequence[Value], *operands: Any, **attributes: Any
    ) -> Node:
        """A node for a pass to put in this one's place, or next to it."""
        flat = tuple(_flat(operands))
        call = Call(primitive, _metas(results), _metas(operands), attributes)
        return Node(call, self.backend, tuple(results), flat, self.line)

    def on(self, values: Sequence[Value]) -> Node:
        """The same primitive on other results and operands, whose layouts may differ."""
        results, operands = tuple(values[: len(self.results)]), tuple(values[len(self.results) :])
        if _metas(values) == self.call.metas:
            return replace(self, results=results, operands=operands)
        grouped = self.call.group(operands)
        return self.beside(self.primitive, results, *grouped, **self.call.attributes)


def _flat(operands: Iterable[Any]) -> Iterator[Value]:
    for each in operands:
        yield from [each] if isinstance(each, Value) else each or ()


def _metas(operands: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        each.meta if isinstance(each, Value) else None if each is None else _metas(each)
        for each in operands
    )


@dataclass(frozen=True)
class Graph:
    """A replay is given a tensor for each input, and returns a new storage for each output."""

    nodes: list[Node]
    inputs: list[Buffer]
    outputs: list[Buffer]
    steady: set[Buffer] = field(default_factory=set)  # the inputs that seldom change: weights
    prelude: list[Node] = field(default_factory=list)  # runs first, if a steady input has changed

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return replace(self, nodes=list(nodes))

    def replacing(self, changes: Mapping[int, Sequence[Node]]) -> Graph:
        """With other nodes, or none, in place of those at some positions."""
        return self.with_nodes(
            x for at, old in enumerate(self.nodes) for x in changes.get(at, [old])
        )

    def __str__(self) -> str:
        names = {buffer: f"in{at}" for at, buffer in enumerate(self.inputs)}
        names |= {buffer: f"out{at}" for at, buffer in enumerate(self.outputs)}
        given = len(names)

        def show(value: Any) -> str:
            if not isinstance(value, Value):
                return "None" if value is None else f"[{', '.join(map(show, value))}]"
            letter = "t" if value.buffer.constant is None else "c"
            name = names.setdefault(value.buffer, f"{letter}{len(names) - given}")
            meta = value.meta
            text = f"{name}+{value.offset // meta.dtype.itemsize}" if value.offset else name
            strides = "" if meta.is_contiguous else f"@{list(meta.strides)}"
            return f"{text}:{meta.dtype.name}{list(meta.shape)}{strides}".replace(" ", "")

        def line(node: Node) -> str:
            results = ", ".join(map(show, node.results))
            attributes = [f"{name}={each}" for name, each in node.call.attributes.items()]
            arguments = ", ".join([*map(show, node.arguments.values()), *attributes])
            return f"{results} = {node.primitive.name}({arguments})"

        return "\n".join([*(f"once: {line(x)}" for x in self.prelude), *map(line, self.nodes)])
