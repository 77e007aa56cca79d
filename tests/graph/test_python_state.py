"""Compiled code reads and changes Python state as it does eagerly."""

import itertools
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict, UserDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
from replays import assert_agrees, assert_replays

import refflow
from refflow import distributions, nn
from refflow.graph import CaptureError, EagerWarning

Pair = namedtuple("Pair", "first second")
last, total = None, 0


@dataclass
class Record:
    first: object
    second: object


class Plain:
    def __init__(self, first, second):
        self.first, self.second = first, second

    def scaled(self, x):
        return x * self.first


def test_counters_and_logs_go_on_in_replays():
    def make(wrap):
        global total
        total, own, state = 0, 0, SimpleNamespace(steps=0, notes=[])
        counts, logs = {"seen": 0}, {"sums": []}

        @wrap
        def function(x):
            global total
            nonlocal own
            total += 1
            own -= 2
            state.steps += 1
            counts["seen"] += len(x)
            state.notes.append({"kind": "step"})
            logs["sums"].append(x.sum())

        def call(number):
            if number == 6:
                state.steps, logs["sums"] = 100, []
            function(refflow.randn(3))
            return total, own, state.steps, counts, len(state.notes), logs

        return call

    assert len(assert_replays(make, 10).graphs) == 1


def warming_up():
    state = SimpleNamespace(steps=0)

    def function(x):
        steps = state.steps
        state.steps = steps + 1
        return x * 2 if steps > 6 else x

    return function


def remembering():
    state = SimpleNamespace(history=[])

    def function(x):
        history = state.history
        history.append(x)
        return x * 2 if len(history) > 6 else x

    return function


def counting_under_two_names():
    counts = {"steps": 0}
    settings = SimpleNamespace(schedule=counts)

    def function(x):
        counts["steps"] += 1
        return x * 2 if settings.schedule["steps"] > 6 else x

    return function


def iterating():
    signs = itertools.chain([1] * 7, itertools.repeat(-1))

    def function(x):
        (sign,) = itertools.islice(signs, 1)
        return x * sign

    return function


def rotating():
    order = OrderedDict(a=1, b=1, c=1, d=1, e=1, f=2)

    def function(x):
        key, *_ = order
        order.move_to_end(key)
        return x * order[key]

    return function


