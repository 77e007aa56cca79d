"""Symbolic versions of `len`, `int`, `float`, `min`, `max` and the functions of `math`.

Python makes these return a plain number, or branch on a comparison. So when one of them meets a
symbol, its name is shadowed in the globals of the calling module, and the model is traced again.
The shadows behave as the originals do for anything else, and are removed after each trace.
"""

from __future__ import annotations

import builtins
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np

from refflow.core.tensor import Tensor
from refflow.onnx.sizes import expressions
from refflow.onnx.sizes.expressions import apply, is_symbol


def _len(sized: Any, /) -> Any:
    return sized.shape[0] if isinstance(sized, Tensor) and sized.ndim else len(sized)


def _extreme(original: Callable[..., Any], symbolic: Callable[..., Any]) -> Callable[..., Any]:
    def choose(*args: Any, **options: Any) -> Any:
        if options.get("key") or not args:
            return original(*args, **options)
        items = list(args[0]) if len(args) == 1 else args
        if any(map(is_symbol, items)) and all(isinstance(x, int | float) for x in items):
            return symbolic(*items)
        return original(items, **options)

    return choose


def _number_type(original: type, symbolic: Callable[[Any], Any]) -> type:
    """Returns a stand-in for `int` or `float` that also serves in `isinstance` and as a dtype."""

    class StandIn(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            is_symbolic = len(args) == 1 and is_symbol(args[0])
            return symbolic(args[0]) if is_symbolic else original(*args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is original

        def __hash__(cls) -> int:
            return hash(original)

    return StandIn(original.__name__, (original,), {"dtype": np.dtype(original)})


def _math_function(name: str, symbolic: Any) -> Callable[..., Any]:
    original = getattr(math, name)
    return lambda *args: symbolic(*args) if any(map(is_symbol, args)) else original(*args)


def _log(x: Any, base: Any = None) -> Any:
    return apply("log", x) if base is None else apply("log", x) / apply("log", base)


_MATH = {
    name: _math_function(name, symbolic)
    for name, symbolic in {
        "sqrt": lambda x: apply("sqrt", x),
        "exp": lambda x: apply("exp", x),
        "log": _log,
        "log2": lambda x: apply("log2", x),
        "log10": lambda x: _log(x, 10),
        "pow": lambda x, y: apply("**", x * 1.0, y),
        "fabs": lambda x: abs(x) * 1.0,
        "isfinite": lambda x: math.isfinite(x.value),
        "isinf": lambda x: math.isinf(x.value),
        "isnan": lambda x: math.isnan(x.value),
    }.items()
}
_BUILTINS = {
    "len": _len,
    "min": _extreme(min, expressions.minimum),
    "max": _extreme(max, expressions.maximum),
    "int": _number_type(int, expressions.trunc),
    "float": _number_type(float, lambda x: x * 1.0),
}
_SYMBOLIC_MATH = SimpleNamespace(**vars(math) | _MATH)
_ABSENT = object()


class Shadows:
    """The names that are to be shadowed in one export."""

    def __init__(self) -> None:
        self._wanted: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def __len__(self) -> int:
        return len(self._wanted)

    def suggest(self, *names: str) -> None:
        """Records which of the names are used by the code that has just met a symbol."""
        frame: FrameType | None = sys._getframe(1)
        while frame and frame.f_globals.get("__name__", "").startswith(f"{__package__}."):
            frame = frame.f_back
        if frame is None:
            return
        space, is_ours = frame.f_globals, frame.f_globals.get("__name__", "").startswith("refflow.")
        for name in frame.f_code.co_names:
            found = space.get(name, getattr(builtins, name, None))
            if name in names and name in _BUILTINS and found is getattr(builtins, name):
                if not (is_ours and name in ("int", "float")):  # We test types by identity.
                    self._wanted[id(space), name] = space, _BUILTINS[name]
            elif "math" in names and found is math:
                self._wanted[id(space), name] = space, _SYMBOLIC_MATH
            elif "math" in names and name in _MATH and found is getattr(math, name):
                self._wanted[id(space), name] = space, _MATH[name]

    @contextmanager
    def installed(self) -> Iterator[None]:
        shadowed = [(space, name, shadow) for (_, name), (space, shadow) in self._wanted.items()]
        originals = [space.get(name, _ABSENT) for space, name, _ in shadowed]
        try:
            for space, name, shadow in shadowed:
                space[name] = shadow
            yield
        finally:
            for (space, name, _), original in zip(shadowed, originals, strict=True):
                if original is _ABSENT:
                    space.pop(name, None)
                else:
                    space[name] = original
