"""Describes one call of an op as plain data, which any target can run in any process."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.core.trees import tree_leaves, tree_map

NUMPY_VIEWS = {"permute": "transpose", "expand": "broadcast_to", "conj": "conj"}


class View(NamedTuple):
    """The method that turns a contiguous tensor into an input with other strides."""

    method: str  # One of "permute", "expand", "conj" and "__getitem__".
    arguments: tuple[Any, ...]

    def of_array(self, array: Array) -> Array:
        if self.method == "__getitem__":
            return np.asarray(array[self.arguments[0]])
        return np.asarray(getattr(np, NUMPY_VIEWS[self.method])(array, *self.arguments))


@dataclass(frozen=True, eq=False)
class Input:
    """Describes a tensor that the target must create. bfloat16 values are stored as float32."""

    base: Array
    dtype: str
    view: View | None = None
    requires_grad: bool = False
    recipe: str | None = None  # A NumPy expression for `base`, if that is too long to print.

    @property
    def values(self) -> Array:
        return self.view.of_array(self.base) if self.view else self.base


@dataclass(frozen=True)
class Named:
    """A constant such as `float32` or `channels_last`, for which each target has its own object."""

    name: str


class Judged(Enum):
    """How much of a result an op defines."""

    VALUES = auto()
    POINTWISE = auto()  # The values. Each depends only on the inputs at the same index.
    SEEDED = auto()  # Values, if the target has PyTorch's random stream.
    FACTORS = auto()  # Any factors that satisfy the claims in `factors.py`.
    LAYOUT = auto()  # Only the dtype and the shape.


class Derivative(Enum):
    """What a case computes with respect to its inputs that require grad."""

    GRADIENT = "gradient"
    JVP = "JVP"
    HVP = "second derivative"  # A Hessian-vector product.


@dataclass(frozen=True, eq=False)
class Case:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    op: str = ""  # The op's key in `OPS`.
    form: str = ""  # The spelling that is called, such as "add" or "Tensor.__iadd__".
    rule: str = ""  # The general rule that made this case, such as "0-size".
    judged: Judged = Judged.VALUES
    # Returned indices may select any of the tied values along this dim.
    ties_along: int | None = None
    # A reference that is written in ops, and is called in place of the op.
    function: Callable[..., Any] | None = None
    via: str = ""  # The adapter's spelling to use. By default it is the first that fits.
    derivative: Derivative = Derivative.GRADIENT

    def but(self, **changes: Any) -> Case:
        return replace(self, **changes)

    def with_inputs(self, others: Mapping[Input, Input]) -> Case:
        """Returns the same call with some of its inputs replaced."""

        def swap(argument: Any) -> Any:
            return others.get(argument, argument) if isinstance(argument, Input) else argument

        args, kwargs = tree_map(swap, (self.args, dict(self.kwargs)))
        return self.but(args=args, kwargs=kwargs)

    @cached_property
    def inputs(self) -> dict[str, Input]:
        """The tensor arguments, by their names in a repro (a program that reruns the case)."""
        leaves = tree_leaves([*self.args, *self.kwargs.values()])
        found = dict.fromkeys(each for each in leaves if isinstance(each, Input))
        return {"xyz"[i] if len(found) <= 3 else f"x{i}": each for i, each in enumerate(found)}

    @property
    def has_gradient(self) -> bool:
        return any(each.requires_grad for each in self.inputs.values())

    @property
    def tangents(self) -> dict[str, Input]:
        """The direction of a JVP or an HVP, for each input that requires grad."""
        tracked = [(name, x) for name, x in self.inputs.items() if x.requires_grad]
        return {name: _tangent(x, number) for number, (name, x) in enumerate(tracked)}

    @property
    def size(self) -> int:
        return sum(each.base.size for each in self.inputs.values())

    @property
    def dtypes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.dtype for each in self.inputs.values()))


def call(*args: Any, **kwargs: Any) -> Case:
    return Case(args, kwargs)


COTANGENT = [1.0, -0.5, 2.0, 0.75, -1.25, 1.5, -3.0]
"""The repeating pattern of the output's gradient. All ones would hide a misplaced gradient."""


def cotangent(shape: tuple[int, ...], dtype: str) -> Input:
    is_complex = dtype.startswith("complex")
    pattern = [each * (1 + 0.5j) for each in COTANGENT] if is_complex else COTANGENT
    values = np.resize(pattern, shape).astype(carrier(dtype))
    return Input(values, dtype, recipe=f"np.resize({pattern}, {shape})")


TANGENT = "tangent"
"""The label of a JVP in an outcome, and its name in a repro."""


def _tangent(x: Input, number: int) -> Input:
    """Returns an input's tangent. The pattern differs by input, so that terms cannot cancel.

    A symmetric or triangular matrix gets a direction of the same kind, since an op may be defined
    only for such matrices.
    """
    pattern, A = np.roll([0.5, -1.0, 1.25, 2.0, -0.75], number).tolist(), x.values
    values, recipe = np.resize(pattern, A.shape), f"np.resize({pattern}, {A.shape})"
    if A.ndim > 1 and A.shape[-1] == A.shape[-2]:
        if np.array_equal(A, A.mT):
            values, recipe = values + values.mT, f"({recipe} + {recipe}.mT)"
        elif triangle := next((f for f in (np.tril, np.triu) if np.array_equal(A, f(A))), None):
            values, recipe = triangle(values), f"np.{triangle.__name__}({recipe})"
    return Input(values.astype(carrier(x.dtype)), x.dtype, recipe=recipe)


def carrier(dtype: str) -> str:
    """Returns the name of the built-in NumPy dtype that holds values of `dtype`."""
    if dtype.startswith("float8"):
        return "float32"
    return {"bfloat16": "float32", "complex32": "complex64"}.get(dtype, dtype)
