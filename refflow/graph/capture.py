"""One captured call: its kernels, its effects on Python state, and what a replay depends on."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from refflow.autograd.function import FunctionCtx
from refflow.core.autograd.nodes import AccumulateGrad, Edge, Node as GradNode, tick
from refflow.core.dispatch.call import hashable
from refflow.core.dispatch.capturing import Turn
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Storage
from refflow.graph import backward, effects, guards
from refflow.graph.guards import settings
from refflow.graph.nodes import Buffer, Graph, Node, Value
from refflow.graph.places import Place, is_unchanged
from refflow.graph.reading import Reading
from refflow.graph.recorder import Callback, Recorder, listening
from refflow.graph.surroundings import Surroundings
from refflow.graph.trees import OpaqueError, Tree, containers_in, flatten, insides
from refflow.nn.modules.module import Module
from refflow.optim.optimizer import Optimizer


class Capture(Recorder):
    """`run` calls the function as usual. Unless there is a `refusal`, it can then be replayed."""

    def __init__(
        self,
        given: list[Tensor],
        roots: Sequence[Any],
        reading: Reading,
        opens: Callable[[Any], bool],
    ) -> None:
        super().__init__()
        self._known_size = reading.size
        self.reading, self.around, self.opens = reading, Surroundings(roots, reading), opens
        self.given = len(given)
        self.found = given + [place.value for place in self.around.tensors]
        self.effects: list[effects.Effect] = []
        self.refills: list[tuple[int, Tree]] = []  # by container among the arguments
        self.new_attributes: list[tuple[int, str, Tree]] = []  # by input tensor, such as its grad
        self.versions: list[tuple[int, int]] = []  # likewise, how far its counter moved
        self.flags: list[tuple[int, bool]] = []  # likewise, its new `requires_grad`
        self.tail: list[Callback] = []  # what Python is to do after the kernels
        self.conditions: list[Callable[[], bool]] = []
        self.made: list[Any] = []  # the leaves of all those trees, and of the result's
        self.reached: set[GradNode] = set()  # where the code's own backward passes ended
        self.has_moved_on = False  # it changed state that the next call may go by
        self._baseline: list[Any] = []

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._prepare()
        arguments = *args, *kwargs.values()
        self.containers = list(containers_in(arguments, self.opens))
        self._contents = list(map(effects.snapshot, self.containers))
        described, modes = self._description(arguments), _modes()
        randomness, self.start = self.around.randomness(), tick()
        with self.reading.following():
            with self.recording():
                returned = function(*args, **kwargs)
            if self.around.hazard:
                self.refuse(self.around.hazard)
            if self.reading.waits_for_threads:
                self.refuse("waits for another thread")
            if self.around.randomness() != randomness:
                self.refuse("draws from Python's or NumPy's random generator")
            if _modes() != modes:
                self.refuse("leaves the grad mode or a default changed")
            if any(map(self.around.named_attributes, self.found[: self.given])):
                self.refuse("uses an attribute that was added to a tensor among its arguments")
            if not self.refusal:
                self._finish(returned)
            if not self.refills and self._description(arguments) != described:
                self.refuse("changes an argument that is no list, dict or plain object")
        if self.refusal:
            self.has_moved_on = effects.has_moved_on(self.around) or any(
                x._meta != was.meta for x, was in zip(self.tensors, self._before, strict=True)
            )
        self.is_settled &= self.reading.size == self._known_size
        return returned

    def _description(self, arguments: Any) -> object:
        tensors: list[Tensor] = []
        with suppress(OpaqueError, RecursionError):
            return flatten(arguments, tensors, self.opens), [*map(id, tensors)]
        return None

    def _prepare(self) -> None:
        plain = [x for x in self.found if not _is_exotic(x)]
        if len(plain) < len(self.found):
            self.refuse("reaches a sparse or a meta tensor")
        if any(guards.is_gathered_view(x) for x in plain):
            self.refuse("reaches a view that cuts across a global tensor's split; clone it first")
        self.guard = guards.TensorGuard(plain)
        self.distinct = [plain[at] for at in self.guard.picked]
        self.tensors, self.lack_grads = guards.with_grads(self.distinct)
        if any(map(_is_exotic, self.tensors)):
            self.refuse("reaches a sparse gradient")
            self.tensors = self.distinct
        self.guard_with_grads = guards.TensorGuard(self.tensors)
        self.offsets = [x._offset for x in self.distinct]
        self.lineage = guards.lineage(self.distinct)
        self._before = list(map(_Before.of, self.tensors))
        self.live = self.around.live
        self.buffers = [self.add_input(tensor).buffer for tensor in self.tensors]

    def _finish(self, returned: Any) -> None:
        self._settle()
        self.tree = self._tree_of(returned)
        everything = {id(x): at for at, x in enumerate([*self.tensors, *self.containers])}
        self.new = list({id(x): x for x in self.made if id(x) not in everything}.values())
        bases = Counter(x._base for x in self.new if x._base is not None and not x._restriction)
        known = {*self.new, *self.tensors, *(x._base for x in self.tensors)}
        self.new += [x for x, views in bases.items() if views > 1 and x not in known]
        first = len(self.tensors) + len(self.containers)
        everything |= {id(x): at for at, x in enumerate(self.new, first)}
        self.places = [everything[id(x)] for x in self.made]
        if others := {type(x) for x in self.new if not _is_plainly_global(x)} - {Tensor}:
            self.refuse(f"returns or stores a {others.pop().__name__}")
            return
        if any(map(self.around.named_attributes, self.new)):
            self.refuse("adds an attribute to a tensor that it returns or stores")
        self.values = [self.written(x) for x in self.new]
        self._note_views()
        self._follow_history()

    def _note_views(self) -> None:
        """A write to a new view must reach the history of its base, if anyone can see that."""
        everything = enumerate([*self.tensors, *self.containers, *self.new])
        ways = {id(x._base): at for at, x in enumerate(self.tensors)}
        ways |= {id(x): at for at, x in everything}
        self.views = [
            (at, ways[id(x._base)], x._restriction)
            for at, x in enumerate(self.new)
            if x._base is not None and id(x._base) in ways
        ]

    def _tree_of(self, value: Any) -> Tree:
        try:
            return flatten(value, self.made, self._is_made_here, {*map(id, self.containers)})
        except (OpaqueError, RecursionError) as error:
            what = f"a {error}" if isinstance(error, OpaqueError) else "what contains itself"
            self.refuse(f"returns or stores {what}")
            return ()

    def _follow_history(self) -> None:
        self.backward: backward.Backward | None = None
        self.recorded: list[int] = []  # which new tensors can be differentiated
        self.freed: list[int] = []  # and which could be, before the code went backward itself
        for at, x in enumerate(self.new):
            if not (edge := x._current_edge()):
                continue
            if type(edge[0]) is AccumulateGrad:
                self.refuse("returns or stores a new leaf that requires grad")
            nodes = backward.history_of([edge], self.start) if self.ran_backward else ()
            (self.freed if any(node.is_released for node in nodes) else self.recorded).append(at)
        results = [self.new[at] for at in self.recorded]
        if results and not self.refusal and self._knows_backward_of(results):
            state, lengths = self._state(), [len(x.value) for x, _ in self.around.logs.values()]
            self.backward = backward.dry_run(self, results, self.tensors, self.start)
            if not all(map(is_unchanged, state, self._state())):
                self.refuse("has a backward pass that changes Python state")
                self._undo(state, lengths)

    def _knows_backward_of(self, results: list[Tensor]) -> bool:
        """Whether the walk has seen the state that custom gradients use. The next one will."""
        known, edges = self.reading.size, [x._recorded_edge("backward") for x in results]
        for node in backward.history_of(edges, self.start):
            if isinstance(node, FunctionCtx):
                self.reading.add_function(inspect.unwrap(node._function.backward))
        return self.reading.size == known

    def _undo(self, state: list[Any], lengths: list[int]) -> None:
        """What a dry run has stored is made of values that were never computed."""
        for place, value in zip(self._places(), state, strict=False):
            if not is_unchanged(value, place.now()):
                place.holder[place.key] = value
        for (place, _), length in zip(self.around.logs.values(), lengths, strict=True):
            del place.value[length:]

    def _is_made_here(self, value: Any) -> bool:
        return id(value) not in self.around.seen and not isinstance(value, Module | Optimizer)

    # Effects on Python state

    def _places(self) -> list[Place]:
        return [*self.around.places, *self.around.counters]

    def _state(self) -> list[Any]:
        lengths = [len(place.value) for place, _ in self.around.logs.values()]
        contents = [tuple(effects.snapshot(each)) for each in self.containers]
        grads = [x._grad for x in self.distinct]
        return [*(place.now() for place in self._places()), *lengths, *contents, *grads]

    def _settle(self) -> None:
        """Notes what the code has changed so far. Once the tail begins, it may change nothing."""
        if self.tail:
            if not all(map(is_unchanged, self._baseline, self._state())):
                self.refuse(f"changes Python state after {self.tail[0]}")
            return
        counters = set()
        for at, (x, was) in enumerate(zip(self.tensors, self._before, strict=True)):
            if x._version != was.version and x._counter not in counters:
                counters.add(x._counter)
                self.versions.append((at, x._version - was.version))
            self._note_attributes(at, x, was)
        try:
            self.effects = effects.effects_on(
                self.around, self._tree_of, self.reading.callback_names
            )
        except effects.UnrepeatableError:
            self.is_settled = False
        if effects.has_changed_bulk(self.around):
            self.refuse("changes a NumPy array or a set")
        for at, each in enumerate(self.containers):
            if effects.has_changed(each, self._contents[at]):
                if type(insides(each)) not in effects.REFILLABLE:
                    self.refuse(f"changes a {type(each).__name__} that it was given")
                self.is_settled &= sum(x is each for x in self.containers) == 1
                self.refills.append((at, self._tree_of(effects.snapshot(each))))

    def _note_attributes(self, at: int, x: Tensor, was: _Before) -> None:
        now, changes = _Before.of(x), dict[str, Any]()
        if (now.storage, now.offset, now.meta) != (was.storage, was.offset, was.meta):
            if now.meta.shape != was.meta.shape or now.storage is was.storage:
                self.refuse("gives an existing tensor another shape")
            if x.is_global:
                self.refuse("gives a global tensor other memory")
            changes["data"] = x._alias()
        is_flag_of_base = now.requires_grad != was.requires_grad and not x.is_leaf
        if now.history != was.history or is_flag_of_base:
            self.refuse("writes to an existing tensor in a way that autograd must follow")
        if now.requires_grad != was.requires_grad:
            self.flags.append((at, now.requires_grad))
        if now.grad is not was.grad:
            changes["_grad"] = now.grad
        self.new_attributes += [(at, name, self._tree_of(each)) for name, each in changes.items()]

    # What the lower layers say: see `core/dispatch/capturing.py`.

    def enter_backward(self, roots: list[Edge]) -> None:
        super().enter_backward(roots)
        inner = backward.history_of(roots, self.start)
        below = [*roots, *(edge for node in inner for edge in node.inputs if edge)]
        for node in {node for node, _ in below} - inner:
            self.reached.add(node)
            if type(node) is not AccumulateGrad:
                self.refuse("goes backward to a tensor that has a history from outside")

    def recompute(
        self, numbers: Tensor, key: Hashable, compute: Callable[[], Any], holds: Callable[[], bool]
    ) -> None:
        self.allocated(numbers._storage)
        self.call_back(self.value(numbers), Callback(key, compute, "the optimizer's numbers"))
        self.conditions.append(holds)

    def call_again(self, method: Callable[..., Any], args: Any, kwargs: Any, turn: Turn) -> Any:
        if turn is Turn.WHERE_IT_IS_LATE and not self.tail:
            return method(*args, **kwargs)
        owner, tensors = args[0], list[Tensor]()
        name = f"{type(owner).__name__}.{method.__name__}()"
        key = method, flatten((args, kwargs), tensors)
        if tensors or any(map(callable, [*args[1:], *kwargs.values()])):
            self.refuse(f"passes a tensor or a closure to {name}")
        if self._reads_numbers_of(owner):
            self.refuse(f"reads numbers that {name} changes")
        callback = Callback(key, partial(_for_its_effect, method, args, kwargs), name)
        if self.refusal:
            pass
        elif turn is Turn.ANYWHERE and not self.tail:
            self.call_back(Value.new(dense([0], dtypes.float64)), callback)
        else:
            self._settle()
            self.uses_grads = True
            self.tail.append(callback)
            self.closed_by = self.tail[0].name
        self.reading.is_in_callback = not self.tail
        try:
            with listening(None):
                returned = method(*args, **kwargs)
        finally:
            self.reading.is_in_callback = False
        self._baseline = self._state()
        return returned

    def _reads_numbers_of(self, owner: Any) -> bool:
        if isinstance(owner, Optimizer | Module):
            return False
        numbers = [name for name, x in vars(owner).items() if not isinstance(x, Optimizer)]
        names = self.reading.names
        return any(map(self.reading.mentions, numbers)) or {"param_groups", "lr"} <= names

    # The outcome

    @property
    def graph(self) -> Graph:
        inputs = [buffer for buffer, _ in self.inputs.values()]
        written = {value.buffer for node in self.nodes for value in node.writes}
        restless = [*self.found[: self.given], *self.tensors[len(self.distinct) :]]
        restless += [x for x in self.distinct if x._storage.loans]
        restless += [x for x in self.distinct if self.ran_backward and x.requires_grad]
        restless += [self.tensors[at] for at in self.backward.gradients] if self.backward else []
        buffers = dict(zip(map(id, self.tensors), self.buffers, strict=True))
        steady = set(inputs) - written - {buffers[id(x)] for x in restless}
        return Graph(self.nodes, inputs, [], steady)

    def fingerprint(self) -> object:
        """Equal for two captures that do the same, to whichever tensors."""
        numbers: dict[Buffer, int] = {}

        def name(value: Value) -> object:
            buffer, offset, meta = value
            if buffer.constant is not None:
                return hash(buffer.constant.host_bytes().tobytes()), offset, meta
            return numbers.setdefault(buffer, len(numbers)), offset, meta

        later = [node for node, _ in self.backward.nodes] if self.backward else []
        nodes = [
            (node.primitive, _comparable(node), [*map(name, node.values)])
            for node in (*self.nodes, *later)
        ]
        changes = [(x.action, x.key, x.tree) for x in self.effects], self.refills
        return nodes, [*map(name, self.values)], self.tree, changes, self.tail


def _comparable(node: Node) -> object:
    return hashable(dict(node.call.attributes))


def _for_its_effect(method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[()]:
    method(*args, **kwargs)
    return ()


class _Before(NamedTuple):
    """What a call can change about a tensor, besides its values."""

    storage: Storage
    offset: int
    meta: TensorMeta
    version: int
    requires_grad: bool
    history: Edge | None  # of its base, if it is a view
    grad: Tensor | None

    @staticmethod
    def of(x: Tensor) -> _Before:
        edge = (x if x._base is None else x._base)._edge
        history = None if edge and type(edge[0]) is AccumulateGrad else edge
        place = x._storage, x._offset, x._meta
        return _Before(*place, x._version, x.requires_grad, history, x._grad)


def _modes() -> object:
    return settings()


def _is_plainly_global(x: Tensor) -> bool:
    if not x.is_global:
        return False
    from refflow.distributed.sharding.tensor import GlobalTensor

    return type(x) is GlobalTensor and not guards.is_gathered_view(x)


def _is_exotic(x: Tensor) -> bool:
    return x.is_sparse or x.is_meta
