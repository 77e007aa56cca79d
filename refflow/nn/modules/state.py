"""The part of `Module` that saves its state as a flat dictionary, and loads it again."""

from __future__ import annotations

import functools
import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from refflow.autograd import no_grad
from refflow.core.autograd.hooks import Hook, HookTable, RemovableHandle, add_hook
from refflow.core.messages import warn
from refflow.core.tensor import Tensor
from refflow.nn.modules.tree import Tree
from refflow.nn.parameter import Parameter, is_lazy

_EXTRA_STATE_KEY_SUFFIX = "_extra_state"
_ASSIGN = "assign_to_params_buffers"  # This key passes `assign=` to `_load_from_state_dict`.

State = dict[str, Any]


class _IncompatibleKeys(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]

    def __repr__(self) -> str:
        if not self.missing_keys and not self.unexpected_keys:
            return "<All keys matched successfully>"
        return f"_IncompatibleKeys(missing_keys={self[0]}, unexpected_keys={self[1]})"


class _WrappedHook:
    """Passes a module as the first argument of a hook, while holding it only weakly."""

    def __init__(self, hook: Hook, module: Stateful | None = None) -> None:
        self.hook, self.module = hook, None if module is None else weakref.ref(module)

    def __call__(self, *args: Any) -> Any:
        return self.hook(self.module(), *args) if self.module else self.hook(*args)

    def __getstate__(self) -> State:
        module = self.module() if self.module else None
        return {"hook": self.hook, "with_module": module is not None, "module": module}

    def __setstate__(self, state: State | tuple[Hook, Stateful]) -> None:
        given = state if isinstance(state, tuple) else (state["hook"], state.get("module"))
        _WrappedHook.__init__(self, *given)


_WithModule = _WrappedHook  # Pickles of 0.1.0 use this name, with a tuple as the state.


def _in_place_only(hook: Hook, *args: Any) -> None:
    if hook(*args) is not None:
        raise RuntimeError("a state_dict post-hook must edit the dictionary, and return None")


