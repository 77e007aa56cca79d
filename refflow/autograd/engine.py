"""The backward pass: `backward` and `grad`.

A node is always created after the nodes of its inputs. The engine runs the newest pending node
first, so each node runs after all the nodes that send it a gradient. This needs no recursion,
however deep the graph is.
"""

from __future__ import annotations

import heapq
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from refflow.autograd.anomaly import checked_backward
from refflow.core.autograd.edges import GradientEdge
from refflow.core.autograd.nodes import AccumulateGrad, Edge, Node, tracing_origins, unbroadcast
from refflow.core.autograd.view_history import NOWHERE
from refflow.core.dispatch.function_modes import call_overridable
from refflow.core.dispatch.primitive import copy
from refflow.core.state import call_on_new_stack, inherited, thread
from refflow.core.tensor import Tensor
from refflow.ops.creation.factories import zeros_like
from refflow.ops.rules.operands import constant
from refflow.ops.rules.result_meta import dense_like

Tensors = Tensor | Iterable[Tensor]
Gradients = Tensor | Iterable[Tensor | None] | None
InputBuffer = list[Tensor | None]  # The gradients that a node has received so far, one per output.


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    grad_variables: Gradients = None,
    inputs: Tensors | None = None,
) -> None:
    """Adds the gradient of `tensors` to the `.grad` of every leaf, or only to that of `inputs`.

    `grad_tensors` holds the vectors of the vector-Jacobian product, and may be left out for a
    scalar. Saved tensors are freed during the pass unless `retain_graph` is set. With
    `create_graph` the pass is itself recorded, so that it can be differentiated again.
    """
    if grad_variables is not None and grad_tensors is not None:
        raise RuntimeError("backward(): grad_variables is the old name of grad_tensors; give one")
    outputs = _as_list("backward", "outputs", tensors)
    given = grad_variables if grad_tensors is None else grad_tensors
    gradients = _gradients_for("backward", outputs, given)
    args = outputs, gradients, inputs, retain_graph, create_graph
    call_overridable(run_backward, outputs + gradients, args)


def run_backward(
    outputs: list[Tensor],
    gradients: list[Tensor | None],
    inputs: Tensors | None,
    retain_graph: bool | None,
    create_graph: bool,
) -> None:
    seeds = _seeds("backward", outputs, gradients)
    if (scale := _thread.loss_scale) is not None and not _thread.running:
        seeds = [(edge, seed * scale) for edge, seed in seeds]
    targets = None
    if inputs is not None:
        inputs = _as_list("backward", "inputs", inputs)
        targets = [_edge_of("backward", "input", i, x) for i, x in enumerate(inputs)]
        for each in inputs:
            if isinstance(each, Tensor):
                each.retain_grad()
    BackwardPass(targets, retain_graph, create_graph, accumulates=True).run(seeds)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """Like `backward`, but returns the gradient of each input instead of changing any `.grad`.

    An input that the outputs do not depend on is an error. With `allow_unused` its gradient is
    None, and with `materialize_grads` it is a tensor of zeros.
    """
    if is_grads_batched:
        return _batched(
            outputs, inputs, grad_outputs, create_graph, allow_unused, materialize_grads
        )
    if materialize_grads and allow_unused is False:
        raise ValueError("grad(): materialize_grads=True contradicts allow_unused=False")
    inputs, outputs = _as_list("grad", "inputs", inputs), _as_list("grad", "outputs", outputs)
    if materialize_grads and any([isinstance(x, GradientEdge) for x in inputs]):
        raise RuntimeError("grad(): materialize_grads needs tensors as inputs, not edges")
    gradients = _gradients_for("grad", outputs, grad_outputs)
    args = outputs, gradients, inputs, retain_graph, create_graph
    found = call_overridable(run_grad, outputs + gradients + inputs, args)
    for position, x in enumerate(inputs):
        if found[position] is None and materialize_grads:
            found[position] = zeros_like(x, requires_grad=create_graph)
        elif found[position] is None and not allow_unused:
            raise RuntimeError(
                f"grad(): input {position} was not used in the graph; set allow_unused=True if "
                "that is intended"
            )
    return tuple(found)


