"""What the groups of kernels share."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


class Group(NamedTuple):
    """One reference with its inputs. `kernel(*inputs, how)` is the variant that `how` names."""

    reference: Callable
    inputs: list
    kernel: Callable
    right: list[str]
    wrong: list[str]
    is_backward: bool = False  # If so, the first input is the gradient of the reference's output.


GROUPS: dict[str, Callable[[], Group]] = {}


def group(name, *dtypes):
    """Registers a function that makes a group, once for each dtype."""

    def register(make):
        for dtype in dtypes:
            GROUPS[f"{name}, {str(dtype).removeprefix('torch.')}"] = partial(make, dtype)
        return make

    return register


def randn(dtype, *shape, std=1.0, mean=0.0):
    return (torch.randn(*shape) * std + mean).to(dtype)


def wide(*tensors):
    """Casts to the accumulator's dtype, which is float32 unless the tensors are float64."""
    found = [x if x.dtype == torch.float64 else x.float() for x in tensors]
    return found if len(found) > 1 else found[0]


def through(x, dtype):
    """Rounds to a narrow dtype and widens again, as storing a value does."""
    return x.to(dtype).float()


def narrow_sum(terms, dtype):
    """Adds up along the first dim, in an accumulator of `dtype`."""
    total = torch.zeros_like(terms[0], dtype=dtype)
    for term in terms:
        total += term.to(dtype)
    return total.float()
