"""Traces a function of tensors and modules once, and replays it for as long as the trace holds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from itertools import chain
from typing import Any

from refflow.core.dispatch.queues import before_host_access, bypassed, open_queues, opened
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.base import wrap
from refflow.core.trees import tree_flatten
from refflow.graph.ir import Buffer, Graph, Value
from refflow.graph.runtime.prelude import build_program, has_counted_writes
from refflow.graph.static.recorder import Recorder
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter

_IMMUTABLE = type(None), bool, int, float, complex, str, bytes, Enum, dtypes.dtype, devices.device


class ModuleState:
    """The tensors that some modules and optimizers have now, and a quick test for a change."""

    def __init__(self, roots: Iterable[Module], parameters: Iterable[Tensor]) -> None:
        self.modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
        tables: list[Any] = [(x._parameters, x._buffers, x._modules) for x in self.modules]
        self._views = [table.values() for table in chain.from_iterable(tables)]
        self._members = list(chain.from_iterable(self._views))  # This keeps their ids in use.
        self._ids = list(map(id, self._members))
        self.attributes = [
            (vars(module), name, value)
            for module in self.modules
            for name, value in vars(module).items()
            if isinstance(value, Tensor)
        ]
        registered = [x for x in self._members if isinstance(x, Tensor)]
        found = [*parameters, *registered, *(value for _, _, value in self.attributes)]
        self.tensors: list[Tensor] = list({id(x): x for x in found}.values())

    def is_current(self) -> bool:
        """Whether no parameter, buffer, submodule or tensor attribute has been replaced."""
        for table, name, value in self.attributes:
            if table.get(name) is not value:
                return False
        return list(map(id, chain.from_iterable(self._views))) == self._ids

    def ignore_attributes(self, unused: Callable[[Tensor], bool]) -> None:
        self.attributes = [each for each in self.attributes if not unused(each[2])]


def form_of(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Returns the guards of a trace: its tensors' metadata, `requires_grad` and aliasing."""
    storages = [x._storage for x in tensors]
    sharing = None
    if len(set(storages)) < len(storages):
        firsts = [storages.index(storage) for storage in storages]
        pairs = zip(firsts, tensors, strict=True)
        sharing = [(first, x._offset - tensors[first]._offset) for first, x in pairs]
    return [x._desc for x in tensors], [x.requires_grad for x in tensors], sharing


class Trace:
    """One run of `function(*leaves)`, whose result is in `returned`.

    Unless there is an `obstacle`, `replay` can then repeat its kernels on other tensors. The
    gradients that the function leaves on `parameters` count as its results too.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        leaves: Sequence[Any],
        state: ModuleState,
        parameters: Sequence[Tensor],
    ) -> None:
        arguments = [x for x in leaves if isinstance(x, Tensor)]
        tensors = [*arguments, *state.tensors]
        self.state, self.form, memory = state, form_of(tensors), _memory_of(tensors)
        recorder = Recorder(tensors)
        with opened(recorder):
            self.returned = function(*leaves)

        results, self._structure = tree_flatten(self.returned)
        self._trained = [x for x in parameters if x._grad is not None]
        results += [x._grad for x in self._trained]
        for each in (*leaves, *results):
            if not _is_plain(each):
                recorder.note_side_effect(f"takes or returns a {type(each).__name__}")
        values = {
            at: recorder.writable_value_of(x)
            for at, x in enumerate(results)
            if isinstance(x, Tensor) and not recorder.obstacle
        }
        used = {x.buffer for node in recorder.nodes for x in node.values}
        used.update(value.buffer for value in values.values())
        state.ignore_attributes(lambda x: recorder.buffer_of(x._storage) not in used)
        self.obstacle = recorder.obstacle
        self.has_changed_state = not (
            state.is_current() and form_of(tensors) == self.form and _memory_of(tensors) == memory
        )
        if not self.obstacle and not self.has_changed_state:
            self._results = [None if at in values else x for at, x in enumerate(results)]
            self._others = recorder.sources[len(tensors) :]
            self._build(recorder, used, values, len(arguments))

    def _build(
        self, recorder: Recorder, used: set[Buffer], results: dict[int, Value], first_weight: int
    ) -> None:
        """Builds the program. `results` has each returned tensor's value, by its position."""
        inputs = {buffer: at for buffer, at in recorder.inputs.items() if buffer in used}
        outputs = list(dict.fromkeys(x.buffer for x in results.values() if x.buffer not in inputs))
        weights = {
            buffer
            for buffer, at in inputs.items()
            if at >= first_weight and has_counted_writes(recorder.sources[at]._storage)
        }
        graph = Graph(recorder.nodes, list(inputs), outputs, set() if self._trained else weights)
        with bypassed():
            self.program = build_program(graph)
        self._sources = list(inputs.values())
        slots = {buffer: at for at, buffer in enumerate([*outputs, *inputs])}
        self._places = [(at, slots[x.buffer], x.offset, x.meta) for at, x in results.items()]

    def replay(self, tensors: list[Tensor]) -> Any:
        """Takes the arguments' tensors and then the state's, which must have the same `form`."""
        tensors = tensors + self._others
        inputs = [tensors[at] for at in self._sources]
        if open_queues:
            for tensor in inputs:
                before_host_access(tensor._storage)
            with bypassed():
                storages = self.program.run(inputs)
        else:
            storages = self.program.run(inputs)
        for at in self.program.written_inputs:
            inputs[at]._counter.version += 1

        results, count, counters = self._results.copy(), len(storages), dict[int, Any]()
        for at, slot, offset, meta in self._places:
            if slot < count:
                result = results[at] = wrap(storages[slot], offset, meta, counters.get(slot))
                counters[slot] = result._counter
            else:
                base = inputs[slot - count]
                results[at] = wrap(base._storage, base._offset + offset, meta, base._counter)
        first_grad = len(results) - len(self._trained)
        for parameter, grad in zip(self._trained, results[first_grad:], strict=True):
            parameter._grad = grad
        if self._structure.type is None:
            return results[0]
        return self._structure.unflatten(results[:first_grad])


def _memory_of(tensors: Sequence[Tensor]) -> list[tuple[object, int]]:
    return [(x._storage, x._offset) for x in tensors]


def _is_plain(leaf: Any) -> bool:
    """Whether a leaf is immutable, or is a tensor that consists only of memory and metadata."""
    if isinstance(leaf, Tensor):
        return type(leaf) in (Tensor, Parameter) and not leaf.is_meta
    return isinstance(leaf, _IMMUTABLE)
