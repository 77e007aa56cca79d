"""Makes a program of a model, by tracing it as often as it takes to follow its dynamic sizes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from refflow.autograd.grad_mode import no_grad
from refflow.core.dispatch.queues import flush_queue, opened
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import memory_format
from refflow.core.trees import tree_leaves, walk_leaves
from refflow.nn.modules.module import Module
from refflow.onnx.errors import Origin
from refflow.onnx.program import Program
from refflow.onnx.sizes.constraints import Condition
from refflow.onnx.sizes.expressions import SIZE, is_symbol
from refflow.onnx.sizes.shadowing import Shadows
from refflow.onnx.tracer import Tracer
from refflow.ops.creation.from_data import tensor


class Traced(NamedTuple):
    program: Program
    shapes: list[list[int | str | None]]  # Each output's sizes: a number, an input's name, or None.
    conditions: list[Condition]


@dataclass
class ExportJob:
    """`dynamic` has for each input the names of its dynamic dims."""

    run: Callable[[list[Tensor]], Any]
    inputs: Sequence[Tensor]
    names: Sequence[str]
    dynamic: Sequence[Mapping[int, str]]
    modules: Sequence[Module]
    state: Mapping[str, Tensor]
    opset: int

    def trace(self) -> Traced:
        flush_queue()
        shadows, ignores_ones = Shadows(), True
        while True:
            tracer, known = Tracer(self.opset, self.state, shadows, ignores_ones), len(shadows)
            try:
                with shadows.installed(), _keeping_attributes(self.modules):
                    traced = self._trace_once(tracer)
                if len(shadows) == known:
                    return traced
            except Exception as error:
                if len(shadows) == known and not tracer.sizes.has_ignored_one:
                    if (cause := tracer.error or tracer.sizes.error) and cause is not error:
                        raise cause from error
                    raise
                # The model may rely on a size that is 1, for example to broadcast.
                ignores_ones &= len(shadows) > known
            finally:
                tracer.close()

    def _trace_once(self, tracer: Tracer) -> Traced:
        program, inputs = tracer.program, []
        with tracer.suspended():
            for x, name, dims in zip(self.inputs, self.names, self.dynamic, strict=True):
                sizes = {dim: tracer.sizes.new_size(dims[dim], x.shape[dim]) for dim in dims}
                shape: Any = tuple(sizes.get(dim, size) for dim, size in enumerate(x.shape))
                var = program.input(name, x.dtype.numpy, shape)
                for dim, size in sizes.items():
                    program.sizes.define(size, var, dim)
                own = x.detach().clone(memory_format=memory_format.contiguous_format)
                inputs.append(tracer.adopt(own, var))
        with no_grad(), opened(tracer), tracer.tracing():
            outputs = list(_tensors_in(self.run(inputs)))
        if error := tracer.error or tracer.sizes.error:
            raise error
        with tracer.suspended():
            program.origin = Origin()
            program.outputs = list(map(tracer.memory.read, outputs))
            if any(x.is_complex() for x in outputs):
                program.prune()
                raise Origin().error("it returns complex numbers, which ONNX cannot compute")
            if conditions := tracer.sizes.conditions:
                program.outputs = program.sizes.enforce(conditions, program.outputs)
        program.prune()
        return Traced(program, [list(map(_label, x.shape)) for x in outputs], conditions)


def _label(size: Any) -> int | str | None:
    if not is_symbol(size):
        return size  # type: ignore[no-any-return]
    return size.args[0] if size.kind == SIZE else None


def _tensors_in(returned: Any) -> Iterator[Tensor]:
    for _, leaf in walk_leaves(tree_leaves(returned)):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, int | float):
            yield tensor(leaf)
        elif leaf is not None:
            raise Origin().error(f"it returns a {type(leaf).__name__}, which is not a tensor")


@contextmanager
def _keeping_attributes(modules: Sequence[Module]) -> Iterator[None]:
    """Undoes changes to the modules, such as caching a table that was made for one length.

    Their dicts, lists and sets are restored too, so that a flag which says that a hook is installed
    stays consistent with the hooks.
    """
    values = [x for each in modules for x in (vars(each), *vars(each).values())]
    containers: list[Any] = [x for x in values if type(x) in (dict, OrderedDict, list, set)]
    originals = [x.copy() for x in containers]
    try:
        yield
    finally:
        for container, original in zip(containers, originals, strict=True):
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(original)
