"""What every transform has: an inverse, a cache of the last pair, and equality."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Sequence
from typing import Any

from refflow.core.tensor import Tensor
from refflow.core.trees import tree_map_only


class Transform:
    """A map with a known Jacobian determinant.

    A subclass states `domain`, `codomain` and `bijective`, and defines `_call`, `_inverse` and
    `log_abs_det_jacobian`. With `cache_size=1`, inverting the latest result returns the very
    tensor that it came from.
    """

    domain: Any
    codomain: Any
    bijective: Any = False
    _inv: weakref.ref[Transform] | None = None  # weak, because the inverse refers back

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ValueError(f"cache_size must be 0 or 1, not {cache_size}")
        self._cache_size = cache_size
        self._cached_x_y: tuple[Any, Any] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_inv": None}

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _missing(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}")

    @property
    def event_dim(self) -> int:
        before, after = self.domain.event_dim, self.codomain.event_dim
        if before != after:
            raise ValueError(f"the domain has {before} event dims, but the codomain {after}")
        return int(before)

    @property
    def sign(self) -> Tensor | int:
        """Of a monotone map of numbers: 1 where it rises, and -1 where it falls."""
        raise self._missing("sign")

    @property
    def inv(self) -> Transform:
        inverse = self._inv() if self._inv else None
        if inverse is None:
            inverse = self._make_inverse()
            self._inv, inverse._inv = weakref.ref(inverse), weakref.ref(self)
        return inverse

    def _make_inverse(self) -> Transform:
        return _InverseTransform(self)

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        if type(self).__init__ is not Transform.__init__:
            raise self._missing("with_cache")
        return type(self)(cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        if not self._cache_size:
            return self._call(x)
        if x is not self._cached_x_y[0]:
            self._cached_x_y = x, self._call(x)
        y: Tensor = self._cached_x_y[1]
        return y

    def _inv_call(self, y: Tensor) -> Tensor:
        if not self._cache_size:
            return self._inverse(y)
        if y is not self._cached_x_y[1]:
            self._cached_x_y = self._inverse(y), y
        x: Tensor = self._cached_x_y[0]
        return x

    def _call(self, x: Tensor) -> Tensor:
        raise self._missing("_call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise self._missing("_inverse")

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """log |det dy/dx| for each event, where `y` is the image of `x`."""
        raise self._missing("log_abs_det_jacobian")

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return shape


def _same(a: Any, b: Any) -> bool:
    verdict = a == b
    return bool(verdict.all() if isinstance(verdict, Tensor) else verdict)


def cached(value: Any, cache_size: int) -> Any:
    """`value`, with that cache in any transforms that it is or lists."""
    return tree_map_only(Transform, lambda each: each.with_cache(cache_size), value)


class Described(Transform):
    """A transform that its class and the attributes named in `_fields` describe in full."""

    _fields: tuple[str, ...] = ()

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and all(
            _same(getattr(self, name), getattr(other, name)) for name in self._fields
        )

    def with_cache(self, cache_size: int = 1) -> Transform:
        if cache_size == self._cache_size:
            return self
        twin = copy.copy(self)
        Transform.__init__(twin, cache_size)
        vars(twin).update({name: cached(vars(self)[name], cache_size) for name in self._fields})
        return twin


class _InverseTransform(Described):
    """A transform read backwards. The two share a cache."""

    _fields = ("_forward",)

    def __init__(self, transform: Transform) -> None:
        super().__init__(transform._cache_size)
        self._forward = transform

    def _torch_attributes(self) -> dict[str, Any]:
        return {"_inv": self._forward}

    def __getattr__(self, name: str) -> Any:
        if name == "_forward" and "_cache_size" in vars(self):
            raise RuntimeError("PyTorch pickled this inverse without the transform that it inverts")
        raise AttributeError(f"'_InverseTransform' object has no attribute {name!r}")

    domain = property(lambda self: self._forward.codomain)
    codomain = property(lambda self: self._forward.domain)
    bijective = property(lambda self: self._forward.bijective)

    @property
    def sign(self) -> Tensor | int:
        return self._forward.sign

    @property
    def inv(self) -> Transform:
        return self._forward

    def __repr__(self) -> str:
        return f"_InverseTransform({self._forward})"

    def __call__(self, x: Tensor) -> Tensor:
        return self._forward._inv_call(x)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._forward.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.inverse_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._forward.forward_shape(shape)


def split_shape(shape: Sequence[int], event_dim: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The batch's part of `shape`, and the event's."""
    cut = len(shape) - event_dim
    if cut < 0:
        raise ValueError(f"an event has {event_dim} dims, but the shape is {tuple(shape)}")
    return tuple(shape[:cut]), tuple(shape[cut:])
