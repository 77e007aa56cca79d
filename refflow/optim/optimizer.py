"""The base class of optimizers, with its parameter groups, state, hooks and checkpoints."""

from __future__ import annotations

import copy
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, wraps
from typing import Any

from refflow.core.autograd.hooks import Hooks, HookTable, RemovableHandle
from refflow.core.dispatch.function_modes import call_overridable
from refflow.core.tensor import Tensor
from refflow.core.tensor.tensor import from_array

Group = dict[str, Any]
State = dict[str, Any]
StateDict = dict[str, Any]
ParamsT = Iterable[Any]
Hook = Callable[..., Any]
Closure = Callable[[], Any]


class _Required:
    def __repr__(self) -> str:
        return "<required parameter>"


required = _Required()


def copy_state_for(parameter: Tensor, name: Any, value: Tensor) -> Tensor:
    """Copies the saved state called `name` to its parameter's device and dtype."""
    dtype = parameter.dtype if parameter.is_floating_point() else None
    return value.detach().to(device=parameter.device, dtype=dtype, copy=True)


"""Used as a default, this makes a setting mandatory for every group."""

_before_any_step, _after_any_step = Hooks(), Hooks()


def register_optimizer_step_pre_hook(hook: Hook) -> RemovableHandle:
    """`Optimizer.register_step_pre_hook`, for all optimizers."""
    return _before_any_step.add(hook)


def register_optimizer_step_post_hook(hook: Hook) -> RemovableHandle:
    """`Optimizer.register_step_post_hook`, for all optimizers."""
    return _after_any_step.add(hook)


def hooks_on_all_steps() -> list[HookTable]:
    return [_before_any_step.by_id, _after_any_step.by_id]


