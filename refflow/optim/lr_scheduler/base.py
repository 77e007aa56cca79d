"""The base class of schedulers, which counts epochs and writes rates to an optimizer's groups."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from refflow.core.dispatch.op import FUNCTION_TYPES
from refflow.core.messages import warn
from refflow.core.tensor import Tensor
from refflow.optim.optimizer import Group, Optimizer

Rate = Any  # A float, or a tensor with one element.


def copied(rate: Rate) -> Rate:
    return rate.clone() if isinstance(rate, Tensor) else rate


def set_rate(group: Group, rate: Rate) -> None:
    """Sets a group's learning rate. A rate that is a tensor is updated in place."""
    if isinstance(group["lr"], Tensor):
        group["lr"].fill_(float(rate))
    else:
        group["lr"] = rate


def groups_of(optimizer: Optimizer) -> list[Group]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"a scheduler needs an Optimizer, not {type(optimizer).__name__}")
    return optimizer.param_groups


def per_group(optimizer: Optimizer, name: str, given: Any) -> list[Any]:
    """Returns one value per group, given either a list of that length or a single value."""
    count = len(groups_of(optimizer))
    if not isinstance(given, list | tuple):
        return [copied(given) for _ in range(count)]
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} values, but the optimizer has {count} groups")
    return list(given)


def require(holds: bool, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"{name} must be {wanted}, not {value!r}")


def state_of_callable(function: Any) -> dict[str, Any] | None:
    """Returns the attributes of a callable object. A plain function has no state to save."""
    is_object = hasattr(function, "__dict__") and not isinstance(function, FUNCTION_TYPES)
    return dict(vars(function)) if is_object else None


def _warning_outside_step(get_lr: Callable[[Any], list[Rate]]) -> Callable[[Any], list[Rate]]:
    @functools.wraps(get_lr)
    def checked(self: LRScheduler) -> list[Rate]:
        if not self._get_lr_called_within_step:
            warn("get_lr() may apply the schedule once more; get_last_lr() has the present rates")
        return get_lr(self)

    return checked


class LRScheduler:
    """Sets each group's "lr" whenever `step` is called. A subclass defines `get_lr`.

    `last_epoch` is -1 for a new run. To resume, it is the last finished epoch, and each group needs
    an "initial_lr". The constructor takes the first step.
    """

    _get_lr_called_within_step = False
    _is_initial = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        for number, group in enumerate(groups_of(optimizer)):
            if last_epoch == -1:
                group.setdefault("initial_lr", copied(group["lr"]))
            elif "initial_lr" not in group:
                raise KeyError(
                    f"to resume, group {number} needs 'initial_lr'; load its state first"
                )
        self.optimizer = optimizer
        self.base_lrs = [copied(group["initial_lr"]) for group in optimizer.param_groups]
        self.last_epoch = last_epoch
        self._initial_step()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "get_lr" in vars(cls) and cls.__module__.startswith("refflow."):
            type.__setattr__(cls, "get_lr", _warning_outside_step(cls.get_lr))

    def _initial_step(self) -> None:
        self._step_count, self._is_initial = 0, True
        self.step()
        self._is_initial = False

    def get_lr(self) -> list[Rate]:
        """Returns the rates for `last_epoch`, which may depend on the groups' current rates."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def get_last_lr(self) -> list[Rate]:
        """Returns the rates that the last step set."""
        return self._last_lr

    def step(self, epoch: Any = None) -> None:
        """Advances to the next epoch, or jumps to the given one."""
        if self._step_count == 1 and not self.optimizer._opt_called:
            warnings.warn(
                "lr_scheduler.step() was called before optimizer.step(), so the first rate of "
                "the schedule is skipped",
                stacklevel=2,
            )
        self._step_count += 1
        self._update_lr(epoch)

    def _update_lr(self, epoch: Any = None) -> None:
        self.last_epoch = self.last_epoch + 1 if epoch is None else epoch
        closed_form = None if epoch is None else getattr(self, "_get_closed_form_lr", None)
        self._get_lr_called_within_step = True
        try:
            self._set_rates((closed_form or self.get_lr)())
        finally:
            self._get_lr_called_within_step = False

    def _rates(self) -> list[Rate]:
        return [copied(group["lr"]) for group in self.optimizer.param_groups]

    def _set_rates(self, rates: Iterable[Rate]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            set_rate(group, rate)
        self._last_lr = self._rates()

    def state_dict(self) -> dict[str, Any]:
        """Returns every attribute except the optimizer, whose own state holds the current rates."""
        return {name: value for name, value in vars(self).items() if name != "optimizer"}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        vars(self).update(state_dict)


class _LRScheduler(LRScheduler):
    """The deprecated name of `LRScheduler`, which many scripts still subclass."""
