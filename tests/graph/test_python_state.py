"""Compiled code reads and changes Python state exactly as eager code does."""

import argparse
import functools
import io
import itertools
import pickle
import queue
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from replays import assert_agrees, assert_replays

import refflow
from refflow import nn
from refflow.nn import functional as F


def warmed(function, *arguments):
    compiled = refflow.compile(function)
    for _ in range(6):
        compiled(*arguments)
    assert compiled.graphs
    return compiled


def assert_follows(function, change):
    x = refflow.arange(1.0, 9).view(2, 4)
    compiled = warmed(function, x)
    change()
    assert compiled(x).tolist() == function(x).tolist()


def test_an_attribute_with_a_computed_name_is_seen():
    args = argparse.Namespace(weight_l1=1.0, weight_l2=0.0)

    def loss(x):
        terms = {"l1": x.abs().mean(), "l2": x.square().mean()}
        return sum(getattr(args, f"weight_{name}") * term for name, term in terms.items())

    assert_follows(loss, lambda: setattr(args, "weight_l2", 5.0))


def test_a_model_behind_a_cache_is_seen():
    get_model = functools.cache(nn.Dropout)
    assert_follows(lambda x: get_model()(x), lambda: get_model().eval())


def test_an_attribute_that_is_added_to_a_weight_is_seen():
    weight = refflow.ones(4)
    assert_follows(
        lambda x: x * weight * getattr(weight, "mask", 1),
        lambda: setattr(weight, "mask", refflow.zeros(4)),
    )


def test_reloaded_and_patched_code_is_seen(monkeypatch):
    def helper(x):
        return x + 1

    assert_follows(helper, lambda: setattr(helper, "__code__", (lambda x: x * 5).__code__))
    assert_follows(lambda x: F.relu(x), lambda: monkeypatch.setattr(F, "relu", F.gelu))


@pytest.mark.parametrize(
    "toss", [lambda: np.random.default_rng().random() < 0.5, lambda: secrets.randbelow(2)]
)
def test_fresh_randomness_is_not_frozen(toss):
    compiled, x = refflow.compile(lambda x: x.flip(0) if toss() else x + 0), refflow.arange(2.0)
    assert {compiled(x)[0].item() for _ in range(100)} == {0, 1}
    assert {compiled(x)[0].item() for _ in range(100)} == {0, 1}


def test_queues_files_counters_and_iterators_go_on():
    results, log, numbers = queue.Queue(), io.StringIO(), itertools.count()
    warmed(lambda x: (log.write("."), results.put(x * next(numbers))), refflow.ones(1))
    assert log.getvalue() == "." * 6
    assert [results.get().item() for _ in range(6)] == [0, 1, 2, 3, 4, 5]


def test_a_number_that_changes_in_each_call_needs_one_graph():
    def make(wrap):
        settings = SimpleNamespace()
        function = wrap(lambda x: (x * settings.heat + 2).tanh())

        def call(number):
            settings.heat = 0.9**number
            return function(refflow.randn(3))

        return call

    assert len(assert_replays(make, 30).graphs) == 1


def test_zeros_of_either_sign_are_different_constants():
    compiled, x = refflow.compile(lambda x, zero: 1 / (x * zero)), refflow.ones(1)
    assert [compiled(x, zero).item() for zero in [0.0] * 5 + [-0.0]][-2:] == [np.inf, -np.inf]


def test_another_thread_sees_queued_results_and_writes():
    def make(wrap):
        state = refflow.zeros(2)

        @wrap
        def function(x):
            with ThreadPoolExecutor(1) as pool:
                state.add_(x)
                seen = pool.submit(lambda y: (y.sin(), state * 1), x * 2).result()
                before = state * 3
                pool.submit(state.zero_).result()
                return seen, before, pool.submit((x + 1).tolist).result()

        return lambda number: function(refflow.randn(2))

    assert_agrees(make)


def test_a_numpy_array_may_change_between_two_ops():
    def make(wrap):
        array = np.zeros(3, np.float32)
        shared = refflow.from_numpy(array)

        @wrap
        def function(x):
            first = x + shared
            array[:] += 1
            second = first * shared
            shared.add_(second.tanh())
            return first, second, array.tolist()

        return lambda number: function(refflow.randn(3))

    assert_replays(make)


def test_numpy_may_write_to_a_tensor_that_a_queued_op_reads():
    def make(wrap):
        @wrap
        def function(x):
            y = x * 2
            x.numpy()[:] = 7
            return y, x + 1

        return lambda number: function(refflow.randn(3))

    assert_agrees(make)


def test_seeding_inside_gives_eagers_draws():
    def make(wrap):
        @wrap
        def function(x):
            y = F.dropout(x * 2)
            with refflow.random.fork_rng():
                refflow.manual_seed(1)
                z = y + refflow.rand_like(y)
            return refflow.bernoulli(z.sigmoid()), z, refflow.get_rng_state()

        return lambda number: function(refflow.randn(9))

    assert_agrees(make)


def test_arguments_and_results_may_be_anything():
    def circle(items):
        made = [items[0] + 1, (items[0] + n for n in (1, 2)), threading.Lock()]
        made.append(made)
        return made

    given = [refflow.ones(1)]
    given.append(given)
    first, later, *_ = warmed(circle, given)(given)
    assert [first.item(), *map(float, later)] == [2, 2, 3]


@refflow.compile
def decorated(x):
    return x + 1


def test_compiled_code_can_be_pickled():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    compiled, x = warmed(nn.Linear(2, 2), refflow.ones(2)), refflow.ones(2)
    assert refflow.equal(pickle.loads(pickle.dumps(compiled))(x), compiled(x))