class Stateful(Tree):
    # This is saved in `_metadata`, so that a class can recognise its older checkpoints.
    _version = 1
    _state_dict_pre_hooks: HookTable
    _state_dict_hooks: HookTable
    _load_state_dict_pre_hooks: HookTable
    _load_state_dict_post_hooks: HookTable

    def _blank_state(self) -> dict[str, Any]:
        return super()._blank_state() | {name: OrderedDict() for name in Stateful.__annotations__}

    def get_extra_state(self) -> Any:
        """Override this and `set_extra_state` to keep any picklable object in the `state_dict`."""
        raise RuntimeError(f"{type(self).__name__} does not define get_extra_state")

    def set_extra_state(self, state: Any) -> None:
        raise RuntimeError(f"{type(self).__name__} does not define set_extra_state")

    def _own_state(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in (*self._parameters.items(), *self._buffers.items()):
            if tensor is not None and name not in self._non_persistent_buffers_set:
                yield name, tensor

    # Saving

    def register_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, prefix, keep_vars)` before this module is saved."""
        return add_hook(self._state_dict_pre_hooks, hook)

    def register_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, state_dict, prefix, local_metadata)`, which may edit the state."""
        return add_hook(self._state_dict_hooks, functools.partial(_in_place_only, hook))

    def _register_state_dict_hook(self, hook: Hook) -> RemovableHandle:
        """Like `register_state_dict_post_hook`, but the root module's hook may return a
        new dict.
        """
        return add_hook(self._state_dict_hooks, hook)

    def _save_to_state_dict(self, destination: State, prefix: str, keep_vars: bool) -> None:
        """Adds the entries of this module, but not those of its children."""
        for name, tensor in self._own_state():
            destination[prefix + name] = tensor if keep_vars or is_lazy(tensor) else tensor.detach()
        if type(self).get_extra_state is not Stateful.get_extra_state:
            destination[prefix + _EXTRA_STATE_KEY_SUFFIX] = self.get_extra_state()

    def state_dict(
        self,
        *args: Any,
        destination: State | None = None,
        prefix: str = "",
        keep_vars: bool = False,
    ) -> State:
        """Returns each parameter and persistent buffer by its dotted name, detached but
        not copied.
        """
        named: list[Any] = [destination, prefix, keep_vars]
        destination, prefix, keep_vars = [*args, *named[len(args) :]]
        if destination is None:
            destination = OrderedDict()
            vars(destination)["_metadata"] = OrderedDict()
        metadata = {"version": self._version}
        getattr(destination, "_metadata", {})[prefix[:-1]] = metadata
        for hook in list(self._state_dict_pre_hooks.values()):
            hook(self, prefix, keep_vars)
        self._save_to_state_dict(destination, prefix, keep_vars)
        for name, child in self._modules.items():
            if child is not None:
                below = f"{prefix}{name}."
                child.state_dict(destination=destination, prefix=below, keep_vars=keep_vars)
        state: State = destination
        for hook in list(self._state_dict_hooks.values()):
            if (changed := hook(self, state, prefix, metadata)) is not None:
                state = changed
        return state

    # Loading

    def register_load_state_dict_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook` with the module and the arguments of `_load_from_state_dict`."""
        return self._register_load_state_dict_pre_hook(hook, with_module=True)

    def _register_load_state_dict_pre_hook(
        self, hook: Hook, with_module: bool = False
    ) -> RemovableHandle:
        hook = _WrappedHook(hook, self) if with_module else hook
        return add_hook(self._load_state_dict_pre_hooks, hook)

    def register_load_state_dict_post_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(module, incompatible_keys)`, which may edit those lists."""
        return add_hook(self._load_state_dict_post_hooks, hook)

    def _load_from_state_dict(
        self,
        state_dict: State,
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Loads the entries of this module, and appends any problems to the three lists."""
        reports = missing_keys, unexpected_keys, error_msgs
        for hook in list(self._load_state_dict_pre_hooks.values()):
            hook(state_dict, prefix, local_metadata, strict, *reports)
        own: dict[str, Tensor | None] = dict(self._own_state())
        if type(self).set_extra_state is not Stateful.set_extra_state:
            own[_EXTRA_STATE_KEY_SUFFIX] = None
        assign = local_metadata.get(_ASSIGN, False)
        for name, old in own.items():
            if (key := prefix + name) not in state_dict:
                missing_keys.extend([key] if strict else [])
            elif old is None:
                self.set_extra_state(state_dict[key])
            elif problem := _misfit(key, state_dict[key], old, assign):
                error_msgs.append(problem)
            else:
                if old.is_meta and not (assign or state_dict[key].is_meta):
                    warn(f"{key} is on the meta device, so its values are lost; pass assign=True")
                self._load_tensor(name, old, state_dict[key], assign)
        for key in state_dict if strict else ():
            if key.startswith(prefix):
                name, is_deeper, _ = key[len(prefix) :].partition(".")
                if name not in (self._modules if is_deeper else own):
                    unexpected_keys.append(key)

    @no_grad()
    def _load_tensor(self, name: str, old: Tensor, new: Tensor, assign: bool) -> None:
        if is_lazy(new):
            return
        new = new if old.ndim else new.reshape(())
        if not assign:
            old.copy_(new)
        elif not isinstance(old, Parameter):
            setattr(self, name, new)
        elif isinstance(new, Parameter):
            setattr(self, name, new.requires_grad_(old.requires_grad))
        else:
            setattr(self, name, Parameter(new, old.requires_grad))

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> _IncompatibleKeys:
        """Copies the given tensors into the module. With `assign` it uses the tensors themselves.

        Every tensor that fits is loaded. A single error then lists those that do not fit and, with
        `strict`, the keys that are missing or unexpected.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a mapping, not {type(state_dict).__name__}")
        keys = _IncompatibleKeys([], [])
        problems: list[str] = []
        versions = getattr(state_dict, "_metadata", None) or {}

        def load(module: Stateful, state: State, prefix: str) -> None:
            metadata = {**versions.get(prefix[:-1], {}), **({_ASSIGN: True} if assign else {})}
            module._load_from_state_dict(state, prefix, metadata, True, *keys, problems)
            for name, child in module._modules.items():
                if child is not None:
                    below = f"{prefix}{name}."
                    load(child, {k: v for k, v in state.items() if k.startswith(below)}, below)
            for hook in list(module._load_state_dict_post_hooks.values()):
                if hook(module, keys) is not None:
                    raise AssertionError("a load_state_dict post-hook must return None")

        load(self, OrderedDict(state_dict), "")
        differences = [
            f"{label} key(s) in state_dict: " + ", ".join(f'"{name}"' for name in names)
            for label, names in zip(("Missing", "Unexpected"), keys, strict=True)
            if strict and names
        ]
        if listed := "".join(f"\n\t{problem}" for problem in differences + problems):
            raise RuntimeError(f"cannot load the state_dict into {type(self).__name__}:{listed}")
        return keys


def _misfit(key: str, new: Any, old: Tensor, assign: bool) -> str | None:
    if not isinstance(new, Tensor):
        return f"{key} is {type(new).__name__}, not a tensor"
    if is_lazy(new) or is_lazy(old):
        return None if is_lazy(new) and is_lazy(old) else f"{key} is uninitialized on one side only"
    if new.is_local and old.is_global:
        return (
            f"{key} is local, but the model's is global. Load it before the model's to_global(), "
            "or with refflow.load(..., global_src_rank=0)"
        )
    if new.is_global and old.is_local:
        return f"{key} is global, but the model's is local. Call the model's to_global() first"
    if new.shape != old.shape and (old.ndim or new.shape != (1,)):
        return f"size mismatch for {key}: got {tuple(new.shape)}, expected {tuple(old.shape)}"
    if new.is_meta and not old.is_meta and not assign:
        return f"{key} is on the meta device and has no values"
    if assign and old.requires_grad and not new.dtype.is_inexact:
        return f"{key} is {new.dtype.name}, which cannot require grad"
    return None