def run_grad(
    outputs: list[Tensor],
    gradients: list[Tensor | None],
    inputs: list[Tensor],
    retain_graph: bool | None,
    create_graph: bool,
) -> list[Tensor | None]:
    """Returns the gradient of each input, or None for one that the outputs do not depend on."""
    seeds = _seeds("grad", outputs, gradients)
    targets = [_edge_of("grad", "input", i, x) for i, x in enumerate(inputs)]
    arrived = BackwardPass(targets, retain_graph, create_graph, accumulates=False).run(seeds)
    return [arrived[node][output] if node in arrived else None for node, output in targets]


def _batched(
    outputs: Tensors,
    inputs: Tensors,
    batches: Gradients,
    create_graph: bool,
    allow_unused: bool | None,
    materialize: bool,
) -> tuple[Any, ...]:
    """Maps one backward pass over the first dim of the given gradients."""
    from refflow.transforms.vmap import vmap

    outputs, inputs = _as_list("grad", "outputs", outputs), _as_list("grad", "inputs", inputs)
    options = True, create_graph, True, allow_unused, False, materialize
    used: dict[int, Tensor] = vmap(partial(_used_gradients, outputs, inputs, options))(
        _as_list("grad", "grad_outputs", batches)
    )
    return tuple([used.get(position) for position in range(len(inputs))])


def _used_gradients(outputs: Any, inputs: Any, options: Any, row: Any) -> dict[int, Tensor]:
    found = grad(outputs, inputs, row, *options)
    return {position: x for position, x in enumerate(found) if x is not None}


def _as_list(caller: str, name: str, given: Any) -> list[Any]:
    if isinstance(given, (Tensor, GradientEdge)):
        return [given]
    found = list(given) if isinstance(given, Iterable) else [given]
    if not found:
        raise RuntimeError(f"{caller}(): {name} is empty")
    return found


def _edge_of(caller: str, role: str, position: int, tensor: Any) -> Edge:
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, GradientEdge):
            return tensor.node, tensor.output_nr
        raise TypeError(f"{caller}(): {role} {position} is {type(tensor).__name__}, not a tensor")
    if not (edge := tensor._current_edge()) or edge is NOWHERE:
        raise RuntimeError(
            f"{caller}(): {role} {position} does not require grad and has no grad_fn"
        )
    return edge


def _gradients_for(caller: str, outputs: list[Tensor], gradients: Gradients) -> list[Any]:
    given = [None] * len(outputs) if gradients is None else _as_list(caller, "gradients", gradients)
    if len(given) != len(outputs):
        raise RuntimeError(f"{caller}(): got {len(given)} gradients for {len(outputs)} outputs")
    return given


def check_seed(caller: str, position: int, output: Tensor, seed: Tensor | None) -> Edge:
    """Checks that a pass can start at `output` with this gradient, and returns the
    output's edge.
    """
    edge = _edge_of(caller, "output", position, output)
    if seed is None:
        if output.numel() != 1 or output.is_complex():
            raise RuntimeError(
                f"{caller}(): a gradient can be implied only for a real scalar, but output "
                f"{position} is {output.dtype.name} of shape {tuple(output.shape)}"
            )
    elif not isinstance(seed, Tensor):
        raise TypeError(f"{caller}(): gradient {position} is {type(seed).__name__}, not a tensor")
    elif seed.shape != output.shape or seed.is_complex() != output.is_complex():
        raise RuntimeError(
            f"{caller}(): gradient {position} is {seed.dtype.name} of shape "
            f"{tuple(seed.shape)}, but its output is {output.dtype.name} of shape "
            f"{tuple(output.shape)}"
        )
    return edge