class Optimizer:
    """The base class of optimizers. `params` holds tensors, or dicts of "params" and settings.

    A subclass defines `step`, and keeps the state of each parameter in `self.state[parameter]`.
    """

    _host_state: tuple[str, ...] = ("step",)  # These keep their dtype and stay on the host.
    _is_stepping = False
    _opt_called = False  # A scheduler warns if it steps before the optimizer has.

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of tensors or of dicts, not one tensor")
        given = list(params)
        if not given:
            raise ValueError("the optimizer got an empty parameter list")
        self.defaults = defaults
        self.state: defaultdict[Any, Any] = defaultdict(dict)
        self.param_groups: list[Group] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "step" in vars(cls) or not hasattr(cls.step, "hooked"):
            type.__setattr__(cls, "step", cls.profile_hook_step(cls.step))

    def add_param_group(self, param_group: Group) -> None:
        """Adds a group of parameters or (name, tensor) pairs. Missing settings take the
        defaults.
        """
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        names, members = _named(param_group["params"])
        known = set(self._parameters())
        for member in members:
            if not isinstance(member, Tensor):
                raise TypeError(f"only tensors can be optimized, not {type(member).__name__}")
            if not (member.is_leaf or member.retains_grad or self.defaults.get("differentiable")):
                raise ValueError(f"cannot optimize a non-leaf tensor, made by {member.grad_fn}")
            if member in known:
                raise ValueError("a parameter appears in more than one parameter group")
        if len(set(members)) != len(members):
            warnings.warn("a group has duplicate parameters, which will step twice", stacklevel=3)
        param_group["params"] = members
        if names:
            param_group["param_names"] = names
        for group in self.param_groups[:1]:
            if ("param_names" in group) != ("param_names" in param_group):
                raise ValueError("either all groups must name their parameters, or none")
        for name, default in self.defaults.items():
            if param_group.get(name, default) is required:
                raise ValueError(f"a parameter group lacks the required setting {name}")
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter._clear_grad(set_to_none)

    def step(self, closure: Any = None) -> Any:
        """Updates each parameter that has a gradient. `closure` first recomputes the loss."""
        raise NotImplementedError(f"{type(self).__name__} does not define a step")

    # Hooks

    @cached_property
    def _hooks(self) -> defaultdict[str, Hooks]:
        # Created on demand, because wrappers of optimizers skip `__init__`.
        return defaultdict(Hooks)

    def _step_hooks(self) -> list[HookTable]:
        return [self._hooks["before step"].by_id, self._hooks["after step"].by_id]

    @staticmethod
    def profile_hook_step(func: Hook) -> Hook:
        """Wraps a `step` so that the hooks run around it, only once even with `super().step()`."""

        @wraps(func)
        def step(*args: Any, **kwargs: Any) -> Any:
            self = args[0]
            if self._is_stepping:
                return func(*args, **kwargs)
            self._is_stepping = self._opt_called = True
            try:
                for hook in (*_before_any_step, *self._hooks["before step"]):
                    if (changed := hook(self, args, kwargs)) is not None:
                        if not isinstance(changed, tuple) or len(changed) != 2:
                            raise RuntimeError(
                                f"a step pre-hook returns None or (args, kwargs), not {changed!r}"
                            )
                        args, kwargs = changed
                loss = func(*args, **kwargs)
            finally:
                self._is_stepping = False
            for hook in (*self._hooks["after step"], *_after_any_step):
                hook(self, args, kwargs)
            return loss

        vars(step)["hooked"] = True
        return step

    def register_step_pre_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(optimizer, args, kwargs)` before a step. It may return another such pair."""
        return self._hooks["before step"].add(hook)

    def register_step_post_hook(self, hook: Hook) -> RemovableHandle:
        """Calls `hook(optimizer, args, kwargs)` after a step."""
        return self._hooks["after step"].add(hook)

    def register_state_dict_pre_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(optimizer)` before the state is gathered."""
        return self._hooks["before save"].add(hook, prepend)

    def register_state_dict_post_hook(self, hook: Hook, prepend: bool = False) -> RemovableHandle:
        """Calls `hook(optimizer, state_dict)`, which may edit the dict or return another."""
        return self._hooks["after save"].add(hook, prepend)

    def register_load_state_dict_pre_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(optimizer, state_dict)` on a shallow copy, to edit it or return another."""
        return self._hooks["before load"].add(hook, prepend)

    def register_load_state_dict_post_hook(
        self, hook: Hook, prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(optimizer)` once a state is loaded."""
        return self._hooks["after load"].add(hook, prepend)

    def _through_hooks(self, moment: str, state_dict: StateDict) -> StateDict:
        for hook in self._hooks[moment]:
            if (changed := hook(self, state_dict)) is not None:
                state_dict = changed
        return state_dict

    # Checkpoints

    def state_dict(self) -> StateDict:
        """Returns the state and the groups, with each parameter replaced by its index."""
        for hook in self._hooks["before save"]:
            hook(self)
        numbers: dict[Tensor, int] = {}
        for number, parameter in enumerate(self._parameters()):
            numbers.setdefault(parameter, number)
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            | {"params": [numbers[parameter] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        state = {numbers[k] if isinstance(k, Tensor) else k: own for k, own in self.state.items()}
        return self._through_hooks("after save", {"state": state, "param_groups": groups})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Loads a copy of a saved state, cast to each parameter's dtype and device."""
        state_dict = self._through_hooks("before load", dict(state_dict))
        saved = copy.deepcopy(state_dict["param_groups"])
        found, expected = ([len(g["params"]) for g in each] for each in (saved, self.param_groups))
        if found != expected:
            raise ValueError(f"the saved groups have {found} parameters, but these have {expected}")
        numbers = [number for group in saved for number in group["params"]]
        owners = dict(zip(numbers, self._parameters(), strict=True))
        state: defaultdict[Any, Any] = defaultdict(dict)
        for key, own in state_dict["state"].items():
            state[owners.get(key, key)] = self._suited(own, owners[key]) if key in owners else own
        for old, new in zip(self.param_groups, saved, strict=True):
            new["params"] = old["params"]
            if "param_names" in old:
                new.setdefault("param_names", old["param_names"])
        self.__setstate__({"state": state, "param_groups": saved})
        for hook in self._hooks["after load"]:
            hook(self)

    def _suited(self, value: Any, parameter: Tensor, key: Any = None) -> Any:
        if isinstance(value, dict):
            return {name: self._suited(each, parameter, name) for name, each in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._suited(each, parameter) for each in value)
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if key in self._host_state:
            return from_array(value._numbers()).to(value.dtype)
        return call_overridable(copy_state_for, (parameter, value), (parameter, key, value))

    def __getstate__(self) -> dict[str, Any]:
        """Hooks are left out of copies and pickles."""
        return {name: getattr(self, name) for name in ("defaults", "state", "param_groups")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [""] * bool(number) + [f"Parameter Group {number}"]
            lines += [f"    {key}: {group[key]}" for key in sorted(group.keys() - {"params"})]
        return "\n".join([*lines, ")"])


def _named(given: Any) -> tuple[list[str], list[Any]]:
    """Returns the names of a group's parameters, if it has any, and the parameters."""
    if isinstance(given, set):
        raise TypeError("parameters cannot be a set, since its order changes from run to run")
    members = [given] if isinstance(given, Tensor) else list(given)
    pairs = [member for member in members if isinstance(member, tuple)]
    if 0 < len(pairs) < len(members):
        raise ValueError("either all parameters of a group must have names, or none")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs] or members
