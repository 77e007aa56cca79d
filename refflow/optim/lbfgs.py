"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.autograd import enable_grad, no_grad
from refflow.core.tensor import Tensor
from refflow.ops.creation.factories import zeros_like
from refflow.ops.pointwise.complex_numbers import view_as_real
from refflow.ops.shape.joining import cat
from refflow.optim.line_search import Point, strong_wolfe
from refflow.optim.optimizer import Group, Optimizer, ParamsT, State
from refflow.optim.settings import check
from refflow.optim.stepping import operand

_LEAST_CURVATURE = 1e-10


def _real(x: Tensor) -> Tensor:
    return view_as_real(x.resolve_conj()) if x.is_complex() else x


class LBFGS(Optimizer):
    """A quasi-Newton method. It treats all parameters as one vector, so it takes only one group.

    Each `step` runs up to `max_iter` iterations, and needs a closure that clears the gradients,
    computes the loss and calls `backward`. `line_search_fn` is None or "strong_wolfe".
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        settings: Group = {"lr": lr, "max_iter": max_iter, "max_eval": max_eval}
        settings |= {"tolerance_grad": tolerance_grad, "tolerance_change": tolerance_change}
        settings |= {"history_size": history_size, "line_search_fn": line_search_fn}
        check(self, settings)
        super().__init__(params, settings)
        if len(self.param_groups) != 1:
            raise ValueError(f"LBFGS(): takes one parameter group, not {len(self.param_groups)}")

    def _torch_attributes(self) -> dict[str, Any]:
        return {"_params": self.param_groups[0]["params"], "_numel_cache": None}

    @no_grad()
    def step(self, closure: Any) -> Any:  # type: ignore[override]
        """Returns the loss from before the first iteration."""
        group, state = self.param_groups[0], self.state[self._parameters()[0]]
        if group["line_search_fn"] not in (None, "strong_wolfe"):
            found = group["line_search_fn"]
            raise RuntimeError(f"line_search_fn must be None or 'strong_wolfe', not {found!r}")
        last_eval = state.setdefault("func_evals", 0) + group["max_eval"]
        state.setdefault("n_iter", 0)

        def evaluate() -> tuple[Any, Tensor]:
            with enable_grad():
                loss = closure()
            state["func_evals"] += 1
            grads = [zeros_like(p) if p.grad is None else p.grad for p in self._parameters()]
            return loss, cat([_real(grad.to_dense()).reshape(-1) for grad in grads])

        first_loss, grad = evaluate()
        loss, least_change = float(first_loss), group["tolerance_change"]
        if _largest(grad) <= group["tolerance_grad"]:
            return first_loss
        for remaining in reversed(range(group["max_iter"])):
            state["n_iter"] += 1
            direction, t = _direction(state, grad, group["history_size"]), group["lr"]
            if state["n_iter"] == 1:
                t = min(1.0, 1 / float(grad.abs().sum())) * t
            state.update(
                d=direction, t=_stored(t, group, grad), prev_flat_grad=grad, prev_loss=loss
            )
            start = Point(0.0, loss, float(grad.dot(direction)), grad)
            if start.slope > -least_change:
                break
            if group["line_search_fn"]:
                budget = last_eval - state["func_evals"]
                t, loss, _, grad = self._search(evaluate, start, direction, float(t), budget)
                state["t"] = _stored(t, group, grad)
            self._move(direction, t)
            if remaining and not group["line_search_fn"]:
                latest, grad = evaluate()
                loss = float(latest)
            if (
                state["func_evals"] >= last_eval
                or _largest(grad) <= group["tolerance_grad"]
                or _largest(direction) * abs(float(t)) <= least_change
                or abs(loss - start.loss) < least_change
            ):
                break
        return first_loss

    def _move(self, direction: Tensor, t: float | Tensor) -> None:
        targets = [_real(parameter) for parameter in self._parameters()]
        moves = (direction * operand(float(t))).split([target.numel() for target in targets])
        for target, move in zip(targets, moves, strict=True):
            target.add_(move.view(target.shape))

    def _search(
        self,
        evaluate: Callable[[], tuple[Any, Tensor]],
        start: Point,
        direction: Tensor,
        t: float,
        budget: int,
    ) -> Point:
        origin = [(parameter, parameter.clone()) for parameter in self._parameters()]

        def probe(t: float) -> Point:
            self._move(direction, t)
            loss, grad = evaluate()
            for parameter, value in origin:
                parameter.copy_(value)
            return Point(t, float(loss), float(grad.dot(direction)), grad)

        return strong_wolfe(probe, start, t, _largest(direction), budget)


def _stored(t: Any, group: Group, grad: Tensor) -> Any:
    """Returns a step length as PyTorch's checkpoints store it: `lr` itself, or else a tensor."""
    return group["lr"] if t == group["lr"] else operand(float(t)).to(grad)


def _largest(x: Tensor) -> float:
    return float(x.abs().max())


def _direction(state: State, grad: Tensor, history_size: int) -> Tensor:
    """Records the last step, and returns the search direction from the estimated
    inverse Hessian.
    """
    if state["n_iter"] == 1:
        state.update(old_dirs=[], old_stps=[], ro=[], H_diag=1)
        return -grad
    changes, moves, weights = history = state["old_dirs"], state["old_stps"], state["ro"]
    y, s = grad - state["prev_flat_grad"], state["d"] * operand(float(state["t"]))
    if (curvature := y.dot(s)) > _LEAST_CURVATURE:
        for entries, entry in zip(history, (y, s, 1 / curvature), strict=True):
            entries.append(entry)
            del entries[:-history_size]
        state["H_diag"] = curvature / y.dot(y)

    # The two-loop recursion of Nocedal (1980).
    q, shares = -grad, state.setdefault("al", [None] * history_size)
    for i in reversed(range(len(moves))):
        shares[i] = moves[i].dot(q) * weights[i]
        q -= changes[i] * shares[i]
    q *= state["H_diag"]
    for i in range(len(moves)):
        q += moves[i] * (shares[i] - changes[i].dot(q) * weights[i])
    return q