def _seeds(
    caller: str, outputs: list[Any], gradients: list[Tensor | None]
) -> list[tuple[Edge, Tensor]]:
    """Returns the edges at which the pass starts, each with its initial gradient."""
    seeds = []
    for position, output in enumerate(outputs):
        seed = gradients[position]
        if type(output) is GradientEdge:
            output = output._stand_in(seed)
        edge = check_seed(caller, position, output, seed)
        if seed is None:
            seeds.append((edge, copy(dense_like(output), constant(1, output.dtype))))
        else:
            seeds.append((edge, unbroadcast(seed, output._desc)))
    return seeds


class _Thread(threading.local):
    running: BackwardPass | None = None
    loss_scale: Tensor | None = None


_thread = _Thread()
inherited.append(_thread)

# Nested backward passes move to a new thread this often, so that the C stack cannot overflow.
_PASSES_PER_STACK = 16

_grad_lock = threading.RLock()  # Several threads may add to one `.grad`.


def _replace_lock() -> None:
    global _grad_lock
    _grad_lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_replace_lock)


@contextmanager
def scaling_losses(scale: Tensor | None) -> Iterator[None]:
    """Inside this block, `backward` acts as if its tensors were multiplied by the 0-d `scale`."""
    outer, _thread.loss_scale = _thread.loss_scale, scale
    try:
        yield
    finally:
        _thread.loss_scale = outer


def running_node() -> Node | None:
    """Returns the node whose gradients this thread is computing, or None outside a
    backward pass.
    """
    return _thread.running.node if _thread.running else None


def is_selective_pass() -> bool:
    """Whether this thread is in `grad()`, or in a `backward()` that was given `inputs`."""
    return _thread.running is not None and _thread.running.targets is not None


def running_pass() -> BackwardPass | None:
    """Returns the innermost backward pass that this thread is in, or None."""
    return _thread.running


def outermost_pass() -> BackwardPass | None:
    """Returns the outermost of the nested backward passes that this thread is in, or None."""
    return _thread.running.outermost if _thread.running else None


