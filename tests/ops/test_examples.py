"""The examples in the ops' docstrings give the output that they show."""

import doctest

import pytest

import refflow
from refflow.core.dispatch.op import OPS

WITH_EXAMPLES = {op.body: name for name, op in OPS.items() if ">>>" in (op.body.__doc__ or "")}


def test_the_most_used_ops_have_examples():
    assert len(WITH_EXAMPLES) >= 150


@pytest.mark.parametrize("name", WITH_EXAMPLES.values())
def test_example_gives_the_output_shown(name):
    names = {"refflow": refflow, "F": refflow.nn.functional}
    example = doctest.DocTestParser().get_doctest(OPS[name].body.__doc__, names, name, None, 0)
    assert not doctest.DocTestRunner().run(example).failed
