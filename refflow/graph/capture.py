"""One captured call: its kernels, its effects on Python state, and what a replay depends on."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from refflow.core import dtypes
from refflow.core.capturing import Turn
from refflow.core.graph import AccumulateGrad, tick
from refflow.core.layout import dense
from refflow.core.signatures import key_of
from refflow.core.tensor import Tensor
from refflow.graph import backward, guards
from refflow.graph.nodes import Buffer, Graph, Node, Value
from refflow.graph.reading import Reading
from refflow.graph.recorder import Callback, Recorder, listening
from refflow.graph.surroundings import Place, Surroundings, content_of, host_randomness
from refflow.graph.trees import Tree, flatten
from refflow.nn.modules.module import Module
from refflow.optim.optimizer import Optimizer

_GONE = object()


class Effect(NamedTuple):
    """The code left a new value in a place, or with no key, at the end of a list."""

    holder: Any
    key: Any
    tree: Tree


class Capture(Recorder):
    """`run` calls the function as usual. Unless there is a `refusal`, it can then be replayed."""

    def __init__(self, given: list[Tensor], roots: Sequence[Any], reading: Reading) -> None:
        super().__init__()
        self.reading, self.around = reading, Surroundings(roots, reading)
        self.given = len(given)
        self.found = given + [place.value for place in self.around.tensors]
        self.effects: list[Effect] = []
        self.new_grads: list[tuple[int, Tree]] = []  # by input tensor
        self.versions: list[tuple[int, int]] = []  # likewise, how far its counter moved
        self.tail: list[Callback] = []  # what Python is to do after the kernels
        self.conditions: list[Callable[[], bool]] = []
        self.is_settled = True  # else it built state, and the next call will differ
        self.made: list[Tensor] = []  # the tensors in the effects, the new grads and the result
        self._baseline: list[Any] = []

    def run(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._prepare()
        arguments = _description(args, kwargs)
        randomness, known, self.start = host_randomness(), self.reading.size, tick()
        with self.reading.following():
            with self.recording():
                returned = function(*args, **kwargs)
            if self.around.hazard:
                self.refuse(self.around.hazard)
            if host_randomness() != randomness:
                self.refuse("draws from Python's or NumPy's random generator")
            if _description(args, kwargs) != arguments:
                self.refuse("changes a list or a dict that it was given")
            if not self.refusal:
                self._finish(returned)
        self.is_settled &= self.reading.size == known
        return returned

    def _prepare(self) -> None:
        plain = [x for x in self.found if not _is_exotic(x)]
        if len(plain) < len(self.found):
            self.refuse("reaches a sparse or a meta tensor")
        self.guard = guards.TensorGuard(plain)
        self.distinct = [plain[at] for at in self.guard.picked]
        self.tensors, self.lack_grads = guards.with_grads(self.distinct)
        if any(map(_is_exotic, self.tensors)):
            self.refuse("reaches a sparse gradient")
            self.tensors = self.distinct
        self.guard_with_grads = guards.TensorGuard(self.tensors)
        self.offsets = [x._offset for x in self.distinct]
        self._before = [(_identity(x), x._version, x._grad) for x in self.tensors]
        self._end_backward = [guards.ends_backward(x) for x in self.distinct]
        self.live = self.around.live
        for tensor in self.tensors:
            self.add_input(tensor)

    def _finish(self, returned: Any) -> None:
        self._settle()
        self.tree = flatten(returned, self.made, self._is_made_here)
        inputs = {id(x): at for at, x in enumerate(self.tensors)}
        self.new = list({id(x): x for x in self.made if id(x) not in inputs}.values())
        places = inputs | {id(x): at for at, x in enumerate(self.new, len(self.tensors))}
        self.places = [places[id(x)] for x in self.made]
        if others := {type(x) for x in self.new} - {Tensor}:
            self.refuse(f"returns or stores a {others.pop().__name__}")
            return
        self.values = [self.written(x) for x in self.new]
        used = {value.buffer for node in self.nodes for value in node.operands}
        for x, ends in zip(self.distinct, self._end_backward, strict=True):
            if self.ran_backward and not ends and self.value(x).buffer in used:
                self.refuse("goes backward to a tensor that has hooks, or a history from outside")
        self._follow_history()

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
        if self.recorded and not self.refusal:
            results = [self.new[at] for at in self.recorded]
            self.backward = backward.dry_run(self, results, self.tensors, self.start)

    def _is_made_here(self, value: Any) -> bool:
        return id(value) not in self.around.seen and not isinstance(value, Module | Optimizer)

    # Effects on Python state

    def _places(self) -> list[Place]:
        return [*self.around.fixed, *self.around.tensors, *self.around.tuples]

    def _state(self) -> list[Any]:
        return [*map(_value_in, self._places()), *(x._grad for x in self.distinct)]

    def _settle(self) -> None:
        """Notes what the code has changed so far. Once the tail begins, it may change nothing."""
        if self.tail:
            if not all(map(guards.is_unchanged, self._baseline, self._state())):
                self.refuse(f"changes Python state after {self.tail[0]}")
            return
        counters = set()
        for at, (x, (identity, version, grad)) in enumerate(
            zip(self.tensors, self._before, strict=True)
        ):
            if _identity(x) != identity:
                self.refuse("gives an existing tensor other memory, another shape or a history")
            if x._version != version and x._counter not in counters:
                counters.add(x._counter)
                self.versions.append((at, x._version - version))
            if x._grad is not grad:
                self.new_grads.append((at, flatten(x._grad, self.made)))
        self._note_effects()
        if any(content_of(place.holder) != place.value for place in self.around.contents):
            self.refuse("changes a NumPy array or a set")

    def _note_effects(self) -> None:
        around = self.around
        for place in [x for x in around.sizes if len(x.holder) != x.value]:
            has_grown = type(place.holder) is list and len(place.holder) > place.value
            if not (has_grown and self._is_only_written(place)):
                self.is_settled = False
                continue
            if id(place.holder) not in self.reading.logs:  # the next walk will pass it by
                self.reading.logs[id(place.holder)] = place.holder
                self.is_settled &= place.value == 0
            around.sizes[:] = [x for x in around.sizes if x is not place]
            count = len(self.made)
            tree = flatten(place.holder[place.value :], self.made, self._is_made_here)
            if len(self.made) > count:
                self.effects.append(Effect(place.holder, None, tree))
        for place in self._places():
            now = _value_in(place)
            if guards.is_unchanged(place.value, now) or not hasattr(place.holder, "__setitem__"):
                continue
            if now is _GONE:
                self.is_settled = False
            elif {type(now), type(place.value)} <= {int, float} and self._is_only_written(place):
                around.fixed[:] = [x for x in around.fixed if x is not place]
            else:
                tree = flatten(now, self.made, self._is_made_here)
                self.effects.append(Effect(place.holder, place.key, tree))

    def _is_only_written(self, place: Place) -> bool:
        """As a counter or a log is: the code names it just once, in order to add to it."""
        return self.reading.loads[place.name] == 1

    # What the lower layers say: see `core/capturing.py`.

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
        with listening(None):
            returned = method(*args, **kwargs)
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
        steady = set(inputs) - written - {self.inputs[x._storage][0] for x in restless}
        return Graph(self.nodes, inputs, [], steady)

    def fingerprint(self) -> object:
        """Equal for two captures that do the same, to whichever tensors."""
        numbers: dict[Buffer, int] = {}

        def name(value: Value) -> object:
            buffer, offset, layout = value
            if buffer.constant is not None:
                return hash(buffer.constant.host_bytes().tobytes()), offset, layout
            return numbers.setdefault(buffer, len(numbers)), offset, layout

        later = [node for node, _ in self.backward.nodes] if self.backward else []
        nodes = [
            (node.primitive, _comparable(node), [*map(name, node.values)])
            for node in (*self.nodes, *later)
        ]
        effects = [(x.key, x.tree) for x in self.effects]
        return nodes, [*map(name, self.values)], self.tree, effects, self.tail


def _comparable(node: Node) -> object:
    return key_of(dict(node.call.attributes), [])


def _for_its_effect(method: Callable[..., Any], args: Any, kwargs: Any) -> tuple[()]:
    method(*args, **kwargs)
    return ()


def _description(args: Any, kwargs: Any) -> object:
    tensors: list[Tensor] = []
    return flatten((args, kwargs), tensors), [*map(id, tensors)]


def _identity(x: Tensor) -> object:
    return x._storage, x._offset, x._layout, x.requires_grad, x._base is None and x._edge


def _is_exotic(x: Tensor) -> bool:
    return x.is_sparse or x.is_meta


def _value_in(place: Place) -> Any:
    try:
        return place.holder[place.key]
    except (LookupError, AttributeError, ValueError, TypeError):
        return _GONE
