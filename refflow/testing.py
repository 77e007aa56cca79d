"""Assertions for testing code that uses refflow. To test a kernel, see `refflow.oracle`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.promotion import dtype_of_number, promote_types
from refflow.ops.creation.from_data import as_tensor

__all__ = ["assert_close"]

# PyTorch's relative and absolute tolerances. Values of other dtypes must be equal.
_TOLERANCES = {
    dtypes.float16: (1e-3, 1e-5),
    dtypes.bfloat16: (1.6e-2, 1e-5),
    dtypes.float32: (1.3e-6, 1e-5),
    dtypes.float64: (1e-7, 1e-7),
}
_NUMBERS = (bool, int, float, complex, np.generic)


def assert_close(
    actual: Any,
    expected: Any,
    *,
    allow_subclasses: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Raises `AssertionError` unless `|actual - expected| <= atol + rtol * |expected|` everywhere.

    It accepts tensors, arrays, numbers, and sequences and mappings of them. The tolerances depend
    on the dtype unless both are given. `msg` replaces the message, or rewrites it if it is a
    function.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError(f"give both rtol and atol, or neither; got rtol={rtol} and atol={atol}")
    checks = {"shape": True, "device": check_device, "dtype": check_dtype, "stride": check_stride}
    checks["layout"] = check_layout
    for where, found, wanted in _pairs(actual, expected, "", allow_subclasses):
        if isinstance(found, _NUMBERS):
            found, wanted = _as_tensors(found, wanted)
        else:
            found, wanted = as_tensor(found), as_tensor(wanted)
        problem = _other_attribute(found, wanted, [name for name in checks if checks[name]])
        if problem := problem or _far_values(found, wanted, rtol, atol, equal_nan):
            problem += where and f"\nThe failure is in item {where}."
            raise AssertionError(msg(problem) if callable(msg) else msg or problem)


def _pairs(
    actual: Any, expected: Any, where: str, subclasses: bool
) -> Iterator[tuple[str, Any, Any]]:
    """Yields the corresponding leaves of two nested containers, with their path."""
    both = actual, expected
    if all(isinstance(each, Sequence) and not isinstance(each, str) for each in both):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            unmatched = sorted(actual.keys() ^ expected.keys(), key=str)
            raise AssertionError(f"The containers{where} do not both have the items {unmatched}.")
        for key in actual:
            yield from _pairs(actual[key], expected[key], f"{where}[{key!r}]", subclasses)
    elif actual is not None or expected is not None:
        kinds = next((k for k in (_NUMBERS, Tensor, np.ndarray) if isinstance(actual, k)), ())
        is_alike = subclasses or kinds is _NUMBERS or type(actual) is type(expected)
        if not (isinstance(expected, kinds) and is_alike):
            raise TypeError(
                f"cannot compare {type(actual).__name__} with {type(expected).__name__}"
            )
        yield where, actual, expected


def _as_tensors(*numbers: Any) -> list[Tensor]:
    """Converts Python numbers to tensors without losing precision."""
    plain = [each.item() if isinstance(each, np.generic) else each for each in numbers]
    dtype = dtypes.widest(promote_types(*map(dtype_of_number, plain)))
    return [as_tensor(each, dtype) for each in plain]


def _other_attribute(actual: Tensor, expected: Tensor, names: list[str]) -> str | None:
    for name in names:
        found, wanted = (
            x.stride() if name == "stride" else getattr(x, name) for x in (actual, expected)
        )
        if found != wanted:
            return f"The {name} does not match: {found} != {wanted}."
    return None


def _far_values(
    actual: Tensor, expected: Tensor, rtol: float | None, atol: float | None, equal_nan: bool
) -> str | None:
    if actual.is_meta or expected.is_meta:
        return None
    if rtol is None or atol is None:
        defaults = [_TOLERANCES.get(x.dtype.to_real(), (0.0, 0.0)) for x in (actual, expected)]
        rtol, atol = map(max, *defaults)
    dtype = dtypes.widest(promote_types(actual.dtype, expected.dtype))
    found, wanted = (
        x.detach().to_dense().to("cpu", dtype).numpy(force=True) for x in (actual, expected)
    )
    is_close = (
        np.isclose(found, wanted, rtol, atol, equal_nan)
        if rtol or atol or equal_nan
        else found == wanted
    )
    if is_close.all():
        return None
    with np.errstate(all="ignore"):
        distance = np.where(is_close, 0, np.abs(found * 1.0 - wanted))
    worst = tuple(map(int, np.unravel_index(distance.argmax(), distance.shape)))
    return (
        f"The values are not close, within rtol={rtol} and atol={atol}.\n"
        f"Mismatched elements: {np.count_nonzero(~is_close)} / {distance.size}\n"
        f"Greatest absolute difference: {distance[worst]} at index {worst}, "
        f"where {found[worst]} should be {wanted[worst]}"
    )
