"""Adam and its variants, which keep moving averages of the gradient and of its square."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from refflow.core.tensor import Tensor
from refflow.ops import optimizer_steps as steps
from refflow.ops.creation.factories import zeros_like
from refflow.optim.optimizer import Group, ParamsT, State
from refflow.optim.settings import NOT_NEGATIVE, Rule
from refflow.optim.stepping import Batch, Builtin, Elementwise, host_number, touched_rows


class Adam(Elementwise):
    """Steps by `lr · exp_avg / (√exp_avg_sq + eps)`, with both averages corrected for bias."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"amsgrad": amsgrad, "maximize": maximize, "foreach": foreach}
        settings |= {"capturable": capturable, "differentiable": differentiable, "fused": fused}
        settings |= {"decoupled_weight_decay": decoupled_weight_decay}
        super().__init__(params, settings)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        return "exp_avg", "exp_avg_sq", "max_exp_avg_sq" if group["amsgrad"] else None

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        beta1, beta2 = map(float, group["betas"])
        numbers = group["lr"], beta1, beta2, group["eps"], 1 - beta1**progress, 1 - beta2**progress
        batch.run(steps.adam_step, numbers, *self._buffers(group))


class AdamW(Adam):
    """Adam with decoupled weight decay, which shrinks the parameters without entering
    the averages.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            foreach=foreach,
            maximize=maximize,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True


class Adamax(Elementwise):
    """Adam with a decaying maximum of `|grad|` in place of its root mean square."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"foreach": foreach, "maximize": maximize, "differentiable": differentiable}
        settings |= {"capturable": capturable}
        super().__init__(params, settings)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        return "exp_avg", "exp_inf"

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        beta1, beta2 = map(float, group["betas"])
        numbers = group["lr"], beta1, beta2, group["eps"], 1 - beta1**progress
        batch.run(steps.adamax_step, numbers, *self._buffers(group))


class NAdam(Elementwise):
    """Adam with Nesterov momentum and a momentum warm-up (Dozat, 2016)."""

    _host_state = ("step", "mu_product")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"momentum_decay": momentum_decay}
        settings |= {"decoupled_weight_decay": decoupled_weight_decay, "maximize": maximize}
        settings |= {"foreach": foreach, "capturable": capturable, "differentiable": differentiable}
        super().__init__(params, settings, momentum_decay=NOT_NEGATIVE)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        return "exp_avg", "exp_avg_sq"

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        return {"step": None, "mu_product": host_number(1)} | super()._new_state(parameter, group)

    @staticmethod
    def _momentum(group: Group, step: Any) -> float:
        return float(group["betas"][0]) * (1 - math.pow(0.96, step * group["momentum_decay"]) / 2)

    def _advance(self, parameter: Tensor, group: Group) -> tuple[State, Hashable]:
        state, step = super()._advance(parameter, group)
        product = self._cell(state["mu_product"])
        product[()] *= self._momentum(group, step)
        return state, (step, product[()])

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group, (step, product) = batch.group, progress
        beta1, beta2 = map(float, group["betas"])
        now, ahead = self._momentum(group, step), self._momentum(group, step + 1)
        shares = (1 - now) / (1 - product), ahead / (1 - product * ahead)
        numbers = group["lr"], beta1, beta2, group["eps"], *shares, 1 - beta2**step
        batch.run(steps.nadam_step, numbers, *self._buffers(group))


class RAdam(Elementwise):
    """Rectified Adam, which corrects for the variance of early steps (Liu et al., 2020)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        settings |= {"maximize": maximize, "foreach": foreach, "capturable": capturable}
        settings |= {"decoupled_weight_decay": decoupled_weight_decay}
        settings |= {"differentiable": differentiable}
        super().__init__(params, settings)

    def _buffers(self, group: Group) -> Sequence[str | None]:
        return "exp_avg", "exp_avg_sq"

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        group = batch.group
        beta1, beta2 = map(float, group["betas"])
        correction = 1 - beta2**progress
        limit = 2 / (1 - beta2) - 1
        # This is the length of the equivalent simple moving average.
        length = limit - 2 * progress * beta2**progress / correction
        rectifier = 0.0
        if length > 5:
            ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            rectifier = math.sqrt(ratio * correction)
        numbers = group["lr"], beta1, beta2, group["eps"], 1 - beta1**progress, rectifier
        batch.run(steps.radam_step, numbers, *self._buffers(group))


_POSITIVE: Rule = "above 0", lambda x: x > 0


class SparseAdam(Builtin):
    """Adam that updates only the rows that a sparse gradient touches. Other rows do not decay."""

    _host_state = ()  # Its step counter is a Python int.

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "betas": betas, "eps": eps, "maximize": maximize}
        super().__init__(params, settings, lr=_POSITIVE, eps=_POSITIVE)
        if any(each.is_complex() or each._is_sparse_layout for each in self._parameters()):
            raise ValueError("SparseAdam(): the parameters must be dense and real")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise RuntimeError("SparseAdam does not support dense gradients; Adam does")

    def _update_sparse(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        state, names = self.state[parameter], ("exp_avg", "exp_avg_sq")
        if not state:
            state.update({"step": 0} | {name: zeros_like(parameter) for name in names})
        state["step"] += 1
        beta1, beta2 = map(float, group["betas"])
        first, second = 1 - beta1 ** state["step"], 1 - beta2 ** state["step"]
        # SparseAdam adds `eps` to the root before the bias correction, not after it.
        numbers = group["lr"], beta1, beta2, group["eps"] / math.sqrt(second), first, second
        with touched_rows(group, parameter, grad, state, names) as batch:
            batch.run(steps.adam_step, numbers, *names, None)
