"""Compares float64 results whose arithmetic is not exact with PyTorch's."""

import numpy as np
import torch
from twins import describe

import refflow

# Half of float64's digits: rounding is far below that, and any slip in a formula far above.
HALF_THE_DIGITS = 2**-26


def _compare(actual, expected):
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        _compare(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            _compare(*pair)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_allclose(actual, expected, rtol=HALF_THE_DIGITS, atol=HALF_THE_DIGITS)
    else:
        assert actual == expected


def assert_close(code):
    """Runs `code(library)` on both, from the same seed."""
    results = []
    for library in (refflow, torch):
        library.manual_seed(0)
        results.append(describe(library, code(library)))
    _compare(*results)
