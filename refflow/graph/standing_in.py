"""A capture made ready to stand in for its function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from operator import getitem
from typing import Any

from refflow.core.tensor import Tensor
from refflow.graph import guards
from refflow.graph.backward import CompiledBackward
from refflow.graph.capture import Capture
from refflow.graph.effects import refill
from refflow.graph.nodes import Buffer, Graph, Value
from refflow.graph.places import MISSING
from refflow.graph.replay import Program
from refflow.graph.results import results_of, tensors_of
from refflow.graph.trees import containers_in, rebuild

NOT_DONE = object()
"""A kernel raised before anything was changed. The function itself knows what is to follow."""


class Replay:
    """It keeps none of the captured call's arguments or results."""

    def __init__(self, capture: Capture, build: Callable[[Graph], Program]) -> None:
        around, self.build = capture.around, build
        self.state = guards.StateGuard(around)
        self.holders = [place.holder for place in around.tensors]
        self.keys = [place.key for place in around.tensors]
        self.guard, self.conditions = capture.guard, capture.conditions
        self.lack_grads = capture.lack_grads if capture.uses_grads else None
        self.guard_with_grads = capture.guard_with_grads
        self.offsets = capture.offsets if capture.uses_offsets else None
        self.lineage = capture.lineage if capture.uses_lineage else None

        # Without its gradients, the call has only the first of the captured tensors.
        tensors = capture.tensors if capture.uses_grads else capture.distinct
        self.count, self.absent = len(tensors), [None] * (len(capture.tensors) - len(tensors))
        buffers = capture.buffers[: len(tensors)]
        owners = {buffer: at for at, buffer in reversed(list(enumerate(buffers)))}
        self.backward, graph = capture.backward, capture.graph
        kept = self.backward.kept if self.backward else []
        used = {value.buffer for node in graph.nodes for value in node.values}
        used |= {*kept, *(value.buffer for value in capture.values)}
        inputs, outputs = [each for each in graph.inputs if each in used], list[Buffer]()
        self.inputs = [owners[each] for each in inputs]
        self.results = results_of(capture.values, inputs, outputs)
        self.kept = results_of(
            [Value(each, 0, each.as_bytes.meta) for each in kept], inputs, outputs
        )
        written = {value.buffer for node in graph.nodes for value in node.writes}
        self.written = [owners[each] for each in inputs if each in written]
        self.leaves = [at for at, x in enumerate(tensors) if x._accumulator in capture.reached]

        self.versions, self.places, self.tree = capture.versions, capture.places, capture.tree
        self.effects, self.refills, self.tail = capture.effects, capture.refills, capture.tail
        self.new_attributes, self.opens = capture.new_attributes, capture.opens
        self.flags, self.views = capture.flags, capture.views
        first = len(capture.tensors)
        self.no_containers: list[Any] | None = [None] * len(capture.containers)
        if self.refills or any(0 <= at - first < len(capture.containers) for at in self.places):
            self.no_containers = None  # so each call's own must be found
        self.runs = 0
        self.recorded, self.freed = capture.recorded, capture.freed
        self.specs = [(at, vars(x)["_spec"]) for at, x in enumerate(capture.new) if x.is_global]
        self.program = build(replace(graph, inputs=inputs, outputs=outputs))

    def tensors_for(self, given: list[Tensor]) -> list[Tensor] | None:
        """The tensors that a call with these arguments works on, if this replay is right for it."""
        try:
            if not self.state.holds():
                return None
            found = self.guard.distinct(given + list(map(getitem, self.holders, self.keys)))
        except MISSING:
            return None
        if found is None or (self.offsets and [x._offset for x in found] != self.offsets):
            return None
        if self.lineage and guards.lineage(found) != self.lineage:
            return None
        if self.lack_grads is not None:
            count = len(found)
            found, lack_grads = guards.with_grads(found)
            if lack_grads != self.lack_grads:
                return None
            if len(found) > count and self.guard_with_grads.distinct(found) is None:
                return None
        for at in self.leaves:
            if not guards.ends_backward(found[at]):
                return None
        for at in self.written:
            if found[at]._storage.read_only:
                return None
        return found if all(holds() for holds in self.conditions) else None

    def __call__(self, tensors: list[Tensor], args: Any, kwargs: Any) -> Any:
        inputs = [tensors[at] for at in self.inputs]
        try:
            storages = self.program(inputs)
        except BaseException as error:
            if isinstance(error, Exception) and self.program.failed_harmlessly(error):
                return NOT_DONE
            self._count_writes(tensors)
            raise
        self._count_writes(tensors)
        self.runs += 1
        for at, wanted in self.flags:
            tensors[at].requires_grad = wanted
        new = tensors_of(self.results, inputs, storages)
        if self.recorded or self.freed:
            self._give_history(new, tensors, tensors_of(self.kept, inputs, storages))
        if self.specs:
            from refflow.distributed.sharding.tensor import make_global

            for at, spec in self.specs:
                make_global(new[at], spec)
        if (containers := self.no_containers) is None:
            containers = list(containers_in((*args, *kwargs.values()), self.opens))
        everything: list[Any] = [*tensors, *self.absent, *containers, *new]
        for at, source, restriction in self.views:
            _make_view(new[at], everything[source], restriction)
        made = map(everything.__getitem__, self.places)
        for at, name, tree in self.new_attributes:
            setattr(tensors[at], name, rebuild(tree, made))
        for action, holder, key, tree in self.effects:
            action(holder, key, rebuild(tree, made))
        for at, tree in self.refills:
            refill(containers[at], rebuild(tree, made))
        returned = rebuild(self.tree, made)
        for callback in self.tail:
            callback.function()
        return returned

    def _count_writes(self, tensors: list[Tensor]) -> None:
        for at in self.written:
            tensors[at]._storage.writes += 1
        for at, steps in self.versions:
            tensors[at]._counter.version += steps

    def _give_history(self, new: list[Tensor], tensors: list[Tensor], kept: list[Tensor]) -> None:
        if self.freed:
            spent = CompiledBackward(None, self.build, (), ()), 0
            for at in self.freed:
                new[at]._attach(spent)
        if self.recorded:
            node = CompiledBackward(self.backward, self.build, tensors, kept)
            for output, at in enumerate(self.recorded):
                new[at]._attach((node, output))


def _make_view(x: Tensor, source: Tensor, restriction: str | None) -> None:
    """Its edge holds until the memory is written to, as that of any view does."""
    if source._base is None:
        x._base, x._restriction = source, restriction
    else:
        x._base, x._restriction = source._base, restriction or source._restriction
    x._counter = source._counter
    x._edge_version = x._version
