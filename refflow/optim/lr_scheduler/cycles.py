"""Schedules that cycle between a low learning rate and a high one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from refflow.optim.lr_scheduler.base import (
    LRScheduler,
    Rate,
    groups_of,
    per_group,
    require,
    set_rate,
    state_of_callable,
)
from refflow.optim.optimizer import Optimizer

PerGroup = float | Sequence[float]


def _half_cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2


REMAINING: dict[str, Callable[[float], float]] = {"cos": _half_cosine, "linear": lambda x: 1 - x}
"""For each annealing strategy, maps the elapsed fraction of time to the remaining distance."""


class CosineAnnealingLR(LRScheduler):
    """Falls to `eta_min` along half a cosine in `T_max` epochs, and then climbs back."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        if self._is_initial:
            return self._rates()
        if self._step_count == 1 and self.last_epoch > 0:
            return self._get_closed_form_lr()
        low, epoch = self.eta_min, self.last_epoch
        now, before = _half_cosine(epoch / self.T_max), _half_cosine((epoch - 1) / self.T_max)
        # At the minimum, no factor can raise the rate again.
        if (epoch - 1) % (2 * self.T_max) == self.T_max:
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - low) * now for rate, base in pairs]
        return [low + (rate - low) * (now / before) for rate in self._rates()]

    def _get_closed_form_lr(self) -> list[Rate]:
        height = _half_cosine(self.last_epoch / self.T_max)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]


class CosineAnnealingWarmRestarts(LRScheduler):
    """Falls along half a cosine in `T_0` epochs, then restarts and takes `T_mult` times as long."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        for name, value in (("T_0", T_0), ("T_mult", T_mult)):
            require(isinstance(value, int) and value > 0, name, value, "a positive integer")
        require(isinstance(eta_min, int | float), "eta_min", eta_min, "a number")
        self.T_0, self.T_i, self.T_mult, self.eta_min = T_0, T_0, T_mult, eta_min
        self.T_cur: float = last_epoch
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[Rate]:
        height = _half_cosine(self.T_cur / self.T_i)
        return [self.eta_min + (base - self.eta_min) * height for base in self.base_lrs]

    def step(self, epoch: Any = None) -> None:
        """Advances the schedule. `epoch` may be fractional, for stepping after each batch."""
        if epoch is None and self.last_epoch >= 0:
            epoch, self.T_cur = self.last_epoch + 1, self.T_cur + 1
            if self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur % self.T_i, self.T_i * self.T_mult
        else:
            epoch = epoch or 0
            require(epoch >= 0, "epoch", epoch, "at least 0")
            self.T_cur, self.T_i = epoch % self.T_0 if self.T_mult == 1 else epoch, self.T_0
            while self.T_cur >= self.T_i:
                self.T_cur, self.T_i = self.T_cur - self.T_i, self.T_i * self.T_mult
        self._update_lr(math.floor(epoch))


class _WithMomentum(LRScheduler):
    """A schedule that also moves the momentum, or Adam's first beta, opposite to the rate."""

    def _prepare_momentum(
        self, optimizer: Optimizer, low: PerGroup, high: PerGroup, last_epoch: int
    ) -> tuple[list[float], list[float]]:
        if not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise ValueError("cycle_momentum needs an optimizer that has momentum or betas")
        self.optimizer, self.use_beta1 = optimizer, "betas" in optimizer.defaults
        lows = per_group(optimizer, "base_momentum", low)
        highs = per_group(optimizer, "max_momentum", high)
        if last_epoch == -1:
            for group, least, most in zip(optimizer.param_groups, lows, highs, strict=True):
                group.update(max_momentum=most, base_momentum=least)
        return lows, highs

    def _set_momentums(self, momentums: Iterable[float]) -> None:
        for group, momentum in zip(self.optimizer.param_groups, momentums, strict=False):
            if self.use_beta1:
                group["betas"] = (momentum, *group["betas"][1:])
            else:
                group["momentum"] = momentum


