"""The Kullback-Leibler divergence, looked up by the classes of its two arguments."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from refflow.core.tensor import Tensor
from refflow.distributions.distribution import Distribution

__all__ = ["kl_divergence", "register_kl"]

Rule = Callable[[Any, Any], Tensor]
R = TypeVar("R", bound=Rule)
_KL_REGISTRY: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[R], R]:
    """Makes the decorated function the divergence for these classes and their subclasses."""
    for name, kind in ("type_p", type_p), ("type_q", type_q):
        if not isinstance(kind, type):
            raise TypeError(f"{name} must be a class of distributions, not {kind!r}")

    def register(rule: R) -> R:
        _KL_REGISTRY[type_p, type_q] = rule
        _rule_for.cache_clear()
        return rule

    return register


@functools.lru_cache(maxsize=1024)
def _rule_for(p: type, q: type) -> Rule:
    """Returns the most specific registered rule. In a tie, the class of `p` decides."""
    pairs = [(a, b) for a in p.__mro__ for b in q.__mro__ if (a, b) in _KL_REGISTRY]
    if not pairs:
        raise NotImplementedError(f"no KL divergence is known from {p.__name__} to {q.__name__}")
    by_p, by_q = pairs[0], min(pairs, key=lambda pair: q.__mro__.index(pair[1]))
    if _KL_REGISTRY[by_p] is not _KL_REGISTRY[by_q]:
        warnings.warn(
            f"two rules fit the KL divergence from {p.__name__} to {q.__name__}; "
            f"settle it with register_kl({by_p[0].__name__}, {by_q[1].__name__})",
            RuntimeWarning,
            stacklevel=3,
        )
    return _KL_REGISTRY[by_p]


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """Returns the expectation of `log p - log q` under `p`, for each member of the batch."""
    kinds: tuple[type, type] = type(p), type(q)
    return _rule_for(*kinds)(p, q)
