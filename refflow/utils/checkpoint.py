"""Activation checkpointing, which saves memory by recomputing part of the forward pass."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from refflow.autograd import Function, backward, enable_grad
from refflow.autograd.engine import is_selective_pass
from refflow.autograd.graph import saved_tensors_hooks
from refflow.core import random
from refflow.core.state import is_grad_enabled, thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.transforms import autocast
from refflow.utils.selective_checkpoint import (
    CheckpointPolicy,
    SelectiveCheckpointContext,
    create_selective_checkpoint_contexts,
)

__all__ = [
    "CheckpointError",
    "CheckpointPolicy",
    "SelectiveCheckpointContext",
    "checkpoint",
    "checkpoint_sequential",
    "create_selective_checkpoint_contexts",
    "noop_context_fn",
    "set_checkpoint_early_stop",
]

Contexts = Callable[[], tuple[AbstractContextManager[Any], AbstractContextManager[Any]]]


class CheckpointError(RuntimeError):
    """A checkpointed function behaved differently when it was recomputed."""


def noop_context_fn() -> tuple[AbstractContextManager[Any], AbstractContextManager[Any]]:
    return nullcontext(), nullcontext()


_early_stop: ContextVar[bool | None] = ContextVar("early_stop", default=None)


@contextmanager
def set_checkpoint_early_stop(enable: bool) -> Iterator[None]:
    """Overrides `early_stop` for the calls of `checkpoint` inside the block."""
    token = _early_stop.set(enable)
    try:
        yield
    finally:
        _early_stop.reset(token)


class _Circumstances:
    """The autocast settings and random state under which a function first ran."""

    def __init__(self, with_random: bool) -> None:
        self.autocast, self.overrides = thread.autocast, thread.overrides
        self.random = random.snapshot() if with_random else []

    @contextmanager
    def again(self) -> Iterator[None]:
        with random.fork_rng(enabled=bool(self.random)), autocast.using(self.autocast):
            random.restore(self.random)
            outer, thread.overrides = thread.overrides, self.overrides
            try:
                with enable_grad():
                    yield
            finally:
                thread.overrides = outer


def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    use_reentrant: bool | None = None,
    context_fn: Contexts = noop_context_fn,
    determinism_check: str = "default",
    debug: bool = False,
    early_stop: bool = True,
    **kwargs: Any,
) -> Any:
    """Calls `function(*args)` and saves only its arguments. `backward` then calls it again.

    The second call draws the same random numbers, unless `preserve_rng_state=False`. With
    `use_reentrant=False` the graph is recorded as usual, and only its saved tensors are recomputed.
    With True, the default, the whole call is one node. It then takes no keyword arguments and does
    not work with `autograd.grad`.
    """
    circumstances = _Circumstances(kwargs.pop("preserve_rng_state", True))
    if use_reentrant is None or use_reentrant:
        if kwargs or debug or context_fn is not noop_context_fn:
            given = ", ".join(kwargs) or ("debug" if debug else "context_fn")
            raise ValueError(f"checkpoint(): {given} needs use_reentrant=False")
        if is_grad_enabled() and not any(getattr(x, "requires_grad", False) for x in args):
            warnings.warn("no argument requires grad, so no gradient will pass", stacklevel=2)
        return _Reentrant.apply(function, circumstances, *args)
    if determinism_check not in ("default", "none"):
        raise ValueError(
            f"checkpoint(): determinism_check is 'default' or 'none', not {determinism_check!r}"
        )
    first, second = context_fn()
    if (override := _early_stop.get()) is not None:
        early_stop = override

    def repeat() -> None:
        with circumstances.again(), second:
            function(*args, **kwargs)

    dropped = _Dropped(repeat, args, early_stop, checks=determinism_check != "none")
    with saved_tensors_hooks(dropped.drop, dropped.fetch), first:
        return function(*args, **kwargs)


class _AllFound(BaseException):
    """Stops the recomputation early, once every saved tensor has been found."""


class _Dropped:
    """Drops the tensors that a function saves, and recomputes all of them when one is needed."""

    def __init__(
        self, repeat: Callable[[], None], args: Sequence[Any], early_stop: bool, checks: bool
    ) -> None:
        self.repeat, self.early_stop, self.checks = repeat, early_stop, checks
        self.versions = [(x, x._version) for x in args if isinstance(x, Tensor)]
        self.metas: list[TensorMeta] = []
        self.found: dict[int, Tensor] = {}

    def drop(self, tensor: Tensor) -> int:
        self.metas.append(tensor._desc)
        return len(self.metas) - 1

    def fetch(self, number: int) -> Tensor:
        if number not in self.found:
            self.found = dict(enumerate(self._made_again()))
        return self.found.pop(number)

    def _made_again(self) -> list[Tensor]:
        if any(x._version != version for x, version in self.versions):
            raise CheckpointError(
                "an argument of checkpoint() was modified by an inplace operation"
            )
        made: list[Tensor] = []

        def keep(tensor: Tensor) -> Tensor:
            made.append(tensor.detach() if tensor.requires_grad else tensor)
            versions.append(tensor._version)
            if self.early_stop and len(made) == len(self.metas):
                raise _AllFound
            return made[-1]

        versions: list[int] = []
        with suppress(_AllFound), saved_tensors_hooks(keep, lambda tensor: tensor):
            self.repeat()
        if [x._version for x in made] != versions:
            raise CheckpointError("a saved tensor has been modified by an inplace operation")
        before, now = (
            [(each.shape, each.dtype, each.device) if self.checks else () for each in metas]
            for metas in (self.metas, [x._desc for x in made])
        )
        if before != now:
            raise CheckpointError(
                f"the checkpointed function saved other tensors when run again: first {before}, "
                f"then {now}"
            )
        return made


class _Reentrant(Function):
    @staticmethod
    def forward(
        ctx: Any, function: Callable[..., Any], circumstances: _Circumstances, *args: Any
    ) -> Any:
        ctx.function, ctx.circumstances = function, circumstances
        ctx.others = [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in args])
        return function(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if is_selective_pass():
            raise RuntimeError(
                "a checkpoint with use_reentrant=True works with neither autograd.grad() nor "
                "backward(inputs=...), because it adds to every leaf; pass use_reentrant=False"
            )
        args = [
            other if x is None else x.detach().requires_grad_(x.requires_grad)
            for x, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        with ctx.circumstances.again():
            returned = ctx.function(*args)
        outputs = returned if isinstance(returned, tuple) else (returned,)
        pairs = [p for p in zip(outputs, grads, strict=True) if getattr(p[0], "requires_grad", 0)]
        if not pairs:
            raise RuntimeError("no result of the checkpointed function requires grad")
        backward([y for y, _ in pairs], [grad for _, grad in pairs])
        return None, None, *(x.grad if isinstance(x, Tensor) else None for x in args)


def checkpoint_sequential(
    functions: Any, segments: int, input: Any, use_reentrant: bool | None = None, **kwargs: Any
) -> Any:
    """Calls the functions in turn, with a `checkpoint` around each segment but the last."""
    if unknown := kwargs.keys() - {"preserve_rng_state"}:
        raise ValueError(f"checkpoint_sequential(): unexpected keywords {sorted(unknown)}")
    steps = list(functions)
    if not 1 <= segments <= len(steps):
        raise ValueError(f"cannot cut {len(steps)} functions into {segments} segments")
    length = len(steps) // segments

    def run(x: Any, start: int, end: int) -> Any:
        for step in steps[start:end]:
            x = step(x)
        return x

    last = length * (segments - 1)
    for start in range(0, last, length):
        input = checkpoint(run, input, start, start + length, use_reentrant=use_reentrant, **kwargs)
    return run(input, last, len(steps))
