"""A pytest plugin: `@pytest.mark.refflow_cases("softmax")` runs a test on each of an op's cases.

pytest loads it wherever refflow is installed, so it imports the oracle only for such a test.
"""

from __future__ import annotations

from typing import Any


def pytest_configure(config: Any) -> None:
    config.addinivalue_line(
        "markers",
        "refflow_cases(op, dtypes=None, rules=None, seed=0): gives the test's `case` parameter "
        "each of the oracle's cases of the op",
    )


def pytest_generate_tests(metafunc: Any) -> None:
    marks = list(metafunc.definition.iter_markers("refflow_cases"))
    if not marks:
        return
    from refflow.oracle import op_cases

    cases = [case for mark in marks for case in op_cases(*mark.args, **mark.kwargs)]
    if not cases:  # pytest would skip the test, which looks like success.
        raise ValueError(f"{metafunc.definition.name}: no case is left by refflow_cases' filters")
    metafunc.parametrize("case", cases, ids=repr)
