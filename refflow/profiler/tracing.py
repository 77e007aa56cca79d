"""Shows each primitive as it runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TextIO

from refflow.autograd.engine import running_node
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.profiler.recording import computer_of


class Traced(NamedTuple):
    """One run of a primitive."""

    primitive: str
    operands: tuple[TensorMeta, ...]
    results: tuple[TensorMeta, ...]
    backend: str  # The backend that computed it.
    node: str | None  # The backward node that it is part of, or None in a forward pass.

    def __str__(self) -> str:
        operands, results = (", ".join(map(describe, x)) for x in (self.operands, self.results))
        who = self.backend if self.node is None else f"{self.backend}, in {self.node}"
        return f"{self.primitive}({operands}) -> {results}  [{who}]"


def describe(meta: TensorMeta) -> str:
    return f"{meta.dtype.name}[{','.join(map(str, meta.shape))}]"


@contextmanager
def trace(file: TextIO | None = None, *, quiet: bool = False) -> Iterator[list[Traced]]:
    """Prints a line before each primitive that this thread runs, and yields the list of them.

    Views compute nothing, so they do not appear.
    """
    seen: list[Traced] = []

    def show(launch: Launch, tensors: Sequence[Tensor]) -> None:
        call, node = launch.call, running_node()
        within = None if node is None else node.name()
        name, backend = call.primitive.name, computer_of(launch)
        seen.append(Traced(name, tuple(call.inputs), call.results, backend, within))
        if not quiet:
            print(seen[-1], file=file)
        launch.run(tensors)

    with kernel_mode(show):
        yield seen
