"""Fixtures. A test's first argument says how it is judged: torch, framework or flow."""

import importlib
import inspect

import pytest
import refflow

import harness
import inputs


@pytest.fixture(params=["reference", "fast"], autouse=True)
def framework(request):
    """refflow on each CPU backend, for cases that assert on it directly."""
    outer = refflow.get_backend()
    refflow.set_backend(request.param)
    yield refflow
    refflow.set_backend(outer)


@pytest.fixture
def flow(framework):
    """The module under test, for behaviour that torch does not have."""
    return framework


@pytest.fixture
def torch(framework):
    """The module under test, for cases that are run again on torch and compared."""
    return framework


@pytest.fixture(autouse=True)
def fixed_inputs():
    inputs.reseed()


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    names = inspect.signature(pyfuncitem.obj).parameters
    if "torch" not in names:
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in names}
    candidate, reference = arguments.pop("torch"), importlib.import_module("torch")

    def case(module):
        inputs.reseed()
        return pyfuncitem.obj(module, **arguments)

    if raises := pyfuncitem.get_closest_marker("raises"):
        harness.check_error(case, candidate, reference, raises.args)
    else:
        tolerance = pyfuncitem.get_closest_marker("tolerance")
        harness.check_result(case, candidate, reference, tolerance.args[0] if tolerance else 1)
    return True
