"""A capture made ready to stand in for its function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import getitem
from typing import Any

from refflow.core import history
from refflow.core.tensor import Tensor
from refflow.graph import guards
from refflow.graph.backward import CompiledBackward
from refflow.graph.capture import Capture
from refflow.graph.nodes import Buffer, Graph, Value
from refflow.graph.replay import Program
from refflow.graph.results import results_of, tensors_of
from refflow.graph.trees import rebuild


class Replay:
    """It keeps none of the captured call's arguments or results."""

    def __init__(self, capture: Capture, build: Callable[[Graph], Program]) -> None:
        around, self.build = capture.around, build
        self.state = guards.StateGuard(around.fixed, around.sizes, around.contents)
        self.holders = [place.holder for place in around.tensors]
        self.keys = [place.key for place in around.tensors]
        self.guard, self.conditions = capture.guard, capture.conditions
        self.lack_grads = capture.lack_grads if capture.uses_grads else None
        self.guard_with_grads = capture.guard_with_grads
        self.offsets = capture.offsets if capture.uses_offsets else None

        # Without its gradients, the call has only the first of the captured tensors.
        tensors = capture.tensors if capture.uses_grads else capture.distinct
        self.count, self.absent = len(tensors), [None] * (len(capture.tensors) - len(tensors))
        buffers = [capture.value(x).buffer for x in tensors]
        owners = {buffer: at for at, buffer in reversed(list(enumerate(buffers)))}
        self.backward, graph = capture.backward, capture.graph
        kept = self.backward.kept if self.backward else []
        used = {value.buffer for node in graph.nodes for value in node.values}
        used |= {*kept, *(value.buffer for value in capture.values)}
        inputs, outputs = [each for each in graph.inputs if each in used], list[Buffer]()
        self.inputs = [owners[each] for each in inputs]
        self.results = results_of(capture.values, inputs, outputs)
        self.kept = results_of(
            [Value(each, 0, each.as_bytes.layout) for each in kept], inputs, outputs
        )
        written = {value.buffer for node in graph.nodes for value in node.writes}
        self.written = [owners[each] for each in inputs if each in written]
        reached = range(len(capture.distinct)) if capture.ran_backward else ()
        self.leaves = [at for at in reached if buffers[at] in used]

        self.versions, self.places, self.tree = capture.versions, capture.places, capture.tree
        self.new_grads, self.effects, self.tail = capture.new_grads, capture.effects, capture.tail
        self.recorded, self.freed = capture.recorded, capture.freed
        self.program = build(replace(graph, inputs=inputs, outputs=outputs))

    def tensors_for(self, given: list[Tensor]) -> list[Tensor] | None:
        """The tensors that a call with these arguments works on, if this replay is right for it."""
        try:
            if not self.state.holds():
                return None
            found = self.guard.distinct(given + list(map(getitem, self.holders, self.keys)))
        except (LookupError, AttributeError, ValueError, TypeError):  # a place is gone
            return None
        if found is None or (self.offsets and [x._offset for x in found] != self.offsets):
            return None
        if self.lack_grads is not None:
            found, lack_grads = guards.with_grads(found)
            if lack_grads != self.lack_grads or self.guard_with_grads.distinct(found) is None:
                return None
        for at in self.leaves:
            if not guards.ends_backward(found[at]):
                return None
        for at in self.written:
            if found[at]._storage.read_only:
                return None
        return found if all(holds() for holds in self.conditions) else None

    def __call__(self, tensors: list[Tensor]) -> Any:
        inputs = [tensors[at] for at in self.inputs]
        try:
            storages = self.program(inputs)
        finally:
            for at in self.written:
                tensors[at]._storage.writes += 1
            for at, steps in self.versions:
                tensors[at]._counter.version += steps
        new = tensors_of(self.results, inputs, storages)
        if self.recorded or self.freed:
            self._give_history(new, tensors, inputs, tensors_of(self.kept, inputs, storages))
        everything: list[Any] = [*tensors, *self.absent, *new]
        made = map(everything.__getitem__, self.places)
        for at, tree in self.new_grads:
            tensors[at]._grad = rebuild(tree, made)
        for holder, key, tree in self.effects:
            if key is None and type(holder) is list:
                holder += rebuild(tree, made)
            else:
                holder[key] = rebuild(tree, made)
        returned = rebuild(self.tree, made)
        for callback in self.tail:
            callback.function()
        return returned

    def _give_history(
        self, new: list[Tensor], tensors: list[Tensor], inputs: list[Tensor], kept: list[Tensor]
    ) -> None:
        if self.freed:
            spent = CompiledBackward(None, self.build, (), ()), 0
            for at in self.freed:
                new[at]._attach(spent)
        if self.recorded:
            node = CompiledBackward(self.backward, self.build, tensors, kept)
            for output, at in enumerate(self.recorded):
                x, result = new[at], self.results[at]
                x._attach((node, output))
                if not result.is_new:  # a write to it would have to reach the input's history
                    source = inputs[result.position]
                    x._base = source if source._base is None else source._base
                    x._restriction, x._edge_version = history.CUSTOM, x._version
