"""Comparing the GPU with the reference on inputs for which both must give the very same result."""

import numpy as np

import refflow
from refflow.core.tensor import dtypes


def whole(*shape, dtype=refflow.float32, low=-4, high=5, seed=0):
    """Small whole numbers, whose sums are exact in any order."""
    values = np.random.default_rng([seed, *shape]).integers(low, high, shape)
    with refflow.set_backend("reference"):
        return refflow.tensor(values).to(dtype)


def values_of(tensor):
    """A NumPy copy, made without any kernel but the reference's."""
    tensor = tensor.detach()
    wide = dtypes.accumulator(tensor.dtype).numpy
    return np.array(tensor.tolist(), wide).reshape(tensor.shape)


def assert_as_reference(function, *inputs, device="cuda"):
    """`function` gets fresh copies of the inputs, which it may view and write to."""
    with refflow.set_backend("reference"):
        expected = function(*(x.clone() for x in inputs))
    found = function(*(x.to(device, copy=True) for x in inputs))
    assert found.device.type == device
    assert (found.dtype, found.stride()) == (expected.dtype, expected.stride())
    np.testing.assert_array_equal(values_of(found), values_of(expected), strict=True)
