"""The part of `Module` that calls `forward` and the hooks around it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from refflow.core.autograd.hooks import Hook, HookTable, RemovableHandle, add_hook
from refflow.nn.modules import global_hooks
from refflow.nn.modules.backward_hooks import WatchedCall, watch_last_node
from refflow.nn.modules.global_hooks import on_calls
from refflow.nn.modules.tree import Tree


class Hooked(Tree):
    _forward_pre_hooks: HookTable
    _forward_pre_hooks_with_kwargs: HookTable
    _forward_hooks: HookTable
    _forward_hooks_with_kwargs: HookTable
    _forward_hooks_always_called: HookTable
    _backward_pre_hooks: HookTable
    _backward_hooks: HookTable
    _is_full_backward_hook: bool | None

    def _blank_state(self) -> dict[str, Any]:
        names = [name for name in Hooked.__annotations__ if "_hooks" in name]
        tables: dict[str, Any] = {name: OrderedDict() for name in names}
        return super()._blank_state() | tables | {"_is_full_backward_hook": None}

    def _no_forward(self, *input: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"the module {type(self).__name__} does not define forward")

    forward: Callable[..., Any] = _no_forward  # This type lets a subclass have any signature.

    def _call_impl(self, /, *args: Any, **kwargs: Any) -> Any:
        state = self.__dict__
        if (
            on_calls
            or state["_forward_pre_hooks"]
            or state["_forward_hooks"]
            or state["_backward_pre_hooks"]
            or state["_backward_hooks"]
        ):
            return self._call_with_hooks(args, kwargs)
        return self.forward(*args, **kwargs)

    __call__ = _call_impl

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_call_impl" in vars(cls) and cls.__call__.__name__ == "_call_impl":
            type.__setattr__(cls, "__call__", cls._call_impl)

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        output, called = None, set()

        def after(key: int, hook: Hook) -> Any:
            called.add(key)
            wants_kwargs = key in self._forward_hooks_with_kwargs
            shown = (kwargs,) if wants_kwargs or key in global_hooks.with_kwargs_ids else ()
            changed = hook(self, args, *shown, output)
            return output if changed is None else changed

        try:
            for key, hook in (*global_hooks.forward_pre.items(), *self._forward_pre_hooks.items()):
                args, kwargs = self._before(key, hook, args, kwargs)
            pre_hooks, full_hooks, node_hooks = self._backward_hooks_by_kind()
            watched = WatchedCall(self, pre_hooks, full_hooks) if pre_hooks or full_hooks else None
            args = watched.inputs(args) if watched else args
            output = self.forward(*args, **kwargs)
            for key, hook in (*global_hooks.forward.items(), *self._forward_hooks.items()):
                output = after(key, hook)
        except Exception:
            always = {*global_hooks.always_called, *self._forward_hooks_always_called} - called
            for key, hook in (*global_hooks.forward.items(), *self._forward_hooks.items()):
                try:
                    output = after(key, hook) if key in always else output
                except Exception as second:  # This must not hide the first error.
                    warnings.warn(f"a hook with always_call also failed: {second}", stacklevel=3)
            raise
        if node_hooks:
            watch_last_node(self, output, node_hooks)
        return watched.outputs(output) if watched else output

    def _before(
        self, key: int, hook: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        if key not in self._forward_pre_hooks_with_kwargs:
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        elif (changed := hook(self, args, kwargs)) is not None:
            if not isinstance(changed, tuple) or len(changed) != 2:
                raise RuntimeError(
                    f"a pre-hook with_kwargs must return None or (args, kwargs), not {changed!r}"
                )
            args, kwargs = changed
        return args, kwargs

    def _backward_hooks_by_kind(self) -> tuple[list[Hook], list[Hook], list[Hook]]:
        full: list[Hook] = []
        on_node: list[Hook] = []
        for key, hook in global_hooks.backward.items():
            (on_node if key in global_hooks.on_last_node else full).append(hook)
        (full if self._is_full_backward_hook else on_node).extend(self._backward_hooks.values())
        pre = [*global_hooks.backward_pre.values(), *self._backward_pre_hooks.values()]
        return pre, full, on_node

    def register_forward_pre_hook(
        self, hook: Hook, *, prepend: bool = False, with_kwargs: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. The hook may return new arguments.

        If `with_kwargs` is set, the call is `hook(module, args, kwargs)`, and it returns both or
        None.
        """
        note = self._forward_pre_hooks_with_kwargs if with_kwargs else None
        return add_hook(self._forward_pre_hooks, hook, prepend, note)

    def register_forward_hook(
        self,
        hook: Hook,
        *,
        prepend: bool = False,
        with_kwargs: bool = False,
        always_call: bool = False,
    ) -> RemovableHandle:
        """Calls `hook(module, args, [kwargs,] output)` after `forward`. It may return a new output.

        With `always_call` the hook also runs when `forward` raises.
        """
        return add_hook(
            self._forward_hooks,
            hook,
            prepend,
            self._forward_hooks_with_kwargs if with_kwargs else None,
            self._forward_hooks_always_called if always_call else None,
        )

    def register_full_backward_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_outputs)` before the backward pass. It may return
        new gradients.
        """
        return add_hook(self._backward_pre_hooks, hook, prepend)

    def register_full_backward_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(module, grad_inputs, grad_outputs)`, which may return new `grad_inputs`.

        Only positional arguments count as inputs. Inputs and outputs must not be modified in place.
        """
        return self._add_backward_hook(hook, prepend, is_full=True)

    def register_backward_hook(self, hook: Hook) -> RemovableHandle:
        """Like `register_full_backward_hook`, but it sees only the module's last op."""
        return self._add_backward_hook(hook, False, is_full=False)

    def _add_backward_hook(self, hook: Hook, prepend: bool, is_full: bool) -> RemovableHandle:
        if self._is_full_backward_hook not in (None, is_full):
            raise RuntimeError("one module cannot have both full and plain backward hooks")
        self._is_full_backward_hook = is_full
        return add_hook(self._backward_hooks, hook, prepend)
