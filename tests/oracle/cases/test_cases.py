import numpy as np
import pytest

from refflow import oracle
from refflow.core.dispatch.op import OPS
from refflow.oracle.cases import GENERATORS, public_ops, select
from refflow.oracle.cases.rules import cases
from refflow.oracle.reports import source


def test_every_public_op_has_cases():
    assert [op for op in public_ops() if OPS[op] not in GENERATORS] == []


def test_cases_for_an_op_that_does_not_exist_are_refused():
    with pytest.raises(KeyError, match="no_such_op"):
        cases("no_such_op")(lambda draw, op: [])


def test_every_spelling_of_an_op_is_called():
    for op in ("sub", "relu", "softmax", "matmul"):
        called = {case.form for case in oracle.cases_of(op)}
        assert called == OPS[op].forms.keys() - {"Tensor.__rmatmul__"}


def test_the_seed_alone_decides_the_values():
    first, again, other = (oracle.cases_of("exp", seed)[0].inputs["x"] for seed in (1, 1, 2))
    assert np.array_equal(first.base, again.base)
    assert not np.array_equal(first.base, other.base)


@pytest.mark.parametrize("op", ["add", "sum", "gather", "nn.functional.max_pool2d"])
def test_an_input_is_written_as_source_that_gives_it_back(op):
    for input in {each for case in oracle.cases_of(op) for each in case.inputs.values()}:
        with np.errstate(over="ignore"):
            written = eval(source.array_literal(input.base, input.recipe), {"np": np})
        if input.dtype == "bfloat16":  # the program casts it afterwards
            written = written.astype("bfloat16").astype("float32")
        np.testing.assert_array_equal(written, input.base, strict=True)


def test_a_glob_matches_aliases_and_names_without_their_namespace():
    assert select(["inv", "subtract", "conv[12]d"]) == ["conv1d", "conv2d", "linalg.inv", "sub"]


def test_a_glob_that_matches_nothing_suggests_near_names():
    with pytest.raises(oracle.CannotCheckError, match=r"no op matches 'sofmax'.*softmax"):
        select(["exp", "sofmax"])
