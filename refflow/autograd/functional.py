"""Jacobians, Hessians and their products with vectors, computed by repeated backward passes.

`func` takes one or more tensors and returns a tensor or a tuple, and each result is nested in the
same way. If an output does not depend on an input, the derivative is zero, or an error with
`strict`. `vectorize` and the strategy arguments do not change the results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.autograd.engine import grad
from refflow.autograd.grad_mode import enable_grad
from refflow.core.tensor import Tensor
from refflow.ops.creation.factories import eye, ones_like, zeros_like
from refflow.ops.shape.joining import stack

__all__ = ["hessian", "hvp", "jacobian", "jvp", "vhp", "vjp"]

Function = Callable[..., Any]
Tensors = tuple[Tensor, ...]


def _tensors(name: str, given: Any) -> Tensors:
    found = given if isinstance(given, tuple) else (given,)
    for position, x in enumerate(found):
        if not isinstance(x, Tensor):
            kind = type(x).__name__
            raise TypeError(f"{name} must be a tensor or a tuple of them, but {position} is {kind}")
    return found


def _check_method(strategy: str, vectorize: bool, strict: bool) -> None:
    if strategy not in ("forward-mode", "reverse-mode"):
        raise AssertionError(f"the strategy is 'forward-mode' or 'reverse-mode', not {strategy!r}")
    if strict and vectorize:
        raise RuntimeError("strict=True cannot be combined with vectorize=True")


class _Call:
    """Evaluates a function on aliases of its inputs, so that the caller's `.grad` stays
    unchanged.
    """

    def __init__(self, func: Function, inputs: Any, create_graph: bool, strict: bool) -> None:
        self.create_graph, self.strict, self.given = create_graph, strict, inputs
        self.inputs = tuple(
            x.view_as(x) if create_graph and x.requires_grad else x.detach().requires_grad_()
            for x in _tensors("inputs", inputs)
        )
        self.returned = func(*self.inputs)
        self.outputs = _tensors("the function's result", self.returned)

    def pull(
        self, outputs: Tensors, inputs: Tensors, weights: Sequence[Any], again: bool = False
    ) -> Tensors:
        """Computes the VJP `Σ weights · ∂outputs/∂inputs`. `again` makes it differentiable."""
        pairs = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
        found: Sequence[Tensor | None] = [None] * len(inputs)
        if pairs:
            ys, ws = zip(*pairs, strict=True)
            found = grad(ys, inputs, ws, True, again or self.create_graph, allow_unused=True)
        if self.strict and (len(pairs) < len(outputs) or any(each is None for each in found)):
            raise RuntimeError("an output is independent of an input, which strict=True refuses")
        return tuple(zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True))

    def push(self, outputs: Tensors, directions: Tensors) -> Tensors:
        """Computes the JVP `Σ ∂outputs/∂inputs · directions`, as the gradient of a VJP."""
        weights = tuple(zeros_like(y, requires_grad=True) for y in outputs)
        return self.pull(self.pull(outputs, self.inputs, weights, again=True), weights, directions)

    def gradient(self) -> Tensors:
        if isinstance(self.returned, tuple) or self.returned.numel() != 1:
            raise RuntimeError("the function must return a single tensor with one element")
        return self.pull(self.outputs, self.inputs, [None], again=True)

    def jacobian(self, y: Tensor) -> Tensors:
        units = eye(y.numel(), dtype=y.dtype, device=y.device).view(y.numel(), *y.shape)
        rows = [self.pull((y,), self.inputs, [unit]) for unit in units]
        return tuple(
            (stack([row[at] for row in rows]) if rows else x.new_empty(0)).view(y.shape + x.shape)
            for at, x in enumerate(self.inputs)
        )

    def shaped(self, values: Sequence[Any], like: Any) -> Any:
        """Returns a tuple if `like` is one. The values are detached unless
        `create_graph` is set.
        """
        kept = [
            v.detach() if isinstance(v, Tensor) and not self.create_graph else v for v in values
        ]
        return tuple(kept) if isinstance(like, tuple) else kept[0]

    def with_outputs(self, values: Tensors, like: Any) -> tuple[Any, Any]:
        return self.shaped(self.outputs, self.returned), self.shaped(values, like)


def _vectors(v: Any, like: Tensors) -> Tensors:
    if v is None:
        if len(like) != 1 or like[0].numel() != 1:
            raise RuntimeError("v can be left out only where it would be a single number")
        return (ones_like(like[0]),)
    found = _tensors("v", v)
    shapes, wanted = ([tuple(x.shape) for x in each] for each in (found, like))
    if shapes != wanted:
        raise RuntimeError(f"v must have the shapes {wanted}, not {shapes}")
    return found


@enable_grad()
def vjp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Returns the function's result, and the product of `v` with its Jacobian."""
    call = _Call(func, inputs, create_graph, strict)
    found = call.pull(call.outputs, call.inputs, _vectors(v, call.outputs))
    return call.with_outputs(found, inputs)


@enable_grad()
def jvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Returns the function's result, and the product of its Jacobian with `v`."""
    call = _Call(func, inputs, create_graph, strict)
    return call.with_outputs(call.push(call.outputs, _vectors(v, call.inputs)), call.returned)


@enable_grad()
def vhp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Returns a scalar function's result, and the product of `v` with its Hessian."""
    call = _Call(func, inputs, create_graph, strict)
    found = call.pull(call.gradient(), call.inputs, _vectors(v, call.inputs))
    return call.with_outputs(found, inputs)


@enable_grad()
def hvp(
    func: Function, inputs: Any, v: Any = None, create_graph: bool = False, strict: bool = False
) -> tuple[Any, Any]:
    """Returns a scalar function's result, and the product of its Hessian with `v`.
    `vhp` is faster.
    """
    call = _Call(func, inputs, create_graph, strict)
    return call.with_outputs(call.push(call.gradient(), _vectors(v, call.inputs)), inputs)


@enable_grad()
def jacobian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    strategy: str = "reverse-mode",
) -> Any:
    """Returns the Jacobian of each output for each input, with the output's dims first."""
    _check_method(strategy, vectorize, strict)
    call = _Call(func, inputs, create_graph, strict)
    return call.shaped([call.shaped(call.jacobian(y), inputs) for y in call.outputs], call.returned)


@enable_grad()
def hessian(
    func: Function,
    inputs: Any,
    create_graph: bool = False,
    strict: bool = False,
    vectorize: bool = False,
    outer_jacobian_strategy: str = "reverse-mode",
) -> Any:
    """Returns the Hessian of a scalar function, which is the Jacobian of its gradient."""
    _check_method(outer_jacobian_strategy, vectorize, strict)
    call = _Call(func, inputs, create_graph, strict)
    return call.shaped([call.shaped(call.jacobian(g), inputs) for g in call.gradient()], inputs)
