"""The backward pass of a graph whose results leave it with their history.

It is captured along with the forward pass, by a dry run: the gradient rules are applied, and their
kernels are written down but not launched. In a replay, one autograd node stands for all of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from refflow.autograd import no_grad
from refflow.autograd.function import FunctionCtx
from refflow.core.autograd import nodes as autograd
from refflow.core.autograd.nodes import AccumulateGrad, Edge
from refflow.core.autograd.saved import save_unpacked
from refflow.core.dispatch.function_modes import DisableTorchFunctionSubclass
from refflow.core.dispatch.primitive import copy, uninitialised
from refflow.core.state import thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.graph.nodes import Buffer, Graph, Node, Value
from refflow.graph.recorder import Abandoned, Recorder
from refflow.graph.replay import Program
from refflow.graph.results import Result, results_of, tensors_of
from refflow.transforms import autocast

Sources = int
"""A bit for each result of the forward pass whose gradient reaches something."""


def history_of(edges: Iterable[Edge], start: int) -> set[autograd.Node]:
    """The nodes below some edges that were made after the tick `start`, leaves aside."""
    found, waiting = set(), [node for node, _ in edges]
    while waiting:
        node = waiting.pop()
        if node not in found and node.order > start and type(node) is not AccumulateGrad:
            found.add(node)
            waiting += [edge[0] for edge in node.inputs if edge]
    return found


@dataclass
class Backward:
    seeds: list[Value]  # for the gradient of each result
    nodes: list[tuple[Node, Sources]] = field(default_factory=list)
    gradients: dict[int, tuple[Value, Sources]] = field(default_factory=dict)  # by input tensor
    kept: list[Buffer] = field(default_factory=list)  # what it reads of the forward pass
    _programs: dict[Sources, tuple[Program, list[int], list[Result]]] = field(default_factory=dict)

    def graph(self, sources: Sources) -> tuple[Graph, list[int], list[Result]]:
        """What is left if only some results get a gradient: others' zeros could still make NaN."""
        nodes = [node for node, needs in self.nodes if needs & sources]
        reached = {at: value for at, (value, needs) in self.gradients.items() if needs & sources}
        seeds = [seed.buffer for at, seed in enumerate(self.seeds) if sources >> at & 1]
        inputs, outputs = [*self.kept, *seeds], list[Buffer]()
        results = results_of(list(reached.values()), inputs, outputs)
        filled = {*inputs, *(value.buffer for node in nodes for value in node.writes)}
        absent = {
            value.buffer: node
            for node in nodes
            for value in node.operands
            if value.buffer not in filled and value.buffer.constant is None
        }
        zeros = [_zeroing(buffer, reader) for buffer, reader in absent.items()]
        return Graph([*zeros, *nodes], inputs, outputs), list(reached), results

    def run(
        self, kept: list[Tensor], grads: Sequence[Tensor | None], build: Callable[[Graph], Program]
    ) -> dict[int, Tensor]:
        sources = sum(1 << at for at, grad in enumerate(grads) if grad is not None)
        if sources not in self._programs:
            graph, reached, results = self.graph(sources)
            self._programs[sources] = build(graph), reached, results
        program, reached, results = self._programs[sources]
        inputs = kept + [
            grad if grad._meta == seed.meta else copy(seed.meta, grad)
            for grad, seed in zip(grads, self.seeds, strict=True)
            if grad is not None
        ]
        return dict(zip(reached, tensors_of(results, inputs, program(inputs)), strict=True))


def _zeroing(buffer: Buffer, reader: Node) -> Node:
    target = buffer.as_bytes
    return reader.beside(copy, [target], Value.zeros((), target.meta))