def delegating():
    def function(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(refflow.sin, x).result() + 1

    return function


@pytest.mark.parametrize(
    "kind", [warming_up, remembering, counting_under_two_names, iterating, rotating, delegating]
)
def test_what_looks_steady_at_first_is_not_frozen(kind):
    def make(wrap):
        function = wrap(kind())
        return lambda number: function(refflow.full((2,), 1.0 + (number > 7)))

    assert_agrees(make, 12)


def test_a_global_that_is_only_assigned_is_assigned_by_replays():
    def function(x):
        global last
        last = x * 2

    def make(wrap):
        wrapped = wrap(function)
        return lambda number: (wrapped(refflow.randn(2)), last)

    assert_replays(make, 8)


class Options(dict):
    pass


def attribute_of(holder):
    holder.factor = 2
    return lambda x: x * holder.factor, lambda: setattr(holder, "factor", 3)


def item_of(holder, read):
    holder["factor"] = 2
    return lambda x: x * read("factor"), lambda: holder.update(factor=3)


def imported():
    def function(x):
        import imported_settings

        return x * imported_settings.factor

    return function, attribute_of(sys.modules["imported_settings"])[1]


def weakly_held():
    holder = Plain(2, 0)
    reference = weakref.ref(holder)
    return lambda x: x * reference().first, lambda: setattr(holder, "first", 3)


def reordered():
    table = {"a": 1.0, "b": 2.0}

    def function(x):
        for each in table.values():
            x = x * 2 + each
        return x

    return function, lambda: table.update(a=table.pop("a"))


def inside_a_distribution():
    normal = distributions.Normal(refflow.zeros(2), refflow.ones(2), validate_args=False)
    joint = distributions.Independent(normal, 1, validate_args=False)
    return lambda x: joint.log_prob(x), lambda: setattr(normal, "loc", refflow.ones(2))


class Slotted:
    __slots__ = ("factor",)


def empty_slot():
    holder = Slotted()
    return lambda x: x * getattr(holder, "factor", 1), lambda: setattr(holder, "factor", 3)


def in_context():
    variable = ContextVar("factor", default=2)
    return lambda x: x * variable.get(), lambda: variable.set(3) and None


def unnamed():
    holder = Plain(1, 2)
    return lambda x: x * sum(vars(holder).values()), lambda: setattr(holder, "first", 3)


HIDDEN = {
    "a slot that was empty": empty_slot,
    "a context variable": in_context,
    "attributes that are listed": unnamed,
    "an optimizer's attribute": lambda: attribute_of(refflow.optim.SGD([refflow.ones(1)])),
    "a tensor's attribute": lambda: attribute_of(refflow.ones(1)),
    "an attribute of a dict": lambda: attribute_of(Options()),
    "a thread's own": lambda: attribute_of(threading.local()),
    "a UserDict": lambda: item_of(table := UserDict(), table.get),
    "a dict behind its method": lambda: item_of(table := {}, table.get),
    "a dict behind a proxy": lambda: item_of(table := {}, types.MappingProxyType(table).get),
    "a module that it imports": imported,
    "a weak reference": weakly_held,
    "the order of a dict": reordered,
    "a distribution": inside_a_distribution,
}


@pytest.mark.parametrize("kind", HIDDEN)
def test_a_change_is_seen_in(kind, monkeypatch):
    module = types.ModuleType("imported_settings")
    module.__file__ = __file__
    monkeypatch.setitem(sys.modules, module.__name__, module)

    def make(wrap):
        function, change = HIDDEN[kind]()
        wrapped = wrap(function)
        return lambda number: (number == 6 and change(), wrapped(refflow.randn(2)))

    assert_replays(make, 9)


def test_an_attribute_that_an_argument_names_is_seen():
    def make(wrap):
        holder, function = Plain(1, 2), wrap(lambda x, name: x * getattr(holder, name))

        def call(number):
            holder.first = 1 + number // 6
            return function(refflow.ones(2), "first")

        return call

    assert_replays(make, 8)


def test_an_attribute_of_an_argument_is_not_frozen():
    def make(wrap):
        function = wrap(lambda x: x * x.factor)

        def call(number):
            x = refflow.ones(2)
            x.factor = number // 5
            return function(x)

        return call

    assert_agrees(make, 8)


KINDS = {
    "list": (lambda a, b: [a, b], list),
    "dict": (lambda a, b: {"a": a, "b": b}, dict.values),
    "namedtuple": (Pair, list),
    "nested tuples": (lambda a, b: ((a,), (b,)), lambda x: sum(x, ())),
    "list of pairs": (lambda a, b: [(a, b)], lambda x: x[0]),
    "dataclass": (Record, lambda x: (x.first, x.second)),
    "object": (Plain, lambda x: (x.first, x.second)),
    "namespace": (lambda a, b: SimpleNamespace(a=a, b=b), lambda x: (x.a, x.b)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_state_may_be_a_new_container_in_each_call(kind):
    pack, unpack = KINDS[kind]

    class Cell(nn.Module):
        def forward(self, x):
            a, b = unpack(self.state)
            self.state = pack((a + x).tanh(), b * 0.5 + a)
            return b + x

    def make(wrap):
        cell = Cell()
        wrapped = wrap(cell)

        def call(number):
            if number % 5 == 0:
                cell.state = pack(refflow.randn(2), refflow.randn(2))
            return wrapped(refflow.randn(2)), [*unpack(cell.state)]

        return call

    assert len(assert_replays(make, 16).graphs) == 1


@pytest.mark.parametrize("kind", KINDS)
def test_arguments_and_results_may_be_any_container(kind):
    pack, unpack = KINDS[kind]

    def make(wrap):
        function = wrap(lambda batch: pack(*(x * 2 for x in unpack(batch))))
        return lambda number: [*unpack(function(pack(refflow.randn(2), refflow.randn(3))))]

    assert_replays(make, 9)


def test_a_cache_that_is_replaced_outside_and_updated_inside_keeps_its_graph():
    def make(wrap):
        owner = SimpleNamespace()

        @wrap
        def function(x):
            owner.cache[1] = owner.cache[0] + owner.cache[1] * x

        def call(number):
            if number % 4 == 0:
                owner.cache = [refflow.randn(2), refflow.randn(2)]
            return function(refflow.randn(2)), owner.cache

        return call

    assert len(assert_replays(make, 40).graphs) == 2


def test_changes_to_the_arguments_are_made_by_replays():
    def function(batch, cache, record):
        cache[0] = cache[0] + batch.pop("x")
        batch["y"], record.first = cache[0] * 2, record.second + cache[0]
        return cache

    def make(wrap):
        wrapped, cache = wrap(function), [refflow.zeros(2)]

        def call(number):
            batch, record = {"x": refflow.randn(2)}, Record(None, refflow.randn(2))
            return wrapped(batch, cache, record) is cache, batch, cache, record.first

        return call

    assert_replays(make)


def test_methods_and_partials_may_be_arguments():
    def make(wrap):
        owner, function = Plain(2, 0), wrap(lambda f, g, x: f(g(x)))

        def call(number):
            owner.first = 2 + number // 6
            return function(owner.scaled, partial(refflow.add, other=1), refflow.randn(2))

        return call

    assert_replays(make, 8)


def test_a_generator_that_does_not_draw_is_no_obstacle():
    own = random.Random(0)

    def make(wrap):
        function = wrap(lambda x, is_noisy: x + own.random() if is_noisy else x + 1)
        return lambda number: function(refflow.randn(2), False)

    assert_replays(make)


def test_singletons_are_returned_as_they_are():
    compiled = refflow.compile(lambda x: (x + 1, NotImplemented, refflow.channels_last))
    for _ in range(5):
        assert compiled(refflow.ones(1))[1:] == (NotImplemented, refflow.channels_last)
    assert compiled.graphs


def circle(x):
    items = [x + 1]
    items.append(items)
    return items


@pytest.mark.parametrize("function", [circle, lambda x: (x + n for n in (1, 2))])
def test_a_result_that_cannot_be_rebuilt_is_made_eagerly(function):
    compiled = refflow.compile(function)
    with pytest.warns(EagerWarning, match="returns or stores"):
        assert [next(iter(compiled(refflow.ones(1) * n))).item() for n in range(5)] == [
            *range(1, 6)
        ]


def test_an_argument_that_contains_itself_is_passed_on_eagerly():
    with pytest.warns(EagerWarning, match="contains itself"):
        assert refflow.compile(lambda items: items[0] * 2)(circle(refflow.ones(1))).item() == 4


def test_a_mode_that_is_left_changed_is_refused():
    with refflow.enable_grad(), pytest.raises(CaptureError, match="grad mode"):
        refflow.compile(lambda: refflow.set_grad_enabled(False) and None, fullgraph=True)()


def test_a_setting_that_changes_each_epoch_never_uses_up_the_limit():
    def make(wrap):
        settings = SimpleNamespace()
        function = wrap(lambda x: x * settings.heat)

        def call(number):
            settings.heat = 0.9 ** (number // 25)
            return function(refflow.ones(1))

        return call

    assert len(assert_replays(make, 25 * 20).graphs) <= 8


def test_a_steady_shape_gets_a_graph_after_many_passing_ones():
    compiled = refflow.compile(lambda x: x + 1)
    with pytest.warns(EagerWarning, match="recompile_limit"):
        for size in [*range(40), *[50] * 20]:
            assert compiled(refflow.zeros(size)).tolist() == [1] * size
    assert len(compiled.graphs) == 1


@refflow.compile
def decorated(x):
    return x + 1


def test_compiled_code_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    compiled, x = refflow.compile(nn.Linear(2, 2)), refflow.ones(2)
    expected = [compiled(x) for _ in range(4)][-1]
    assert refflow.equal(pickle.loads(pickle.dumps(compiled))(x), expected)
