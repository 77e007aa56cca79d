"""Validates the settings of optimizers."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from refflow.core.tensor import Tensor

Rule = tuple[str, Callable[[Any], bool]]

NOT_NEGATIVE: Rule = "at least 0", lambda x: x >= 0
FRACTION: Rule = "between 0 and 1", lambda x: 0 <= x <= 1

_USUAL: dict[str, Rule] = {
    "betas": ("two numbers in [0, 1)", lambda xs: len(xs) == 2 and all(0 <= x < 1 for x in xs)),
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum"), NOT_NEGATIVE),
}


def check(owner: object, settings: Mapping[str, Any], **rules: Rule) -> None:
    """Checks each setting against the given rule, or else against the default rule for its name."""
    prefix = f"{type(owner).__name__}():"
    for name, (wanted, holds) in (_USUAL | rules).items():
        if name not in settings:
            continue
        value = settings[name]
        for each in value if isinstance(value, tuple | list) else [value]:
            if isinstance(each, Tensor) and each.numel() != 1:
                raise ValueError(f"{prefix} a tensor for {name} must have one element, not {each}")
        if not holds(value):
            raise ValueError(f"{prefix} {name} must be {wanted}, not {value!r}")
    if settings.get("fused") and settings.get("foreach"):
        raise RuntimeError(f"{prefix} fused and foreach cannot both be True")
    if settings.get("differentiable"):
        raise NotImplementedError(f"{prefix} differentiable=True is not implemented")
