"""Optimizers that treat a parameter as a matrix instead of element by element."""

from __future__ import annotations

import math

from refflow.core.tensor import Tensor, dtypes
from refflow.ops.creation.factories import zeros_like
from refflow.optim.optimizer import Group, ParamsT
from refflow.optim.settings import Rule
from refflow.optim.stepping import Builtin, host_number, operand

_ADAFACTOR_RULES: dict[str, Rule] = {
    "beta2_decay": ("at most 0", lambda x: x <= 0),
    "eps": ("two numbers of at least 0", lambda pair: (pair[0] or 0) >= 0 and pair[1] >= 0),
    "d": ("at least 1", lambda x: x >= 1),
}

_MUON_RULES: dict[str, Rule] = {
    "adjust_lr_fn": (
        "None, 'original' or 'match_rms_adamw'",
        lambda name: name in (None, "original", "match_rms_adamw"),
    ),
}


def _slope(optimizer: Builtin, grad: Tensor, group: Group) -> Tensor:
    if grad.is_complex():
        raise RuntimeError(f"{type(optimizer).__name__} does not support complex parameters")
    return -grad if group.get("maximize") else grad


def _decay(parameter: Tensor, group: Group) -> None:
    if group["weight_decay"]:
        parameter.mul_(operand(1 - float(group["lr"]) * group["weight_decay"]))


def _root_mean_square(x: Tensor) -> Tensor:
    return x.norm() / math.sqrt(x.numel() or 1)


class Adafactor(Builtin):
    """Stores a matrix's mean squared gradient as one row and one column (Shazeer and Stern, 2018).

    The step size is relative to the RMS of the parameter, and `lr` is only an upper limit.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
    ) -> None:
        settings: Group = {"lr": lr, "beta2_decay": beta2_decay, "eps": eps, "d": d}
        settings |= {"weight_decay": weight_decay, "foreach": foreach, "maximize": maximize}
        super().__init__(params, settings, **_ADAFACTOR_RULES)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        slope, state = _slope(self, grad, group), self.state[parameter]
        squares = slope * slope
        latest = {"variance": squares}
        if slope.ndim > 1:
            latest = {"row_var": squares.mean(-1, True), "col_var": squares.mean(-2, True)}
        if not state:
            state["step"] = host_number(0)
            state.update({name: zeros_like(each) for name, each in latest.items()})
        step = self._count(state)
        weight = operand(step ** group["beta2_decay"]).to(slope)
        for name, each in latest.items():
            state[name].lerp_(each, weight)

        floor, least_scale = group["eps"]
        floor = dtypes.finfo(parameter.dtype).eps if floor is None else floor
        if slope.ndim > 1:
            rows = state["row_var"]
            variance = rows * state["col_var"] / rows.mean(-2, True).clamp(min=floor)
        else:
            variance = state["variance"]
        move = slope * variance.clamp(min=floor * floor).rsqrt()
        size = _root_mean_square(parameter).clamp(min=least_scale)
        size = size / (_root_mean_square(move) / group["d"]).clamp(min=1)
        _decay(parameter, group)
        parameter.sub_(move * (size * operand(min(float(group["lr"]), step**-0.5))))


class Muon(Builtin):
    """Steps by the orthogonalised momentum, which is computed in bfloat16."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
    ) -> None:
        settings: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum}
        settings |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "eps": eps}
        settings |= {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, settings, **_MUON_RULES)
        for parameter in self._parameters():
            if parameter.ndim != 2:
                raise ValueError(f"Muon(): takes only 2D parameters, not {tuple(parameter.shape)}")

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        slope, state = _slope(self, grad, group), self.state[parameter]
        if "momentum_buffer" not in state:
            state["momentum_buffer"] = zeros_like(slope)
        mean = state["momentum_buffer"].lerp_(slope, operand(1 - group["momentum"]).to(slope))
        if group["nesterov"]:
            mean = slope.lerp(mean, operand(group["momentum"]).to(slope))
        move = _orthogonalised(mean, group).to(parameter.dtype)
        rows, columns = parameter.shape
        if group["adjust_lr_fn"] == "match_rms_adamw":
            gain = 0.2 * math.sqrt(max(rows, columns))
        else:
            gain = math.sqrt(max(1, rows / columns))
        _decay(parameter, group)
        parameter.sub_(move * operand(float(group["lr"]) * gain))


def _orthogonalised(matrix: Tensor, group: Group) -> Tensor:
    """The Newton-Schulz iteration, which maps each singular value `s` to `as + bs³ + cs⁵`."""
    a, b, c = group["ns_coefficients"]
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix).to(dtypes.bfloat16)
    x = x / x.norm().clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
