"""The oracle's cases give the same outcome compiled as eagerly.

`make test` takes a few cases of each op. `make test-all` sets REFFLOW_ALL_CASES=1 to take them all.
"""

import copy
import os
import random
from contextlib import suppress

import numpy as np
import pytest

import refflow
from refflow.core.dispatch.backend import load
from refflow.core.trees import tree_leaves
from refflow.oracle.case import Judged
from refflow.oracle.cases import cases_of, public_ops
from refflow.oracle.targets.backend import BackendTarget

TAKES_ALL = os.environ.get("REFFLOW_ALL_CASES") == "1"
SHARES = 8


class CompiledTarget(BackendTarget):
    """It warms up on other values than those of the case, so that a frozen one would show."""

    replays = 0

    def _call(self, path, args, kwargs):
        eager, errors = super()._call, []

        @refflow.compile
        def compiled(args, kwargs):
            try:
                return eager(path, args, kwargs)
            except Exception as error:
                errors.append(error)
                raise

        state = refflow.get_rng_state()
        for _ in range(3):
            with suppress(Exception):
                compiled(*halved_copy(args, kwargs))
        refflow.set_rng_state(state)
        self.replays += bool(compiled.graphs)
        try:
            return compiled(args, kwargs)
        except Exception as error:
            if error not in errors:
                raise AssertionError("an `except` in the function would have missed it") from error
            raise


def halved_copy(*arguments):
    copies = copy.deepcopy(arguments)
    for x in tree_leaves(copies):
        if isinstance(x, refflow.Tensor) and x.is_floating_point() and 0 not in x.stride():
            x.data.mul_(0.5)
    return copies


def assert_same_outcome(case, actual, expected, exactly):
    assert (actual.raised and actual.raised.classes) == (
        expected.raised and expected.raised.classes
    )
    assert actual.values.keys() == expected.values.keys()
    for label, value in expected.values.items():
        found = actual.values[label]
        assert (found.dtype, found.details) == (value.dtype, value.details), label
        if case.judged is Judged.LAYOUT:
            assert found.array.shape == value.array.shape
        elif exactly or found.array.dtype.kind not in "fc":
            np.testing.assert_array_equal(found.array, value.array, label)
        else:  # a fused kernel on a GPU rounds a product and a sum only once
            np.testing.assert_allclose(found.array, value.array, 1e-4, 1e-5, err_msg=label)


def compare(name, ops, count, keep=lambda case: True):
    eager, compiled, failures, total = BackendTarget(load(name)), CompiledTarget(load(name)), [], 0
    for op in ops:
        cases = [x for x in cases_of(op) if not x.function and "large" not in x.rule and keep(x)]
        for case in cases if TAKES_ALL else random.Random(op).sample(cases, min(count, len(cases))):
            total += 1
            try:
                actual, expected = compiled.run(case, True), eager.run(case, True)
                assert_same_outcome(case, actual, expected, name != "cuda")
            except AssertionError as error:
                failures.append(f"{case.form} ({case.rule}): {actual.raised} {str(error)[:300]}")
    assert not failures, f"{len(failures)} of {total}:\n" + "\n".join(failures[:60])
    assert compiled.replays > total / 3
    print(f"{total} cases, {compiled.replays} replayed")


@pytest.mark.parametrize("share", range(SHARES))
def test_on_the_c_kernels(share):
    compare("fast", public_ops()[share::SHARES], 4)


@pytest.mark.parametrize("share", range(SHARES))
def test_on_the_gpu(cuda, share):
    """Each layout and dtype is a kernel to compile, so a sample is of plain float32 cases."""
    ops = public_ops()[share :: SHARES if TAKES_ALL else SHARES * 12]
    with refflow.set_backend("cuda", exact_rng=True):
        compare("cuda", ops, 1, lambda case: TAKES_ALL or is_plain_float32(case))


def is_plain_float32(case):
    return case.rule == "plain" and case.form == case.op and "float32" in case.dtypes
