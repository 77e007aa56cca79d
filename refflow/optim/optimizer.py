"""What all optimizers share: groups of parameters with their settings, and per-parameter state."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from refflow.autograd import enable_grad, no_grad
from refflow.core.tensor import Tensor

Group = dict[str, Any]


class Optimizer:
    """`params` is an iterable of tensors, or of groups: dicts with "params" and own settings."""

    def __init__(self, params: Iterable[Any], defaults: Mapping[str, Any]) -> None:
        if isinstance(params, Tensor):
            raise TypeError("params must be an iterable of tensors or of dicts, not one tensor")
        given = list(params)
        if not given:
            raise ValueError("the optimizer got an empty parameter list")
        self.defaults = dict(defaults)
        self.state: defaultdict[Tensor, dict[str, Any]] = defaultdict(dict)
        self.param_groups: list[Group] = []
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters, which may be (name, tensor) pairs. Other settings are the defaults."""
        if not isinstance(param_group, dict):
            raise TypeError(f"a parameter group must be a dict, not {type(param_group).__name__}")
        given = param_group["params"]
        if isinstance(given, set):
            raise TypeError("parameters must keep their order from run to run, so not be a set")
        members = [given] if isinstance(given, Tensor) else list(given)
        if members and all(isinstance(member, tuple) for member in members):
            param_group["param_names"], members = map(list, zip(*members, strict=True))
        known = set(self._parameters())
        for member in members:
            if not isinstance(member, Tensor):
                raise TypeError(f"only tensors can be optimized, not {type(member).__name__}")
            if not member.is_leaf and not member.retains_grad:
                raise ValueError(f"cannot optimize a non-leaf tensor, made by {member.grad_fn}")
            if member in known:
                raise ValueError("a parameter appears in more than one parameter group")
        param_group["params"] = members
        for name, default in self.defaults.items():
            param_group.setdefault(name, default)
        self.param_groups.append(param_group)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters():
            parameter._clear_grad(set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. `closure` first recomputes the loss."""
        with enable_grad():
            loss = None if closure is None else closure()
        with no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if (grad := parameter.grad) is not None:
                        self._update(parameter, grad, group)
        return loss

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError(f"{type(self).__name__} does not define a step")

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups, in which each parameter is replaced by its number."""
        numbers: dict[Tensor, int] = {}
        for number, parameter in enumerate(self._parameters()):
            numbers.setdefault(parameter, number)
        groups = [
            {key: value for key, value in group.items() if key != "params"}
            | {"params": [numbers[parameter] for parameter in group["params"]]}
            for group in self.param_groups
        ]
        state = {numbers[parameter]: own for parameter, own in self.state.items()}
        return {"state": state, "param_groups": groups}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Takes a copy of a saved state, cast to each parameter's dtype and device."""
        saved = copy.deepcopy(state_dict["param_groups"])
        found, expected = ([len(g["params"]) for g in each] for each in (saved, self.param_groups))
        if found != expected:
            raise ValueError(f"the saved groups have {found} parameters, but these have {expected}")
        numbers = [number for group in saved for number in group["params"]]
        state = {
            parameter: {key: _suited(key, value, parameter) for key, value in own.items()}
            for number, parameter in zip(numbers, self._parameters(), strict=True)
            if (own := state_dict["state"].get(number)) is not None
        }
        self.state = defaultdict(dict, state)
        self.param_groups = [
            old | new | {"params": old["params"]}
            for old, new in zip(self.param_groups, saved, strict=True)
        ]

    def __repr__(self) -> str:
        lines = [f"{type(self).__name__} ("]
        for number, group in enumerate(self.param_groups):
            lines += [""] * bool(number) + [f"Parameter Group {number}"]
            lines += [f"    {key}: {group[key]}" for key in sorted(group.keys() - {"params"})]
        return "\n".join([*lines, ")"])


def _suited(key: str, value: Any, parameter: Tensor) -> Any:
    if not isinstance(value, Tensor) or key == "step":  # a step counter stays on the host
        return copy.deepcopy(value)
    dtype = parameter.dtype if parameter.is_floating_point() else None
    return value.detach().to(device=parameter.device, dtype=dtype, copy=True)
