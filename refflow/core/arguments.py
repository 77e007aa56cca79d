"""Checks a caller's arguments against an op's annotations, so that its body can trust them."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, TypedDict, cast

import numpy as np

from refflow.core import dtypes
from refflow.core.devices import Device, device
from refflow.core.layout import layout, memory_format
from refflow.core.promotion import can_cast
from refflow.core.random import Generator
from refflow.core.tensor import Tensor

Ints = int | Sequence[int]

# Keywords, mostly NumPy's, that stand for ours.
_OTHER_SPELLINGS = {
    "axis": "dim",
    "keepdims": "keepdim",
    "self": "input",
    "x": "input",
    "input": "x",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "from": "from_",  # which Python does not allow as a parameter's name
}

# The keywords that older code gives by position, before what they scale: `x.add_(-lr, grad)`.
_FACTORS = {
    **dict.fromkeys(["add", "sub"], ("alpha",)),
    **dict.fromkeys(["addcmul", "addcdiv"], ("value",)),
    **dict.fromkeys(["addmm", "addmv", "addr", "addbmm", "baddbmm"], ("beta", "alpha")),
}


class Options(TypedDict, total=False):
    """The keywords that every function which makes a tensor takes."""

    dtype: dtypes.dtype | None
    layout: layout | None
    device: Device | None
    requires_grad: bool
    pin_memory: bool | None
    placement: Any  # with `sbp`, for a global tensor. The op itself never sees these two
    sbp: Any


_OPTIONS = {
    "dtype": "dtype | None",
    "layout": "layout | None",
    "device": "Device | None",
    "requires_grad": "bool | None",
    "pin_memory": "bool | None",
}


class _Mismatch(Exception):
    pass


def _instance(*kinds: type) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        if not isinstance(value, kinds):
            raise _Mismatch
        return value

    return convert


def _number(value: Any) -> Any:
    # A tensor that requires grad is refused, since as a number it would lose its gradient.
    is_scalar = isinstance(value, Tensor) and not value.ndim and not value.requires_grad
    if is_scalar or isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError(f"the integer {value} does not fit 64 bits")
    return _instance(bool, int, float, complex)(value)


def _int(value: Any) -> int:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise _Mismatch
    if not -(2**63) <= value < 2**63:
        raise ValueError(f"the integer {value} does not fit 64 bits")
    return operator.index(value)


def _sequence(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda value: tuple(map(convert, _instance(tuple, list)(value)))


def _dtype(value: Any) -> Any:
    return _instance(dtypes.dtype)(
        dtypes.OF_PYTHON.get(value) if isinstance(value, type) else value
    )


def _layout(value: Any) -> Any:
    if _instance(layout)(value) is not layout.strided:
        raise NotImplementedError(f"only strided tensors can be made, not {value}")
    return value


# For each annotation, how it reads in an error and what gives an argument its plain form.
_KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Any": ("anything", lambda value: value),
    "None": ("None", _instance(type(None))),
    "Tensor": ("a tensor", _instance(Tensor)),
    "Number": ("a number", _number),
    "bool": ("a bool", lambda value: bool(_instance(bool, np.bool_)(value))),
    "int": ("an int", _int),
    "float": ("a float", lambda value: float(_instance(int, float)(_number(value)))),
    "str": ("a string", _instance(str)),
    "dtype": ("a dtype", _dtype),
    "Device": ("a device", lambda value: device(_instance(device, str, int)(value))),
    "layout": ("a layout", _layout),
    "memory_format": ("a memory format", _instance(memory_format)),
    "Generator": ("a generator", _instance(Generator)),
    "Callable[..., Tensor]": ("a function", _instance(cast(type, Callable))),
}
_KINDS["Callable[..., Any]"] = _KINDS["Callable[..., Tensor]"]
for _name, _plural in {"int": "ints", "float": "floats", "Tensor": "tensors"}.items():
    _KINDS[f"Sequence[{_name}]"] = f"a sequence of {_plural}", _sequence(_KINDS[_name][1])


@cache
def _alternatives(annotation: str) -> list[tuple[str, Callable[[Any], Any]]]:
    names = annotation.replace("Ints", "int | Sequence[int]").split(" | ")
    return [_KINDS[name.removeprefix("dtypes.")] for name in names]


def convert(name: str, value: Any, annotation: str) -> Any:
    """`value` in the plain form of the first kind in `annotation` that it can take."""
    if name == "inplace":  # PyTorch only tests its truth, and models pass None or 1
        return bool(value)
    kinds = _alternatives(annotation)
    for _, plain in kinds:
        try:
            return plain(value)
        except _Mismatch:
            continue
    shown = "a tensor" if isinstance(value, Tensor) else type(value).__name__
    if isinstance(value, Tensor) and value.requires_grad:
        shown += " that requires grad"
    elif isinstance(value, np.ndarray):
        shown = "numpy.ndarray"
    elif isinstance(value, int | float | complex | str):
        shown += f" {value!r}"
    elif isinstance(value, tuple | list):
        names = ["Tensor" if isinstance(item, Tensor) else type(item).__name__ for item in value]
        shown += f" of {', '.join(dict.fromkeys(names)) or 'nothing'}"
    raise TypeError(f"{name} must be {' or '.join(text for text, _ in kinds)}, not {shown}")


class Parameters:
    """An op's signature, which is read on its first call to keep importing quick."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def _kinds(self) -> tuple[list[str], str | None, dict[str, str]]:
        """The positional names, the name of `*args`, and the annotation of every name."""
        annotations: dict[str, str] = {}
        positional, rest = [], None
        for name, parameter in self.signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                annotations |= _OPTIONS
                continue
            annotations[name] = parameter.annotation
            if parameter.kind is parameter.VAR_POSITIONAL:
                rest = name
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                positional.append(name)
        return positional, rest, annotations

    def implied_by(
        self, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any], with_dtype: bool
    ) -> dict[str, Any]:
        """The `dtype` and `device` of `out`, for an op that takes them and was given none."""
        positional, _, annotations = self._kinds
        implied: dict[str, Any] = {"device": out.device}
        if with_dtype and all(can_cast(x.dtype, out.dtype) for x in args if isinstance(x, Tensor)):
            implied["dtype"] = out.dtype
        free = annotations.keys() - set(positional[: len(args)])
        return {n: value for n, value in implied.items() if n in free and kwargs.get(n) is None}

    def convert(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """The arguments in plain form: NumPy's numbers and spellings become Python's and ours."""
        positional, rest, annotations = self._kinds
        if len(args) > len(positional) and not rest:
            args, kwargs = self._with_factors_named(args, kwargs)
        names = [*positional, *[rest or ""] * len(args)]
        plain = [convert(n, arg, annotations[n]) for n, arg in zip(names, args, strict=False)]
        keywords = {}
        for given, value in kwargs.items():
            name = given if given in annotations else _OTHER_SPELLINGS.get(given, given)
            if name not in annotations:
                raise TypeError(f"got the unexpected keyword argument {given!r}")
            if name in keywords or name in names[: len(args)]:
                raise TypeError(f"got two values for {name}")
            keywords[name] = convert(name, value, annotations[name])
        while len(plain) < len(positional) and positional[len(plain)] in keywords:
            plain.append(keywords.pop(positional[len(plain)]))
        if rest in keywords:
            plain.append(keywords.pop(rest))
        for name in positional[len(plain) :]:
            is_required = self.signature.parameters[name].default is inspect.Parameter.empty
            if is_required and name not in keywords:
                raise TypeError(f"the argument {name} is missing")
        return plain, keywords

    def _with_factors_named(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Surplus arguments can only be factors. `beta` stands before the input or after it."""
        count, names = len(self._kinds[0]), _FACTORS.get(self.function.__name__, ())
        surplus = len(args) - count
        if surplus > len(names) or kwargs.keys() & names or not isinstance(args[-1], Tensor):
            raise TypeError(f"takes at most {count} positional arguments: {len(args)} given")
        factors, term = list(args[: surplus + 1]), args[surplus + 1 :]
        input = factors.pop(1 if "beta" in names and not isinstance(args[0], Tensor) else 0)
        return [input, *term], kwargs | dict(zip(names, factors, strict=False))
