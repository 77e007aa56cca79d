"""Checking gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refflow.autograd.engine import grad
from refflow.core import dtypes
from refflow.core.random import Generator
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.from_data import tensor
from refflow.ops.random import rand_like


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    fast_mode: bool = False,
) -> bool:
    """Whether the Jacobian that `backward` gives is that of central differences of width `eps`.

    It covers every input that requires grad; use float64. A complex number counts as two reals.
    The whole Jacobian is always compared, whatever `fast_mode` and the `check_` flags say.
    """
    args = _as_tuple(inputs)
    varied = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not varied:
        raise ValueError("gradcheck(): no input requires grad")
    try:
        for position, x in varied.items():
            if x.dtype is not dtypes.widest(x.dtype):
                warnings.warn(f"gradcheck(): input {position} is only {x.dtype.name}", stacklevel=2)
            if x._layout.is_expanded:
                raise RuntimeError(f"gradcheck(): input {position} is expanded; clone it")
            _compare(position, x, lambda: _inexact(func(*args)), eps, atol, rtol, nondet_tol)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> bool:
    """`gradcheck` of the backward pass of `func`, in its inputs and in `grad_outputs`."""
    args = _as_tuple(inputs)
    if grad_outputs is None:
        source = Generator().manual_seed(0)
        outputs = _inexact(func(*args))
        grad_outputs = [(2 * rand_like(y, generator=source) - 1).requires_grad_() for y in outputs]

    def backward_pass(*both: Any) -> list[Tensor]:
        own, weights = both[: len(args)], both[len(args) :]
        pairs = [
            (y, w) for y, w in zip(_inexact(func(*own)), weights, strict=True) if y.requires_grad
        ]
        varied = [x for x in own if isinstance(x, Tensor) and x.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        found = grad(outputs, varied, seeds, create_graph=True, allow_unused=True)
        return [each for each in found if each is not None]

    return gradcheck(backward_pass, (*args, *_as_tuple(grad_outputs)), **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _inexact(outputs: Any) -> list[Tensor]:
    return [y for y in _as_tuple(outputs) if isinstance(y, Tensor) and y.dtype.is_inexact]


def _reals(x: Tensor) -> Array:
    """A copy of the elements as a vector of float64, with two for a complex number."""
    return x.detach().to(dtypes.widest(x.dtype)).numpy(force=True).flatten().view(np.float64)


def _from_reals(values: Array, like: Tensor) -> Tensor:
    elements = values.view(dtypes.widest(like.dtype).numpy).reshape(like.shape)
    return tensor(elements, dtype=like.dtype, device=like.device)


def _numerical(x: Tensor, evaluate: Callable[[], list[Tensor]], eps: float) -> list[list[Array]]:
    """For each real in `x`, the slope of each output. `x` is nudged in place, and put back."""
    start, slopes = _reals(x), []

    def outputs_at(values: Array) -> list[Array]:
        x.data.copy_(_from_reals(values, x))
        return [_reals(y) for y in evaluate()]

    try:
        for nudge in eps * np.eye(start.size):
            ends = zip(outputs_at(start + nudge), outputs_at(start - nudge), strict=True)
            slopes.append([(above - below) / (2 * eps) for above, below in ends])
    finally:
        x.data.copy_(_from_reals(start, x))
    return slopes


def _analytical(x: Tensor, y: Tensor) -> Array:
    """The Jacobian, a row for each real in `y`, from one backward pass each."""
    jacobian = np.zeros((_reals(y).size, _reals(x).size))
    for row, seed in enumerate(np.eye(len(jacobian)) if y.requires_grad else ()):
        (found,) = grad(y, x, _from_reals(seed, y), retain_graph=True, allow_unused=True)
        if found is not None:
            jacobian[row] = _reals(found)
    return jacobian


def _compare(
    position: int,
    x: Tensor,
    evaluate: Callable[[], list[Tensor]],
    eps: float,
    atol: float,
    rtol: float,
    nondet_tol: float,
) -> None:
    slopes = _numerical(x, evaluate, eps)
    outputs = evaluate()
    for index, y in enumerate(outputs):
        if not y.requires_grad and any(other.requires_grad for other in outputs):
            continue  # declared to have no gradient
        found = _analytical(x, y)
        expected = np.array([each[index] for each in slopes]).T.reshape(found.shape)
        which = f"output {index} with respect to input {position}"
        if not np.allclose(found, expected, rtol, atol):
            raise GradcheckError(
                f"Jacobian mismatch for {which}\nnumerical:\n{expected}\nanalytical:\n{found}"
            )
        if not np.allclose(found, _analytical(x, y), 0, nondet_tol):
            raise GradcheckError(f"two backward passes disagree for {which}")