class BackwardPass:
    def __init__(
        self,
        targets: Sequence[Edge] | None,
        retain_graph: bool | None,
        create_graph: bool,
        accumulates: bool,
    ) -> None:
        self.targets = None if targets is None else {node for node, _ in targets}
        self.create_graph = bool(create_graph)
        self.retains = self.create_graph if retain_graph is None else retain_graph
        self.accumulates = accumulates
        # The nodes that lead to a target, or None for all nodes.
        self.useful: set[Node] | None = None
        self.waiting: dict[Node, InputBuffer] = {}
        self.queue: list[tuple[float, Node]] = []
        self.node: Node | None = None  # The node that is running.
        self.outer = _thread.running
        self.depth: int = self.outer.depth + 1 if self.outer else 1
        self.final_callbacks: list[
            Callable[[], None]
        ] = []  # These are called once every node has run.
        self.priorities: dict[
            Node, float
        ] = {}  # Priorities that override the `order` of some nodes.

    @property
    def outermost(self) -> BackwardPass:
        return self.outer.outermost if self.outer else self

    def remaining_nodes(self) -> set[Node]:
        """Returns the node that is running, and all that will run after it."""
        stack = [*self.waiting, *filter(None, [self.node])]
        seen = set(stack)
        while stack:
            for below, _ in filter(None, stack.pop().inputs):
                if below not in seen and (self.useful is None or below in self.useful):
                    seen.add(below)
                    stack.append(below)
        return seen

    def accumulate_early(self) -> None:
        """Makes each leaf accumulate as soon as its gradient is complete, instead of at the end."""
        stack = [*self.waiting, *filter(None, [self.node])]
        seen, last_senders = set(stack), dict[Node, int]()
        while stack:
            node = stack.pop()
            for below, _ in filter(None, node.inputs):
                if type(below) is AccumulateGrad:
                    last_senders[below] = min(node.order, last_senders.get(below, node.order))
                elif below not in seen:
                    seen.add(below)
                    stack.append(below)
        steps = len(last_senders) + 1  # No two priorities may be equal.
        for at, (leaf, order) in enumerate(last_senders.items(), 1):
            self.priorities[leaf] = order - at / steps

    def run(self, seeds: list[tuple[Edge, Tensor]]) -> dict[Node, InputBuffer]:
        """Runs the pass, and returns the gradients that reached the targets."""
        if self.depth % _PASSES_PER_STACK:
            return self._run_here(seeds)
        return call_on_new_stack(lambda: self._run_here(seeds))

    def _run_here(self, seeds: list[tuple[Edge, Tensor]]) -> dict[Node, InputBuffer]:
        if self.targets is not None:
            self.useful = _leading_to(self.targets, [node for (node, _), _ in seeds])
        arrived = {}
        outer = thread.grad_enabled, thread.overrides, _thread.running
        outer_modes = thread.autocast, thread.function_modes
        try:
            thread.overrides = False  # Gradients are plain tensors.
            thread.grad_enabled, _thread.running = self.create_graph and not thread.inference, self
            if outer_modes[1]:  # Function modes do not see the ops inside gradient rules.
                thread.autocast, thread.function_modes = (), ()
            while seeds:
                edge, seed = seeds.pop()
                self.send(edge, seed)
                seed = None  # type: ignore[assignment]  # so that a leaf may keep it
            while self.queue:
                node = self.node = heapq.heappop(self.queue)[1]
                grads = self.waiting.pop(node)
                if node.hooks:
                    _call_output_hooks(node, grads)
                if not self.accumulates and self.targets and node in self.targets:
                    arrived[node] = grads
                if type(node) is not AccumulateGrad:
                    self.step(node, grads)
                elif self.accumulates:
                    _accumulate(node, grads)
            for callback in self.final_callbacks:
                callback()
        finally:
            thread.grad_enabled, thread.overrides, _thread.running = outer
            if outer_modes[1]:
                thread.autocast, thread.function_modes = outer_modes
        return arrived

    def send(self, edge: Edge, grad: Tensor | None) -> None:
        """Adds a gradient to a node's inputs. None queues it too, for custom functions to see
        zeros.
        """
        node, output = edge
        if (buffer := self.waiting.get(node)) is None:
            if self.useful is not None and node not in self.useful:
                return
            buffer = self.waiting[node] = [None] * node.outputs
            priority = self.priorities.get(node, node.order) if self.priorities else node.order
            heapq.heappush(self.queue, (-priority, node))
        if grad is None:
            return
        if grad._is_sparse_layout and not (
            type(node) is AccumulateGrad or getattr(node, "takes_sparse", False)
        ):
            grad = grad.to_dense()
        before = buffer[output]
        buffer[output] = grad if before is None else before + grad

    def step(self, node: Node, grads: InputBuffer) -> None:
        edges, useful, hooks = node.inputs, self.useful, node.hooks
        needed = [edge is not None and (useful is None or edge[0] in useful) for edge in edges]
        is_end = useful is not None and not any(needed)
        if is_end and not (hooks and self.accumulates):
            return
        if hooks:
            for hook in hooks.before:
                grads = _hook_result(grads, hook(tuple(grads)))
        found: InputBuffer
        if is_end or (_are_undefined(grads) and not node.takes_undefined()):
            found = [None] * len(edges)
        elif tracing_origins:
            found = checked_backward(node, grads, needed)
        else:
            found = node.backward(grads, needed)
        if hooks:
            for hook in hooks.after:
                found = _hook_result(found, hook(tuple(found), tuple(grads)))
        if not (self.retains or is_end):
            node.release()
        for position in range(len(edges)):
            if needed[position]:
                self.send(edges[position], found[position])  # type: ignore[arg-type]


def _are_undefined(grads: InputBuffer) -> bool:
    return grads[0] is None and all([grad is None for grad in grads])


