"""Module backward hooks, which see the gradients that enter and leave one call of a module."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refflow.autograd.function import Function
from refflow.core.autograd.hooks import Hook
from refflow.core.messages import warn
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor

Grads = tuple[Tensor | None, ...]


class _Tap(Function):
    """An identity function whose gradients pass through a callback."""

    @staticmethod
    def forward(ctx: Any, callback: Any, fills_in: bool, *tensors: Tensor) -> Any:
        ctx.callback = callback
        ctx.set_materialize_grads(fills_in)
        ctx.mark_non_differentiable(*(x for x in tensors if not x.requires_grad))
        return tensors

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        return None, None, *ctx.callback(grads)


def _tapped(
    values: Sequence[Any], callback: Callable[[Grads], Grads], fills_in: bool
) -> Sequence[Any]:
    """Routes the values' gradients through `callback`. Without gradients it returns `values`."""
    places = [i for i, x in enumerate(values) if isinstance(x, Tensor)]
    if not is_grad_enabled() or not any(values[i].requires_grad for i in places):
        return values
    count = len(values)

    def relay(grads: Grads) -> list[Tensor | None]:
        by_place = dict(zip(places, grads, strict=True))
        changed = callback(tuple(by_place.get(i) for i in range(count)))
        return [changed[i] for i in places]

    taps = dict(zip(places, _Tap.apply(relay, fills_in, *(values[i] for i in places)), strict=True))
    return tuple(taps.get(i, x) for i, x in enumerate(values))


class WatchedCall:
    """The backward hooks of one call. Pass the call's positional arguments, then its result."""

    def __init__(self, module: Any, pre_hooks: list[Hook], hooks: list[Hook]) -> None:
        self.module, self.pre_hooks, self.hooks = module, pre_hooks, hooks
        self.grad_outputs: Grads | None = None
        # The number of inputs, if none of them has a gradient.
        self.constant_inputs: int | None = None

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        tapped = _tapped(args, self._leave, fills_in=True)
        self.constant_inputs = len(args) if tapped is args else None
        return tuple(tapped)

    def outputs(self, result: Any) -> Any:
        if not isinstance(result, Tensor | tuple):
            warn(f"backward hooks do not run for a module that returns a {type(result).__name__}")
        if not isinstance(result, tuple):
            return _tapped([result], self._enter, fills_in=False)[0]
        tapped = _tapped(result, self._enter, fills_in=False)
        return type(result)(*tapped) if hasattr(result, "_fields") else tapped

    def _through(self, hooks: list[Hook], grads: Grads, *more: Grads) -> Grads:
        for hook in hooks:
            if (changed := hook(self.module, grads, *more)) is None:
                continue
            if len(changed) != len(grads):
                raise RuntimeError(
                    f"a backward hook returned {len(changed)} gradients in place of {len(grads)}"
                )
            grads = tuple(changed)
        return grads

    def _enter(self, grads: Grads) -> Grads:
        self.grad_outputs = grads = self._through(self.pre_hooks, grads)
        if self.constant_inputs is not None and any(
            grad is not None for grad in self._leave((None,) * self.constant_inputs)
        ):
            raise RuntimeError("a backward hook returned a gradient, but no input requires one")
        return grads

    def _leave(self, grads: Grads) -> Grads:
        grad_outputs, self.grad_outputs = self.grad_outputs, None
        if grad_outputs is None:  # A second derivative arrives here without passing the outputs.
            return grads
        return self._through(self.hooks, grads, grad_outputs)


def watch_last_node(module: Any, result: Any, hooks: list[Hook]) -> None:
    """Registers deprecated backward hooks, which see only the op that made the first output."""
    while result is not None and not isinstance(result, Tensor):
        result = next(iter(result.values() if isinstance(result, dict) else result), None)
    if result is not None and result.grad_fn is not None:
        for hook in hooks:
            result.grad_fn.register_hook(functools.partial(hook, module))
