"""Averages of a model's weights over training: equally weighted (SWA), or exponential (EMA)."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import Device
from refflow.nn import Module
from refflow.nn.modules.batchnorm import _BatchNorm
from refflow.ops.creation.from_data import tensor
from refflow.optim.lr_scheduler.base import LRScheduler, Rate, per_group, require
from refflow.optim.lr_scheduler.cycles import REMAINING
from refflow.optim.optimizer import Optimizer

__all__ = [
    "SWALR",
    "AveragedModel",
    "get_ema_avg_fn",
    "get_ema_multi_avg_fn",
    "get_swa_avg_fn",
    "get_swa_multi_avg_fn",
    "update_bn",
]

Average = Callable[[Tensor, Tensor, Any], Tensor]
"""Maps the average, the latest value and the count of earlier values to the new average."""

MultiAverage = Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]
"""Does the same in place, for lists of tensors."""


def get_swa_avg_fn() -> Average:
    return lambda average, latest, count: average + (latest - average) / (count + 1)


def get_ema_avg_fn(decay: float = 0.999) -> Average:
    require(0 <= decay <= 1, "decay", decay, "between 0 and 1")
    return lambda average, latest, count: decay * average + (1 - decay) * latest


def _in_place(function: Average) -> MultiAverage:
    def update(averages: Sequence[Tensor], values: Sequence[Tensor], count: Any) -> None:
        with no_grad():
            for average, latest in zip(averages, values, strict=True):
                average.copy_(function(average, latest, count))

    return update


def get_swa_multi_avg_fn() -> MultiAverage:
    return _in_place(get_swa_avg_fn())


def get_ema_multi_avg_fn(decay: float = 0.999) -> MultiAverage:
    return _in_place(get_ema_avg_fn(decay))


class AveragedModel(Module):
    """A copy of `model` that holds the average of the weights given to `update_parameters`.

    Buffers are averaged too if `use_buffers`, and otherwise copied.
    """

    n_averaged: Tensor

    def __init__(
        self,
        model: Module,
        device: Device | None = None,
        avg_fn: Average | None = None,
        multi_avg_fn: MultiAverage | None = None,
        use_buffers: bool = False,
    ) -> None:
        super().__init__()
        if avg_fn is not None and multi_avg_fn is not None:
            raise AssertionError("give avg_fn or multi_avg_fn, not both")
        self.module = copy.deepcopy(model)
        if device is not None:
            self.module.to(device)
        self.register_buffer("n_averaged", tensor(0, device=device))
        self.avg_fn, self.multi_avg_fn, self.use_buffers = avg_fn, multi_avg_fn, use_buffers

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    @no_grad()
    def update_parameters(self, model: Module) -> None:
        parameters = list(zip(self.module.parameters(), model.parameters(), strict=True))
        buffers = list(zip(self.module.buffers(), model.buffers(), strict=True))
        averaged: list[tuple[Tensor, Tensor]] = [*parameters, *buffers * self.use_buffers]
        copied = [] if self.use_buffers else buffers
        if self.n_averaged == 0:
            copied = [*copied, *averaged]
        else:
            update = self.multi_avg_fn or _in_place(self.avg_fn or get_swa_avg_fn())
            latest = [theirs.detach().to(ours.device) for ours, theirs in averaged]
            update([ours.detach() for ours, _ in averaged], latest, self.n_averaged)
        for ours, theirs in copied:
            ours.copy_(theirs)
        self.n_averaged += 1


@no_grad()
def update_bn(loader: Iterable[Any], model: Module, device: Device | None = None) -> None:
    """Recomputes batch norm's running statistics, as plain means over one pass of `loader`."""
    momenta = {each: each.momentum for each in model.modules() if isinstance(each, _BatchNorm)}
    if not momenta:
        return
    was_training = model.training
    for layer in momenta:
        layer.reset_running_stats()
        layer.momentum = None
    model.train()
    try:
        for batch in loader:
            input = batch[0] if isinstance(batch, list | tuple) else batch
            model(input if device is None else input.to(device))
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum
        model.train(was_training)


class SWALR(LRScheduler):
    """Anneals from the present rate to `swa_lr` in `anneal_epochs`, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        swa_lr: float | Sequence[float],
        anneal_epochs: int = 10,
        anneal_strategy: str = "cos",
        last_epoch: int = -1,
    ) -> None:
        require(anneal_strategy in REMAINING, "anneal_strategy", anneal_strategy, "cos or linear")
        is_count = isinstance(anneal_epochs, int) and anneal_epochs >= 0
        require(is_count, "anneal_epochs", anneal_epochs, "an integer of at least 0")
        rates = per_group(optimizer, "swa_lr", swa_lr)
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["swa_lr"] = rate
        self._anneal_strategy, self.anneal_epochs = anneal_strategy, anneal_epochs
        super().__init__(optimizer, last_epoch)

    # PyTorch's pickles refer to these two. Each maps a time in [0, 1] to the annealed fraction.

    @staticmethod
    def _cosine_anneal(t: float) -> float:
        return 1 - REMAINING["cos"](t)

    @staticmethod
    def _linear_anneal(t: float) -> float:
        return t

    def _torch_attributes(self) -> dict[str, Any]:
        is_cosine = self._anneal_strategy == "cos"
        return {"anneal_func": self._cosine_anneal if is_cosine else self._linear_anneal}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if anneal := vars(self).pop("anneal_func", None):
            self._anneal_strategy = "cos" if anneal is self._cosine_anneal else "linear"

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.__setstate__(dict(state_dict))

    def _remaining(self, step: int) -> float:
        done = min(max(step / self.anneal_epochs, 0), 1) if self.anneal_epochs else 1
        return REMAINING[self._anneal_strategy](done)

    def get_lr(self) -> list[Rate]:
        now, before = self._remaining(self._step_count - 1), self._remaining(self._step_count - 2)
        kept = now / before if before else 0
        return [
            group["lr"] * kept + group["swa_lr"] * (1 - kept)
            for group in self.optimizer.param_groups
        ]
