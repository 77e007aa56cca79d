import sys
from types import ModuleType

import pytest

import refflow
from refflow import oracle


@pytest.fixture
def planted(monkeypatch):
    """Checks a module that has refflow's tensors, and the given function in place of one op."""

    def check(op, function, **options):
        module = ModuleType("planted")
        names = ["from_numpy", "manual_seed", *refflow.core.tensor.dtypes.BY_NAME]
        vars(module).update({name: getattr(refflow, name) for name in names})
        *spaces, last = op.split(".")
        owner = module
        for space in spaces:
            setattr(owner, space, ModuleType(space))
            owner = getattr(owner, space)
        setattr(owner, last, function)
        monkeypatch.setitem(sys.modules, "planted", module)
        keep = options.pop("keep", lambda case: case.rule != "large")
        return oracle.check(
            "planted",
            [op],
            in_process=True,
            keep=lambda case: case.form == op and keep(case),
            **options,
        )

    with refflow.set_backend("reference"):
        yield check
