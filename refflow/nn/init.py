"""Initialisers for parameters. Each fills its tensor in place, outside autograd, and returns it."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from refflow.autograd import no_grad
from refflow.core.random import Generator
from refflow.core.tensor import Tensor
from refflow.ops.creation.factories import empty_like
from refflow.ops.linalg.qr import linalg_qr
from refflow.ops.random.uniform_and_normal import randperm

_LINEAR = ["linear", "sigmoid", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3))]
_MIN_ACCEPTANCE = 0.3  # `trunc_normal_` proposes normal draws if at least this share is accepted.
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """Returns the factor that compensates for the variance that an activation function removes."""
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        if isinstance(slope, bool) or not isinstance(slope, int | float):
            raise ValueError(f"calculate_gain(): the slope must be a number, not {param!r}")
        return math.sqrt(2 / (1 + slope**2))
    if nonlinearity not in _GAINS:
        raise ValueError(f"calculate_gain(): unknown nonlinearity {nonlinearity!r}")
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    """Returns how many inputs feed each output of a weight, and how many outputs each
    input feeds.
    """
    if tensor.ndim < 2:
        raise ValueError(
            f"fan-in and fan-out need at least 2 dimensions, not shape {tuple(tensor.shape)}"
        )
    taps = tensor.shape[2:].numel()
    return tensor.shape[1] * taps, tensor.shape[0] * taps


@no_grad()
def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.uniform_(a, b, generator=generator)


@no_grad()
def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    return tensor.normal_(mean, std, generator=generator)


@no_grad()
def constant_(tensor: Tensor, val: float) -> Tensor:
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return constant_(tensor, 1)


@no_grad()
def eye_(tensor: Tensor) -> Tensor:
    """Fills a matrix, which need not be square, with the identity."""
    _check_rank(tensor, "eye_", 2, 2)
    tensor.zero_().diagonal().fill_(1)
    return tensor


@no_grad()
def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """Fills a convolution weight so that it copies as many channels of each group as it can."""
    _check_rank(tensor, "dirac_", 3, 5)
    if tensor.shape[0] % groups:
        raise ValueError(
            f"dirac_(): {tensor.shape[0]} outputs are not divisible by {groups} groups"
        )
    if tensor.zero_().numel():
        centre = tensor[(..., *(size // 2 for size in tensor.shape[2:]))]
        centre.unflatten(0, (groups, -1)).diagonal(0, 1, 2).fill_(1)
    return tensor


def _check_rank(tensor: Tensor, caller: str, least: int, most: float = math.inf) -> None:
    if not least <= tensor.ndim <= most:
        more = "" if most == least else " or more" if most == math.inf else f" to {most}"
        raise ValueError(
            f"{caller}(): expected {least}{more} dimensions, not shape {tuple(tensor.shape)}"
        )


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Draws uniformly, with a standard deviation of `gain · √(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Draws normally, with a standard deviation of `gain · √(2 / (fan_in + fan_out))`."""
    return normal_(tensor, 0, _xavier_std(tensor, gain), generator)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    if mode.lower() not in ("fan_in", "fan_out"):
        raise ValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]


def _kaiming_std(tensor: Tensor, slope: float, mode: str, nonlinearity: str) -> float:
    fan = _calculate_correct_fan(tensor, mode) if tensor.numel() else 1
    return calculate_gain(nonlinearity, slope) / math.sqrt(fan)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draws uniformly, with a standard deviation of `gain / √fan`. `a` is a leaky ReLU's slope."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Draws normally, with a standard deviation of `gain / √fan`. `a` is a leaky ReLU's slope."""
    return normal_(tensor, 0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


@no_grad()
def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Draws from a normal distribution that is truncated to the values between `a` and `b`.

    This is rejection sampling: each round draws a whole tensor, and fills the elements that have no
    accepted value yet.
    """
    if a > b or std <= 0:
        raise ValueError(f"trunc_normal_(): needs a <= b and std > 0, not {a=}, {b=}, {std=}")
    if tensor.is_meta:
        return tensor
    if not a - 2 * std <= mean <= b + 2 * std:
        warnings.warn(f"trunc_normal_(): {mean=} is over 2 std away from [{a}, {b}]", stacklevel=2)
    at_a, at_b = (math.erf((end - mean) / std / math.sqrt(2)) for end in (a, b))
    mass = (at_b - at_a) / 2
    peak = (min(max(mean, a), b) - mean) / std

    def propose() -> tuple[Tensor, Tensor]:
        """Returns candidate values, and a mask of those that are rejected."""
        x = empty_like(tensor)
        if mass > _MIN_ACCEPTANCE:
            x.normal_(mean, std, generator=generator)
            return x, (x < a) | (x > b)
        x.uniform_(a, b, generator=generator)
        log_density = (peak**2 - ((x - mean) / std) ** 2) / 2
        return x, empty_like(x).uniform_(generator=generator).log() > log_density

    values, pending = propose()
    while pending.any():
        candidates, rejected = propose()
        values, pending = candidates.where(pending, values), pending & rejected
    return tensor.copy_(values)


@no_grad()
def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """Draws a matrix with orthonormal rows or columns. Dims after the first are flattened."""
    _check_rank(tensor, "orthogonal_", 2)
    if not tensor.numel() or tensor.is_meta:
        return tensor
    noise = tensor.new_empty(tensor.flatten(1).shape).normal_(generator=generator)
    is_wide = noise.shape[0] < noise.shape[1]
    q, r = linalg_qr(noise.T if is_wide else noise)
    q = q * r.diagonal().sgn()  # Fixing the signs makes the distribution uniform.
    return tensor.copy_((q.T if is_wide else q).reshape(tensor.shape) * gain)


@no_grad()
def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Draws normally, then sets the fraction `sparsity` of each column, rounded up, to zero."""
    _check_rank(tensor, "sparse_", 2, 2)
    if tensor.is_meta:
        return tensor
    rows = tensor.shape[0]
    for column in tensor.normal_(0, std, generator=generator).unbind(1):
        column[randperm(rows, generator=generator)[: math.ceil(sparsity * rows)]] = 0
    return tensor


def _older_spelling(fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(fill)
    def warned(*args: Any, **kwargs: Any) -> Tensor:
        name = fill.__name__
        warnings.warn(f"init.{name[:-1]} is deprecated; use init.{name}", FutureWarning, 2)
        return fill(*args, **kwargs)

    return warned


constant = _older_spelling(constant_)
dirac = _older_spelling(dirac_)
eye = _older_spelling(eye_)
kaiming_normal = _older_spelling(kaiming_normal_)
kaiming_uniform = _older_spelling(kaiming_uniform_)
normal = _older_spelling(normal_)
orthogonal = _older_spelling(orthogonal_)
sparse = _older_spelling(sparse_)
uniform = _older_spelling(uniform_)
xavier_normal = _older_spelling(xavier_normal_)
xavier_uniform = _older_spelling(xavier_uniform_)