def _leading_to(targets: set[Node], roots: list[Node]) -> set[Node]:
    """Returns the targets, and the nodes below `roots` from which a gradient can reach one."""
    oldest = min(node.order for node in targets)
    seen, stack = set(roots), list(roots)
    while stack:
        for edge in stack.pop().inputs:
            if edge and edge[0] not in seen and edge[0].order >= oldest:
                seen.add(edge[0])
                stack.append(edge[0])
    useful = set(targets)
    for node in sorted(seen, key=lambda node: node.order):
        if any(edge and edge[0] in useful for edge in node.inputs):
            useful.add(node)
    return useful


def _hook_result(grads: InputBuffer, returned: Any) -> InputBuffer:
    """Validates the gradients that a hook returned. It may change their values and nothing else."""
    if returned is None:
        return grads
    if not isinstance(returned, tuple | list) or len(returned) != len(grads):
        raise RuntimeError(f"a backward hook must return None or a tuple of {len(grads)} gradients")
    for old, new in zip(grads, returned, strict=True):
        if new is not None and not isinstance(new, Tensor):
            raise TypeError(f"a backward hook returned {type(new).__name__}, not a tensor")
        if old is not None and new is not None:
            before, after = ((tuple(x.shape), x.dtype, x.device) for x in (old, new))
            if before != after:
                raise RuntimeError(f"a backward hook changed a gradient from {before} to {after}")
    return list(returned)


def _call_output_hooks(node: Node, grads: InputBuffer) -> None:
    """Runs the hooks on a node's outputs. The hook of an unused output is called with None."""
    hooks = node.own_hooks()
    for output, grad in enumerate(grads):
        for hook in hooks.on_output.get(output, ()):
            if (returned := hook(grads[output])) is not None:
                (grads[output],) = _hook_result([grad], [returned])
        keeper = hooks.retained[output]() if output in hooks.retained else None
        if keeper is not None and (final := grads[output]) is not None:
            with _grad_lock:
                keeper._grad = final.clone() if keeper._grad is None else keeper._grad + final


def _accumulate(node: AccumulateGrad, grads: InputBuffer) -> None:
    leaf = node.variable
    if leaf is None or not leaf.requires_grad:
        return
    for hook in node.hooks.before if node.hooks else ():
        grads = _hook_result(grads, hook(tuple(grads)))
    if grads[0] is not None:
        # The leaf's dtype may have changed since the forward pass.
        grads[0] = unbroadcast(grads[0], leaf._desc)
        with _grad_lock:
            if leaf._grad is None:
                leaf._grad = _first_gradient(grads, leaf)
            elif thread.grad_enabled or leaf._grad._is_sparse_layout:
                leaf._grad = leaf._grad + grads[0]
            else:
                leaf._grad.add_(grads[0])
        for hook in node.accumulated if node.accumulated.by_id else ():
            hook(leaf)
    for hook in node.hooks.after if node.hooks else ():
        hook((), tuple(grads))


def _first_gradient(grads: list[Any], leaf: Tensor) -> Tensor:
    """Returns the list's only gradient, or a copy if it is shared or has other strides than the
    leaf.
    """
    is_alone = _references(grads) == _ALONE
    grad: Tensor = grads[0]
    if grad._is_sparse_layout:
        return grad.clone()
    if is_alone and grad._desc == leaf._desc and leaf._desc.is_dense:
        if grad._base is not None and not grad.requires_grad:
            # Nothing else can reach the base, which would keep the storage alive.
            grad._base = None
        storage = [grad._storage]
        is_whole = grad._base is None and storage[0].nbytes == grad._desc.nbytes
        if is_whole and _references(storage) == _ALONE + 1 and not storage[0].loans:
            return grad
    return copy(dense_like(leaf), grad)


def _references(box: list[Any]) -> int:
    return sys.getrefcount(box[0])


_ALONE = _references([object()])  # The reference count of an object that only its list holds.
