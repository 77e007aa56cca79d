"""A graph is a list of primitive calls, each with the memory that it reads and writes.

Views need no node. A tensor is a buffer, an offset and a `TensorMeta`, so a view is only another
way to name a buffer. An in-place op is a node whose result lies in a buffer that exists already.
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
    """Stands for a storage. Unless it is constant, it gets its memory each time the graph runs."""

    nbytes: int
    device: device
    constant: Storage | None = None

    @property
    def as_bytes(self) -> Value:
        return Value(self, 0, dense([self.nbytes], dtypes.uint8, self.device))


class Value(NamedTuple):
    """Stands for a tensor."""

    buffer: Buffer
    offset: int  # It counts bytes.
    meta: TensorMeta

    @staticmethod
    def new(meta: TensorMeta) -> Value:
        """Returns a value that fills a new buffer."""
        return Value(Buffer(meta.nbytes, meta.device), 0, meta)

    @staticmethod
    def zeros(shape: Sequence[int], like: TensorMeta) -> Value:
        """Returns a constant zero that is expanded to `shape`."""
        size = like.dtype.itemsize
        zero = Buffer(size, like.device, storage_of(bytes(size)))
        return Value(zero, 0, like.restrided(shape, [0] * len(shape)))

    def restrided(self, shape: Sequence[int], strides: Sequence[int], shift: int = 0) -> Value:
        """Returns a view that starts `shift` elements further on."""
        offset = self.offset + shift * self.meta.dtype.itemsize
        return Value(self.buffer, offset, self.meta.restrided(shape, strides))

    @property
    def is_number(self) -> bool:
        """Whether it is a single constant number, which may be expanded."""
        return self.buffer.constant is not None and self.meta.nbytes == self.meta.itemsize

    @property
    def is_whole(self) -> bool:
        """Whether it covers each byte of its buffer exactly once."""
        meta = self.meta
        return not self.offset and meta.nbytes == self.buffer.nbytes and meta.is_dense


@dataclass(frozen=True, eq=False, slots=True)
class Node:
    """One call of a primitive. Its operands are flat, as a kernel takes them."""

    call: Call
    backend: Backend
    results: tuple[Value, ...]
    operands: tuple[Value, ...]
    line: str = ""  # The line of the user's code, if it is known.

    @property
    def primitive(self) -> Primitive:
        return self.call.primitive

    @property
    def values(self) -> tuple[Value, ...]:
        return *self.results, *self.operands

    @property
    def writes(self) -> list[Value]:
        """The results, and then the operands that the primitive mutates."""
        return [*self.results, *(self.operands[at] for at in self.call.mutated)]

    @property
    def is_pure(self) -> bool:
        """Whether it depends only on its operands, and changes only its results."""
        return not self.call.mutated and self.primitive.effect is None

    @property
    def arguments(self) -> dict[str, Any]:
        """The operands by name. Each is a value, a list of values or None."""
        return dict(zip(self.primitive.operands, self.call.group(self.operands), strict=True))

    @property
    def has_kernel(self) -> bool:
        """Whether its backend has a kernel for it, so that the reference is not needed."""
        return not self.call.is_empty and self.backend.find(self.call) is not None

    def derive(
        self, primitive: Primitive, results: Sequence[Value], *operands: Any, **attributes: Any
    ) -> Node:
        """Returns a new node with this one's backend and line, for a pass to insert."""
        call = Call(primitive, _metas(results), _metas(operands), attributes)
        return Node(call, self.backend, tuple(results), tuple(_flatten(operands)), self.line)

    def with_values(self, values: Sequence[Value]) -> Node:
        """Returns the same primitive on other results and operands, whose strides may differ."""
        results, operands = tuple(values[: len(self.results)]), tuple(values[len(self.results) :])
        if _metas(values) == self.call.metas:
            return Node(self.call, self.backend, results, operands, self.line)
        grouped = self.call.group(operands)
        return self.derive(self.primitive, results, *grouped, **self.call.attributes)


def _flatten(operands: Iterable[Any]) -> Iterator[Value]:
    for each in operands:
        yield from [each] if isinstance(each, Value) else each or ()


def _metas(operands: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        each.meta if isinstance(each, Value) else None if each is None else _metas(each)
        for each in operands
    )


@dataclass(frozen=True)
class Graph:
    """A run takes a tensor for each input, and returns a new storage for each output."""

    nodes: list[Node]
    inputs: list[Buffer]
    outputs: list[Buffer]
    weights: set[Buffer] = field(default_factory=set)  # The inputs that are not expected to change.
    prelude: list[Node] = field(default_factory=list)  # It runs again only when a weight changes.

    def with_nodes(self, nodes: Iterable[Node]) -> Graph:
        return replace(self, nodes=list(nodes))

    def replacing(self, changes: Mapping[int, Sequence[Node]]) -> Graph:
        """Replaces the node at each given position by any number of others."""
        return self.with_nodes(
            new for at, old in enumerate(self.nodes) for new in changes.get(at, [old])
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
