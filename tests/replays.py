"""Runs code eagerly and compiled, and compares everything that it returns."""

import refflow
from refflow.testing import assert_close

CALLS = 6  # A segment is optimised only once it has recurred.


def outcomes(make, wrap, calls=CALLS):
    """`make(wrap)` returns a function of the call's number, which calls something wrapped."""
    refflow.manual_seed(0)
    call = make(wrap)
    return [snapshot(call(number)) for number in range(calls)]


def snapshot(value):
    if isinstance(value, refflow.Tensor):
        return [value.detach().clone(), value.requires_grad]
    if isinstance(value, dict):
        return {key: snapshot(each) for key, each in value.items()}
    return [*map(snapshot, value)] if isinstance(value, list | tuple) else value


def assert_replays(make, calls=CALLS, **tolerance):
    """Returns what was compiled. Without a tolerance the values must be equal."""
    compiled = []

    def compile(function):
        compiled.append(refflow.compile(function, fullgraph=True))
        return compiled[-1]

    expected, actual = outcomes(make, lambda f: f, calls), outcomes(make, compile, calls)
    assert_close(actual, expected, equal_nan=True, **(tolerance or {"rtol": 0, "atol": 0}))
    assert all(each.graphs for each in compiled), "nothing was replayed"
    return compiled[0]


def assert_agrees(make, calls=CALLS):
    """For code that may end segments, or compute nothing."""
    expected, actual = (outcomes(make, x, calls) for x in (lambda f: f, refflow.compile))
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def graph_of(function, *shapes, device="cpu", **tolerance):
    """The graph of a function of random tensors, once it has given eager's results."""

    def make(wrap):
        wrapped = refflow.no_grad()(wrap(function))
        return lambda number: wrapped(*(refflow.randn(shape).to(device) for shape in shapes))

    (graph,) = assert_replays(make, **tolerance).graphs
    return graph


def names(nodes):
    return [node.primitive.name for node in nodes]
