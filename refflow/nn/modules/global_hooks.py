"""Global hooks, which apply to every module and run before a module's own hooks."""

from __future__ import annotations

from collections import OrderedDict

from refflow.core.autograd.hooks import Hook, HookTable, RemovableHandle, add_hook

forward_pre: HookTable = OrderedDict()
forward: HookTable = OrderedDict()
backward_pre: HookTable = OrderedDict()
backward: HookTable = OrderedDict()
on_registration: dict[str, HookTable] = {
    table: OrderedDict() for table in ("_parameters", "_buffers", "_modules")
}

# These tables flag some of the hooks above by their id.
on_calls: HookTable = OrderedDict()
with_kwargs_ids: HookTable = OrderedDict()
always_called: HookTable = OrderedDict()
on_last_node: HookTable = OrderedDict()


def register_module_forward_pre_hook(hook: Hook) -> RemovableHandle:
    return add_hook(forward_pre, hook, False, on_calls)


def register_module_forward_hook(
    hook: Hook, *, with_kwargs: bool = False, always_call: bool = False
) -> RemovableHandle:
    notes = with_kwargs_ids if with_kwargs else None, always_called if always_call else None
    return add_hook(forward, hook, False, on_calls, *notes)


def register_module_full_backward_pre_hook(hook: Hook) -> RemovableHandle:
    return add_hook(backward_pre, hook, False, on_calls)


def register_module_full_backward_hook(hook: Hook) -> RemovableHandle:
    return add_hook(backward, hook, False, on_calls)


def register_module_backward_hook(hook: Hook) -> RemovableHandle:
    return add_hook(backward, hook, False, on_calls, on_last_node)


def register_module_parameter_registration_hook(hook: Hook) -> RemovableHandle:
    """Calls `hook(module, name, parameter)`, which may return a replacement to register."""
    return add_hook(on_registration["_parameters"], hook)


def register_module_buffer_registration_hook(hook: Hook) -> RemovableHandle:
    """Calls `hook(module, name, buffer)`, which may return a replacement to register."""
    return add_hook(on_registration["_buffers"], hook)


def register_module_module_registration_hook(hook: Hook) -> RemovableHandle:
    """Calls `hook(module, name, submodule)`, which may return a replacement to register."""
    return add_hook(on_registration["_modules"], hook)
