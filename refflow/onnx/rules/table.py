"""The tables of rules, and what a rule is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor.metadata import Shape, TensorMeta
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import DType, Program, Var

Rule = Callable[..., Any]
"""Takes a `Context`, then the primitive's operands as variables, and its attributes.

It returns a variable, or a tuple with one for each result and then for each mutated operand.
"""

Function = TypeVar("Function", bound=Rule)

RULES: dict[Primitive, Rule] = {}
OP_RULES: dict[Callable[..., Any], Rule] = {}  # The keys are the ops' bodies.


class Context(NamedTuple):
    """One call of a primitive. The shape and the dtype are those of its first result."""

    program: Program
    results: tuple[TensorMeta, ...]

    @property
    def shape(self) -> Shape:
        return self.results[0].shape

    @property
    def dtype(self) -> DType:
        return self.results[0].dtype.numpy


def rule(
    *primitives: Primitive, applies: Callable[[Call], bool] | None = None
) -> Callable[[Function], Function]:
    """Registers a rule for these primitives.

    A decomposition is traced through its formula if `applies` is false for the call.
    """

    def register(function: Function) -> Function:
        RULES.update(dict.fromkeys(primitives, function))
        vars(function).update({"applies": applies} if applies else {})
        return function

    return register


def op_rule(*ops: Callable[..., Any]) -> Callable[[Function], Function]:
    """Registers a rule that replaces the bodies of these ops or `exportable` functions."""

    def register(function: Function) -> Function:
        OP_RULES.update({vars(each)["__wrapped__"]: function for each in ops})
        return function

    return register


def require_opset(x: Var, least: int) -> None:
    if x.program.opset < least:
        raise InexpressibleError(f"it needs opset_version {least}, not {x.program.opset}")


def require_float(x: Var) -> None:
    if not x.is_float:
        raise InexpressibleError(f"ONNX has it only for floats, not for {x.dtype.name}")