def dry_run(
    recorder: Recorder, results: Sequence[Tensor], inputs: Sequence[Tensor], start: int
) -> Backward:
    """Records the way from the gradients of `results` to those of `inputs`."""
    roots = [each._recorded_edge("backward") for each in results]
    inner = sorted(history_of(roots, start), key=lambda node: -node.order)
    ends = {edge: at for at, x in enumerate(inputs) if (edge := x._current_edge())}
    sources: defaultdict[autograd.Node | Edge, Sources] = defaultdict(int)
    for at, edge in enumerate(roots):
        sources[edge if edge in ends else edge[0]] |= 1 << at
    for node in inner:
        for each in filter(None, node.inputs):
            sources[each if each in ends else each[0]] |= sources[node]

    forward, recorder.nodes, recorder.runs_kernels = recorder.nodes, [], False
    contexts = [(node, dict(vars(node))) for node in inner if isinstance(node, FunctionCtx)]
    backward, arrived = Backward([]), dict[Edge, Tensor]()

    def needing(needs: Sources) -> None:
        backward.nodes += [(node, needs) for node in recorder.nodes]
        recorder.nodes.clear()

    def send(edge: Edge, grad: Tensor) -> None:
        if edge not in ends and edge[0].order < start:
            recorder.refuse("differentiates a tensor that it reaches in an unknown way")
        arrived[edge] = arrived[edge] + grad if edge in arrived else grad
        needing(sources[edge if edge in ends else edge[0]])

    try:
        with recorder.recording(), no_grad(), autocast.using(()), DisableTorchFunctionSubclass():
            for edge, result in zip(roots, results, strict=True):
                seed = uninitialised(_without_gaps(result._meta))
                backward.seeds.append(recorder.vary(seed))
                send(edge, seed)
            for node in inner:
                grads = [arrived.pop((node, at), None) for at in range(node.outputs)]
                if any(grad is not None for grad in grads):
                    found = node.backward(grads, [each is not None for each in node.inputs])
                    needing(sources[node])
                    for onward, grad in zip(node.inputs, found, strict=True):
                        if onward and grad is not None:
                            send(onward, grad)
            for edge in [each for each in arrived if each in ends]:
                if arrived[edge].is_sparse:
                    recorder.refuse("has a sparse gradient")
                backward.gradients[ends[edge]] = recorder.written(arrived[edge]), sources[edge]
                needing(sources[edge])
    except Abandoned:
        pass
    except Exception as error:  # the real backward pass will raise it, if there is one
        recorder.refusal = f"has results that cannot be differentiated ({error})", ""
    finally:
        for node, attributes in contexts:
            vars(node).update(attributes)
        recorder.nodes, recorder.runs_kernels = forward, True
    earlier = {buffer for buffer, _ in recorder.inputs.values()}
    earlier |= {value.buffer for node in forward for value in node.writes}
    used = [value for node, _ in backward.nodes for value in node.operands]
    used += [value for value, _ in backward.gradients.values()]
    backward.kept = list(dict.fromkeys(x.buffer for x in used if x.buffer in earlier))
    if any(x.buffer in earlier for node, _ in backward.nodes for x in node.writes):
        recorder.refuse("has a backward pass that writes to a tensor of the forward pass")
    return backward


def _without_gaps(meta: TensorMeta) -> TensorMeta:
    order = meta.memory_order if meta.is_dense else None
    return dense(meta.shape, meta.dtype, meta.device, order)


class CompiledBackward(autograd.Node):
    """With no `backward`, it stands for a history that the captured code has already freed."""

    __slots__ = ("build", "captured", "count", "saved")

    def __init__(
        self,
        captured: Backward | None,
        build: Callable[[Graph], Program],
        inputs: Sequence[Tensor],
        kept: Sequence[Tensor],
    ) -> None:
        wanted = captured.gradients if captured else ()
        super().__init__(tuple([inputs[at]._current_edge() for at in wanted]))
        self.captured, self.build = captured, build
        self.saved = [save_unpacked(each) for each in kept] if captured else None

    @property
    def outputs(self) -> int:
        return len(self.captured.seeds) if self.captured else 1

    def release(self) -> None:
        self.saved = self.saved and None

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        if self.saved is None or self.captured is None:
            raise self.released()
        if thread.grad_enabled:
            raise RuntimeError(
                "a compiled function cannot be differentiated twice from outside; move the first "
                "derivative into the function, or call it without compile"
            )
        kept = [each.unpack(self) for each in self.saved]
        found = self.captured.run(kept, grads, self.build)
        return [found.get(at) for at in self.captured.gradients]
