"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from refflow.core.tensor import Tensor
from refflow.optim.optimizer import Group, Optimizer


class SGD(Optimizer):
    """Steps against the gradient, or against a running sum of gradients that decays by `momentum`.

    `foreach` and `fused` choose among PyTorch's implementations, and change nothing here.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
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
        for name in ("lr", "momentum", "weight_decay"):
            if float(settings[name]) < 0:
                raise ValueError(f"SGD(): {name} must not be negative, but is {settings[name]}")
        if nesterov and (not momentum or dampening):
            raise ValueError("SGD(): nesterov needs a momentum, and no dampening")
        if differentiable:
            raise NotImplementedError("SGD(): differentiable=True is not implemented")
        super().__init__(params, settings)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        slope = -grad if group["maximize"] else grad
        if decay := float(group["weight_decay"]):
            slope = slope.add(parameter, alpha=decay)
        if momentum := group["momentum"]:
            velocity = self.state[parameter].get("momentum_buffer")
            if velocity is None:
                velocity = self.state[parameter]["momentum_buffer"] = slope.clone()
            else:
                velocity.mul_(momentum).add_(slope, alpha=1 - group["dampening"])
            slope = slope.add(velocity, alpha=momentum) if group["nesterov"] else velocity
        parameter.add_(slope, alpha=-float(group["lr"]))