class CyclicLR(_WithMomentum):
    """Cycles linearly between `base_lr` and `max_lr` (Smith, 2017).

    `mode` scales the peaks: not at all, by half each cycle, or by `gamma` each step. Alternatively
    `scale_fn` computes the scale from the number of the cycle or the step, as `scale_mode` says.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        base_lr: PerGroup,
        max_lr: PerGroup,
        step_size_up: int = 2000,
        step_size_down: int | None = None,
        mode: str = "triangular",
        gamma: float = 1.0,
        scale_fn: Callable[[float], float] | None = None,
        scale_mode: str = "cycle",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.8,
        max_momentum: PerGroup = 0.9,
        last_epoch: int = -1,
    ) -> None:
        if scale_fn is None:
            modes = ("triangular", "triangular2", "exp_range")
            require(mode in modes, "mode", mode, f"one of {modes}")
            scale_mode = "iterations" if mode == "exp_range" else "cycle"
        base_lrs = per_group(optimizer, "base_lr", base_lr)
        self.max_lrs = per_group(optimizer, "max_lr", max_lr)
        down = step_size_up if step_size_down is None else step_size_down
        self.total_size = float(step_size_up + down)
        self.step_ratio = step_size_up / self.total_size
        self.mode, self.gamma, self.scale_mode = mode, gamma, scale_mode
        self._scale_fn_custom, self.cycle_momentum = scale_fn, cycle_momentum
        if cycle_momentum:
            self.base_momentums, self.max_momentums = self._prepare_momentum(
                optimizer, base_momentum, max_momentum, last_epoch
            )
        if last_epoch == -1:
            for group, rate in zip(optimizer.param_groups, base_lrs, strict=True):
                set_rate(group, rate)
        super().__init__(optimizer, last_epoch)
        self.base_lrs = base_lrs

    # PyTorch's pickles refer to these three methods.

    @staticmethod
    def _triangular_scale_fn(x: float) -> float:
        return 1.0

    @staticmethod
    def _triangular2_scale_fn(x: float) -> float:
        return math.pow(0.5, x - 1)

    @staticmethod
    def _exp_range_scale_fn(gamma: float, x: float) -> float:
        return math.pow(gamma, x)

    def _scaling(self) -> Callable[[float], float]:
        if self._scale_fn_custom is not None:
            return self._scale_fn_custom
        if self.mode == "exp_range":
            return partial(self._exp_range_scale_fn, self.gamma)
        is_halved = self.mode == "triangular2"
        return self._triangular2_scale_fn if is_halved else self._triangular_scale_fn

    def scale_fn(self, x: float) -> float:
        return self._scaling()(x)

    def _torch_attributes(self) -> dict[str, Any]:
        return {"_scale_fn_ref": self._scaling()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({k: v for k, v in state.items() if k != "_scale_fn_ref"})

    def get_lr(self) -> list[Rate]:
        cycles, steps = divmod(self.last_epoch, self.total_size)
        done, peak = steps / self.total_size, self.step_ratio
        height = done / peak if done <= peak else (1 - done) / (1 - peak)
        height *= self.scale_fn(int(cycles) + 1 if self.scale_mode == "cycle" else self.last_epoch)

        def between(starts: list[Rate], ends: list[Rate]) -> list[Rate]:
            return [a + (b - a) * height for a, b in zip(starts, ends, strict=True)]

        if self.cycle_momentum:
            self._set_momentums(between(self.max_momentums, self.base_momentums))
        return between(self.base_lrs, self.max_lrs)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_scale_fn_custom": state_of_callable(self._scale_fn_custom)}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict({**state_dict, "_scale_fn_custom": self._scale_fn_custom})
        if saved := state_dict["_scale_fn_custom"]:
            vars(self._scale_fn_custom).update(saved)


class OneCycleLR(_WithMomentum):
    """Rises from `max_lr / div_factor` to `max_lr`, then anneals to far below the initial rate.

    With `three_phase` it first returns symmetrically to the initial rate (Smith and Topin, 2019).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: PerGroup,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: PerGroup = 0.85,
        max_momentum: PerGroup = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        groups = groups_of(optimizer)
        counts: dict[str, Any] = {"total_steps": total_steps}
        if total_steps is None:
            counts = {"epochs": epochs, "steps_per_epoch": steps_per_epoch}
        for name, count in counts.items():
            wanted = "a positive integer (give total_steps, or epochs and steps_per_epoch)"
            require(isinstance(count, int) and count > 0, name, count, wanted)
        is_share = isinstance(pct_start, float) and 0 <= pct_start <= 1
        require(is_share, "pct_start", pct_start, "a float between 0 and 1")
        require(anneal_strategy in REMAINING, "anneal_strategy", anneal_strategy, "cos or linear")
        self.total_steps = math.prod(counts.values())

        # Each phase boundary has a step, and the keys of the rate and the momentum at that step.
        climb = pct_start * self.total_steps - 1
        corners = [(0, "initial_lr", "max_momentum"), (climb, "max_lr", "base_momentum")]
        corners += [(2 * climb, "initial_lr", "max_momentum")] * three_phase
        corners += [(self.total_steps - 1, "min_lr", "max_momentum")]
        self._schedule_phases: list[dict[str, Any]] = [
            {"end_step": b[0], "start_lr": a[1], "end_lr": b[1]}
            | {"start_momentum": a[2], "end_momentum": b[2]}
            for a, b in pairwise(corners)
        ]
        self._anneal_func_type, self.cycle_momentum = anneal_strategy, cycle_momentum
        for group, peak in zip(groups, per_group(optimizer, "max_lr", max_lr), strict=True):
            if last_epoch == -1:
                start = peak / div_factor
                group.update(initial_lr=start, max_lr=peak, min_lr=start / final_div_factor)
        if cycle_momentum:
            self._prepare_momentum(optimizer, base_momentum, max_momentum, last_epoch)
        super().__init__(optimizer, last_epoch)

    # Older releases of PyTorch pickled one of these as `anneal_func`, also in the `state_dict`.

    def _annealing_cos(self, start: float, end: float, pct: float) -> float:
        return end + (start - end) * REMAINING["cos"](pct)

    def _annealing_linear(self, start: float, end: float, pct: float) -> float:
        return end + (start - end) * REMAINING["linear"](pct)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if anneal := vars(self).pop("anneal_func", None):
            self._anneal_func_type = anneal.__name__.removeprefix("_annealing_")

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.__setstate__(dict(state_dict))

    def get_lr(self) -> list[Rate]:
        if self.last_epoch > self.total_steps:
            raise ValueError(f"step {self.last_epoch} is beyond total_steps={self.total_steps}")
        ends = [0, *(phase["end_step"] for phase in self._schedule_phases)]
        at = next((i for i, end in enumerate(ends[1:-1]) if self.last_epoch <= end), len(ends) - 2)
        phase, start, end = self._schedule_phases[at], ends[at], ends[at + 1]
        left = REMAINING[self._anneal_func_type]((self.last_epoch - start) / (end - start))

        def annealed(name: str) -> list[Rate]:
            a, b = phase[f"start_{name}"], phase[f"end_{name}"]
            return [
                group[b] + (group[a] - group[b]) * left for group in self.optimizer.param_groups
            ]

        if self.cycle_momentum:
            self._set_momentums(annealed("momentum"))
        return annealed("lr")
