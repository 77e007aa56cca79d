"""Optimizers that adapt the learning rate of each element to the history of its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.core.tensor import Tensor
from refflow.ops import optimizer_steps as steps
from refflow.ops.creation.factories import zeros_like
from refflow.optim.optimizer import Group, ParamsT, State
from refflow.optim.settings import FRACTION, NOT_NEGATIVE, Rule
from refflow.optim.stepping import Batch, Elementwise, filled, host_number, touched_rows


class Adagrad(Elementwise):
    """Divides the gradient by the square root of the sum of all its past squares."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings: Group = {"lr": lr, "lr_decay": lr_decay, "eps": eps, "weight_decay": weight_decay}
        settings |= {"initial_accumulator_value": initial_accumulator_value, "foreach": foreach}
        settings |= {"maximize": maximize, "differentiable": differentiable, "fused": fused}
        super().__init__(
            params, settings, lr_decay=NOT_NEGATIVE, initial_accumulator_value=NOT_NEGATIVE
        )
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = self._new_state(parameter, group)

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        start = self.defaults["initial_accumulator_value"]
        return {"step": host_number(0), "sum": filled(parameter, start)}

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        lr = float(group["lr"]) / (1 + (progress - 1) * group["lr_decay"])
        batch.run(steps.adagrad_step, (lr, group["eps"]), "sum")

    def _update_sparse(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        if group["weight_decay"]:
            raise RuntimeError("Adagrad: weight_decay cannot be used with sparse gradients")
        state, step = self._advance(parameter, group)
        with touched_rows(group, parameter, grad, state, ["sum"]) as batch:
            self._update_batch(batch, step)


class Adadelta(Elementwise):
    """Scales the gradient by the RMS of recent updates, divided by the RMS of recent gradients."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        settings |= {"maximize": maximize, "capturable": capturable, "foreach": foreach}
        settings |= {"differentiable": differentiable}
        super().__init__(params, settings, rho=FRACTION)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        return "square_avg", "acc_delta"

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        numbers = group["lr"], group["rho"], group["eps"]
        batch.run(steps.adadelta_step, numbers, *self._buffers(group))


class RMSprop(Elementwise):
    """Divides the gradient by its recent RMS, or by its standard deviation if `centered`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "momentum": momentum, "alpha": alpha, "eps": eps}
        settings |= {"centered": centered, "weight_decay": weight_decay, "capturable": capturable}
        settings |= {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, settings, alpha=NOT_NEGATIVE)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        velocity = "momentum_buffer" if group["momentum"] > 0 else None
        return "square_avg", velocity, "grad_avg" if group["centered"] else None

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        numbers = group["lr"], group["alpha"], group["eps"], group["momentum"]
        batch.run(steps.rmsprop_step, numbers, *self._buffers(group))


_AROUND_ONE: Rule = "a factor in (0, 1) and one above 1", lambda etas: 0 < etas[0] < 1 < etas[1]


class Rprop(Elementwise):
    """Uses only the gradient's sign. The step grows while the sign holds, and shrinks
    if it flips.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "etas": etas, "step_sizes": step_sizes, "foreach": foreach}
        settings |= {"maximize": maximize, "differentiable": differentiable}
        settings |= {"capturable": capturable}
        super().__init__(params, settings, etas=_AROUND_ONE)

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        sizes = filled(parameter, float(group["lr"]))
        return {"step": host_number(0), "prev": zeros_like(parameter), "step_size": sizes}

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        batch.run(steps.rprop_step, (*group["etas"], *group["step_sizes"]), "prev", "step_size")
