"""Runs one piece of code on refflow and on PyTorch, and compares all that it returns or raises."""

import functools
import inspect
import warnings

import numpy as np
import torch

import refflow


def describe(library, value):
    """Plain data in place of a framework's objects."""
    if isinstance(value, library.Tensor):
        wide = value.detach().resolve_conj().resolve_neg()
        wide = wide.float() if wide.dtype is library.bfloat16 else wide
        values = None if value.is_meta else np.array(wide.numpy())
        dtype = str(value.dtype).rpartition(".")[2]
        return {
            "dtype": dtype,
            "shape": tuple(value.shape),
            "grad": value.requires_grad,
            "of": values,
        }
    if isinstance(value, dict):
        return {key: describe(library, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [describe(library, item) for item in value]
    if isinstance(value, str | library.dtype | library.device):
        return str(value).replace("refflow.", "torch.")
    return value


def outcome(library, code):
    """What `code(library)` returns, or the built-in class of what it raises."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            return describe(library, code(library))
    except (AttributeError, NameError):  # a slip in the test would be the same on both sides
        raise
    except Exception as error:
        return next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")


def assert_same(code, may_raise=True):
    """Values must be equal, so use numbers whose arithmetic is exact."""
    expected = outcome(torch, code)
    assert expected is not None, "the code returns nothing to compare"
    assert may_raise or not isinstance(expected, type), f"PyTorch raises {expected}"
    actual = outcome(refflow, code)
    if isinstance(actual, type) and actual is not expected:
        code(refflow)  # for the traceback
    assert isinstance(actual, type) == isinstance(expected, type), f"expected {expected}"
    np.testing.assert_equal(actual, expected)


def as_in_torch(test):
    """Makes a test of a function whose first argument is the library. It must not raise."""

    @functools.wraps(test)
    def run(**parameters):
        assert_same(lambda library: test(library, **parameters), may_raise=False)

    run.__signature__ = inspect.Signature(list(inspect.signature(test).parameters.values())[1:])
    return run


def assert_both_raise(code):
    assert isinstance(outcome(torch, code), type), "PyTorch raises nothing"
    assert_same(code)


def counting(library, *shape, dtype="float64", grad=False):
    """1, 2, 3, ... in a tensor of its own."""
    values = np.arange(1, np.prod(shape, dtype=int) + 1).reshape(shape)
    return library.tensor(values).to(getattr(library, dtype)).requires_grad_(grad)


def assert_close(code):
    """For short float64 computations: all is equal, but floats only in half their digits."""

    def compare(actual, expected):
        if isinstance(expected, dict):
            assert actual.keys() == expected.keys()
            compare([actual[key] for key in expected], list(expected.values()))
        elif isinstance(expected, list):
            for pair in zip(actual, expected, strict=True):
                compare(*pair)
        elif np.asarray(expected).dtype.kind in "fc":
            half = np.sqrt(np.finfo(np.float64).eps)
            np.testing.assert_allclose(actual, expected, half, half**1.5)
        else:
            np.testing.assert_equal(actual, expected)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        compare(describe(refflow, code(refflow)), describe(torch, code(torch)))
