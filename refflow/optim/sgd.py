"""Stochastic gradient descent, plain and averaged."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from refflow.core.tensor import Tensor
from refflow.ops import optimizer_steps as steps
from refflow.ops.creation.factories import zeros_like
from refflow.optim.optimizer import Group, ParamsT, State
from refflow.optim.stepping import Batch, Elementwise, host_number


class SGD(Elementwise):
    """Stochastic gradient descent, with optional momentum, Nesterov momentum and weight decay."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        settings: Group = {"lr": lr, "momentum": momentum, "dampening": dampening}
        settings |= {"weight_decay": weight_decay, "nesterov": nesterov, "maximize": maximize}
        settings |= {"foreach": foreach, "differentiable": differentiable, "fused": fused}
        if nesterov and (momentum <= 0 or dampening):
            raise ValueError("SGD(): nesterov needs a momentum, and no dampening")
        super().__init__(params, settings)

    def _advance(self, parameter: Tensor, group: Group) -> tuple[State, Hashable]:
        if not group["momentum"]:
            return {}, False
        state = self.state[parameter]
        if is_first := state.get("momentum_buffer") is None:
            state["momentum_buffer"] = zeros_like(parameter)
        return state, is_first

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        dampening = 0 if progress else group["dampening"]  # `progress` is true at the first step.
        numbers = group["lr"], group["momentum"], dampening
        velocity = "momentum_buffer" if group["momentum"] else None
        batch.run(steps.sgd_step, numbers, velocity, nesterov=bool(group["nesterov"]))

    def _update_sparse(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        if not (group["momentum"] or group["weight_decay"]):
            parameter.add_(grad, alpha=float(group["lr"]) * (1 if group["maximize"] else -1))
        elif parameter._is_sparse_layout:
            raise RuntimeError("SGD: a sparse parameter takes neither momentum nor weight_decay")
        else:  # Momentum and weight decay also change the untouched rows.
            state, is_first = self._advance(parameter, group)
            self._update_batch(Batch(group, [parameter], [grad.to_dense()], [state]), is_first)


class ASGD(Elementwise):
    """Averaged SGD with a decaying rate `eta`. From step `t0` on, "ax" averages the parameter."""

    _host_state = ("step", "eta", "mu")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "lambd": lambd, "alpha": alpha, "t0": t0}
        settings |= {"weight_decay": weight_decay, "foreach": foreach, "maximize": maximize}
        settings |= {"differentiable": differentiable, "capturable": capturable}
        super().__init__(params, settings)

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        rates = {"eta": host_number(float(group["lr"])), "mu": host_number(1)}
        return {"step": host_number(0), **rates, "ax": zeros_like(parameter)}

    def _advance(self, parameter: Tensor, group: Group) -> tuple[State, Hashable]:
        state, _ = super()._advance(parameter, group)
        step, eta, mu = (self._cell(state[name]) for name in self._host_state)
        current, lr = (eta[()], mu[()]), float(group["lr"])
        eta[()] = lr / (1 + group["lambd"] * lr * step[()]) ** group["alpha"]
        mu[()] = 1 / max(1, step[()] - group["t0"])
        return state, current

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        eta, mu = progress
        batch.run(steps.asgd_step, (eta, batch.group["lambd"], mu), "ax")
