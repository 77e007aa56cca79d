"""`Function`, with which users define an op that has a custom gradient."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from refflow.autograd.grad_mode import no_grad
from refflow.core.autograd import view_history
from refflow.core.autograd.nodes import Edge, Node, unbroadcast
from refflow.core.autograd.saved import Saved, save
from refflow.core.dispatch.function_modes import call_overridable, without_last
from refflow.core.dispatch.primitive_modes import function_transforms
from refflow.core.state import is_grad_enabled, thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.creation.factories import zeros
from refflow.ops.rules.dims import broadcasts_to


class FunctionCtx(Node):
    """The `ctx` of one call, which is also its node in the graph. Any attribute can be
    set on it.
    """

    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        self._function = function
        self._metas = [x._desc if isinstance(x, Tensor) else None for x in args]
        self.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
        tensors = [x for x in args if isinstance(x, Tensor)]
        super().__init__(tuple(x._current_edge() if is_grad_enabled() else None for x in tensors))
        self._results: list[TensorMeta | None] = []
        self._saved: list[Saved | None] | None = []
        self._to_save: Sequence[Tensor | None] = ()
        self._dirty: Sequence[Tensor] = ()
        self._constant: Sequence[Tensor] = ()
        self._materializes = True
        self._constant_outputs: set[int] = set()
        self._for_forward: Sequence[Tensor | None] = ()
        self._pending_jvps = 0  # The levels of forward mode that have yet to call `jvp`.
        self._lent: Sequence[Tensor | None] | None = None

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Saves tensors for `backward`, which reads them from `saved_tensors`."""
        for position, x in enumerate(tensors):
            if x is not None and not isinstance(x, Tensor):
                raise TypeError(f"save_for_backward(): argument {position} is {type(x).__name__}")
        self._to_save = tensors

    def save_for_forward(self, *tensors: Tensor | None) -> None:
        """Saves tensors for `jvp`, which reads them from `saved_tensors`."""
        self._for_forward = tensors

    @contextmanager
    def _lending(self, tensors: Sequence[Tensor | None]) -> Iterator[None]:
        """Makes these the `saved_tensors` inside the block."""
        outer, self._lent = self._lent, tensors
        try:
            yield
        finally:
            self._lent = outer

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        if self._lent is not None:
            return tuple(self._lent)
        if self._saved is None:
            raise self.released()
        return tuple(saved and saved.unpack(self) for saved in self._saved)

    def mark_dirty(self, *tensors: Tensor) -> None:
        """Declares the inputs that `forward` modified in place. It must also return them."""
        self._dirty = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        """Declares the outputs that have no gradient."""
        self._constant = tensors

    def set_materialize_grads(self, value: bool) -> None:
        """Sets whether `backward` gets zeros, instead of None, for an output that was not used."""
        self._materializes = value

    @property
    def outputs(self) -> int:
        return len(self._results)

    def name(self) -> str:
        return f"{self._function.__name__}Backward"

    def release(self) -> None:
        if self._saved:
            self._saved = None

    @property
    def is_released(self) -> bool:
        return self._saved is None

    def takes_undefined(self) -> bool:
        return True

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        given = [
            zeros(meta.shape, dtype=meta.dtype, device=meta.device)
            if grad is None and meta and self._materializes
            else grad
            for grad, meta in zip(grads, self._results, strict=True)
        ]
        found = self._differentiate(given)
        count = len(self._metas)
        if len(found) < count or any(extra is not None for extra in found[count:]):
            raise RuntimeError(f"{self.name()} returned {len(found)} gradients for {count} inputs")
        checked = [self._checked(position, found[position]) for position in range(count)]
        return [grad for grad, meta in zip(checked, self._metas, strict=True) if meta]

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        returned = self._function.backward(self, *grads)
        return returned if isinstance(returned, tuple) else (returned,)

    def _checked(self, position: int, grad: Any) -> Tensor | None:
        meta, what = self._metas[position], f"{self.name()} returned for input {position}"
        if grad is None:
            return None
        if meta is None:
            raise RuntimeError(f"{what} a gradient, but that input is not a tensor")
        if not isinstance(grad, Tensor):
            raise TypeError(f"{what} {type(grad).__name__}, not a tensor or None")
        if not self.needs_input_grad[position]:
            return None
        if not broadcasts_to(meta.shape, grad.shape):
            raise RuntimeError(f"{what} a gradient of shape {tuple(grad.shape)}, not {meta.shape}")
        return unbroadcast(grad, meta)

    def _connected(self, args: Sequence[Any], returned: Any) -> Any:
        if isinstance(returned, tuple):
            return tuple(self._record(args, returned))
        return self._record(args, [returned])[0]

    def _record(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        """Attaches the outputs of `forward` to this node, and saves the requested tensors."""
        dirty, constant = ({id(x) for x in each} for each in (self._dirty, self._constant))
        if not dirty <= {id(x) for x in results} & {id(x) for x in args}:
            raise RuntimeError(
                f"{self._function.__name__}: a dirty tensor must be an input and an output"
            )
        for x in self._dirty:
            x._counter.version += 1
        self._results = [x._desc if isinstance(x, Tensor) else None for x in results]
        inputs, connected = {id(x) for x in args}, list(results)
        made_here: dict[int, int] = {}
        for position, x in enumerate(results) if any(self.inputs) else ():
            if not isinstance(x, Tensor):
                continue
            edge = (self, position) if x.dtype.is_inexact and id(x) not in constant else None
            # The same tensor is returned twice.
            if edge and id(x) in made_here and id(x) not in dirty:
                x._attach(edge)
            else:
                connected[position] = _connect(x, edge, id(x) in inputs, id(x) in dirty)
            if edge and connected[position] is x:
                made_here[id(x)] = position
        if any(self.inputs):
            self._saved = [_save(x, made_here.get(id(x))) for x in self._to_save]
        self._constant_outputs = {at for at, x in enumerate(results) if id(x) in constant}
        self._for_forward = (self._for_forward or self._to_save) if self._pending_jvps else ()
        self._to_save = self._dirty = self._constant = ()
        return connected


def _save(tensor: Tensor | None, output: int | None) -> Saved | None:
    if tensor is None:
        return None
    return save(tensor, output, as_it_is=output is None)


def _connect(result: Tensor, edge: Edge | None, is_input: bool, is_dirty: bool) -> Tensor:
    if is_dirty:
        view_history.check_recordable(result)
        view_history.rebase(result, edge, is_operand=True)
        return result
    if edge is None:
        return result.detach() if result.requires_grad else result
    if result._is_sparse_layout:
        vars(edge[0])["takes_sparse"], result = True, result._alias()
    elif is_input:  # The input must keep its own history.
        with no_grad():
            result = result.view_as(result)
    elif result._edge is not None:
        result = result.detach()
    if result._base is not None:
        result._restriction, result._edge_version = view_history.CUSTOM, result._version
    result._attach(edge)
    return result


class Function:
    """Subclass this with static `forward` and `backward` methods, and call `apply`.

    `forward(ctx, *args)` is not recorded. It may leave out `ctx` if the class defines
    `setup_context(ctx, inputs, output)`. `backward(ctx, *grads)` takes a gradient for each output,
    and returns a gradient or None for each argument.
    """

    generate_vmap_rule = False  # The rule is generated whenever `vmap` is not overridden.

    @staticmethod
    def forward(*args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError("a Function must define forward")

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> Any:
        raise NotImplementedError("this Function has no setup_context")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise NotImplementedError("a Function must define backward to be differentiated")

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        """Maps the inputs' tangents to the outputs'. By default it is derived from `backward`."""
        raise NotImplementedError("this Function has no jvp")

    @staticmethod
    def vmap(info: Any, in_dims: Any, *args: Any) -> Any:
        """Returns the outputs for a whole batch, and their batch dims.

        By default `forward`, `backward` and `jvp` are themselves mapped over the batch.
        """
        raise NotImplementedError("this Function has no vmap rule")

    @classmethod
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        is_split = cls.setup_context is not Function.setup_context
        if is_split or kwargs:
            bound = inspect.signature(cls.forward).bind(*[None] * (not is_split), *args, **kwargs)
            if is_split:
                bound.apply_defaults()
            args, kwargs = bound.args[not is_split :], bound.kwargs
        return call_overridable(run_function, args, (cls, args, kwargs))


NewCtx = Callable[[type[Function], Sequence[Any]], FunctionCtx]


def run_function(
    function: type[Function],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    new_ctx: NewCtx = FunctionCtx,
) -> Any:
    """Runs `forward`, and records the call with a node from `new_ctx`."""
    stack = thread.primitive_modes
    for mode in function_transforms() if stack else ():
        if mode.involves(args):
            from refflow.autograd.function_transforms import run_transformed

            try:
                thread.primitive_modes = without_last(stack, mode)
                return run_transformed(mode, function, args, kwargs, new_ctx)
            finally:
                thread.primitive_modes = stack
    ctx = new_ctx(function, args)
    return ctx._connected(args, run_forward(ctx, args, kwargs))


def run_forward(ctx: FunctionCtx, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    function = ctx._function
    with no_grad():
        if function.setup_context is Function.setup_context:
            return function.forward(ctx, *args, **kwargs)
        returned = function.forward(*args, **kwargs)
        function.setup_context(ctx, args, returned)
        return returned


class _Undifferentiable(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Any) -> Any:
        raise RuntimeError("cannot differentiate twice a function marked with @once_differentiable")


def once_differentiable(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Marks a `backward` that is not differentiable, so that a second derivative raises
    an error.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *grads: Any) -> Any:
        with no_grad():
            found = backward(ctx, *grads)
        if not (is_grad_enabled() and any(x is not None and x.requires_grad for x in grads)):
            return found
        return tuple(
            x if x is None else _Undifferentiable.apply(x.detach().requires_grad_())
            for x in (found if isinstance(found, tuple) else [found])
        )

    return guarded
