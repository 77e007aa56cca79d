"""The `_foreach_` ops, which apply an op to each tensor in a list. Optimizers are made of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import refflow
from refflow.core.tensor import Tensor

_OPS = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1
    floor frac lerp lgamma log log10 log1p log2 mul neg pow reciprocal round rsqrt sigmoid sign sin
    sinh sqrt sub tan tanh trunc
"""


def _for_each(name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        """An argument that is a list has an item for each tensor. Any other is used for all."""
        lengths = {len(each) for each in args if isinstance(each, tuple | list)}
        if len(lengths) != 1 or 0 in lengths:
            raise RuntimeError(f"{name}(): expected lists of one length, not of {sorted(lengths)}")
        (count,) = lengths
        columns = [each if isinstance(each, tuple | list) else [each] * count for each in args]
        results = tuple(op(*row, **kwargs) for row in zip(*columns, strict=True))
        return args[0] if name.endswith("_") else results

    function.__name__ = name
    return function


def _scaled(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, a, b, value=1: op(x, a, b, value=value)


def _grouped(
    tensorlistlist: Sequence[Sequence[Tensor | None]], with_indices: bool = False
) -> dict[Any, tuple[list[list[Any]], list[int]]]:
    """Splits parallel lists by the device and dtype of the first one's tensors."""
    groups: dict[Any, tuple[list[list[Any]], list[int]]] = {}
    for index, first in enumerate(tensorlistlist[0]):
        assert first is not None
        empty: list[list[Any]] = [[] for _ in tensorlistlist]
        lists, indices = groups.setdefault((first.device, first.dtype), (empty, []))
        for group, tensors in zip(lists, tensorlistlist, strict=True):
            group += tensors[index : index + 1]
        indices += [index] * with_indices
    return groups


def names() -> dict[str, Any]:
    ops = {name + tail: getattr(Tensor, name + tail) for name in _OPS.split() for tail in ("", "_")}
    ops |= {name: _scaled(op) for name, op in ops.items() if name.startswith("addc")}
    ops |= {"maximum": Tensor.clamp_min, "maximum_": Tensor.clamp_min_, "pow": refflow.pow}
    ops |= {"minimum": Tensor.clamp_max, "minimum_": Tensor.clamp_max_, "max": Tensor.max}
    ops |= {"copy_": Tensor.copy_, "zero_": Tensor.zero_, "norm": refflow.linalg.vector_norm}
    found = {f"_foreach_{name}": _for_each(f"_foreach_{name}", op) for name, op in ops.items()}
    return found | {"utils._foreach_utils._group_tensors_by_device_and_dtype": _grouped}
