"""Validates a caller's arguments against an op's annotations, so that its body can trust them.

Arguments of the common types take a quick check (`Parameters.plain_args`). Anything else, such as a
NumPy integer or a keyword alias, goes through `Parameters.convert`, which also writes the errors.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypedDict, cast

import numpy as np

from refflow.core.dispatch.function_modes import TENSOR_TYPES, overloaded_args
from refflow.core.random import Generator
from refflow.core.tensor import dtypes
from refflow.core.tensor.base import TensorBase
from refflow.core.tensor.devices import Device, device
from refflow.core.tensor.metadata import Size, layout, memory_format
from refflow.core.tensor.promotion import can_cast
from refflow.core.tensor.symbolic import SymbolicNumber
from refflow.core.tensor.tensor import Tensor

Ints = int | Sequence[int]
Data = Any
"""Annotates a parameter that is only read as data. A `Tensor` subclass passed for it does not
override the op, unless the subclass sets `_overrides_data`.
"""

# Aliases of our keyword arguments. Most of them are NumPy's spellings.
_KEYWORD_ALIASES = {
    "axis": "dim",
    "keepdims": "keepdim",
    "self": "input",
    "x": "input",
    "input": "x",
    "a": "input",
    "x1": "input",
    "x2": "other",
    "from": "from_",  # Python does not allow `from` as the name of a parameter.
}

# PyTorch's deprecated signatures take these scale factors by position: `x.add_(-lr, grad)`.
_FACTORS = {
    **dict.fromkeys(["add", "sub"], ("alpha",)),
    **dict.fromkeys(["addcmul", "addcdiv"], ("value",)),
    **dict.fromkeys(["addmm", "addmv", "addr", "addbmm", "baddbmm"], ("beta", "alpha")),
}


class Options(TypedDict, total=False):
    """The keyword arguments that every factory function accepts."""

    dtype: dtypes.dtype | None
    layout: layout | None
    device: Device | None
    requires_grad: bool
    pin_memory: bool | None
    # `placement` and `sbp` create a global tensor. They are removed before the op's body runs.
    placement: Any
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
    if isinstance(value, SymbolicNumber):
        return value
    # A tensor that requires grad is refused, since as a number it would lose its gradient.
    is_scalar = isinstance(value, Tensor) and not value.ndim and not value.requires_grad
    if is_scalar or isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise OverflowError(f"the integer {value} does not fit 64 bits")
    return _instance(bool, int, float, complex)(value)


def _float(value: Any) -> Any:
    if isinstance(value, SymbolicNumber):
        return cast(Any, value) * 1.0
    return float(_instance(int, float)(_number(value)))


def _int(value: Any) -> Any:
    if isinstance(value, SymbolicNumber) and type(value.value) is int:
        return value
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


# Maps each annotation to its description in error messages and to its converter.
_KINDS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "Any": ("anything", lambda value: value),
    "Data": ("anything", lambda value: value),
    "None": ("None", _instance(type(None))),
    "Tensor": ("a tensor", _instance(Tensor)),
    "Number": ("a number", _number),
    "bool": ("a bool", lambda value: bool(_instance(bool, np.bool_)(value))),
    "int": ("an int", _int),
    "float": ("a float", _float),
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


def _names_in(annotation: str) -> list[str]:
    names = annotation.replace("Ints", "int | Sequence[int]").split(" | ")
    return [name.removeprefix("dtypes.") for name in names]


@cache
def _alternatives(annotation: str) -> list[tuple[str, Callable[[Any], Any]]]:
    return [_KINDS[name] for name in _names_in(annotation)]


def convert(name: str, value: Any, annotation: str) -> Any:
    """Converts `value` to the first type in `annotation` that accepts it, or raises `TypeError`."""
    # PyTorch only tests this flag's truth value, and real models pass None or 1.
    if name == "inplace":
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


# One bit for each type of value that can be passed to a body without conversion.
_TENSOR, _INT, _FLOAT, _BOOL, _NONE, _STR, _DTYPE, _DEVICE, _FORMAT = [1 << n for n in range(9)]
_INTS, _TENSORS, _ANY, _DATA, _INT_AS_FLOAT = [1 << n for n in range(9, 14)]
_KINDS_BY_NAME = {
    "Tensor": _TENSOR,
    "Number": _INT | _FLOAT | _BOOL,
    "int": _INT,
    "float": _FLOAT | _INT_AS_FLOAT,
    "bool": _BOOL,
    "None": _NONE,
    "str": _STR,
    "dtype": _DTYPE,
    "Device": _DEVICE,
    "memory_format": _FORMAT,
    "Sequence[int]": _INTS,
    "Sequence[Tensor]": _TENSORS,
    "Any": _ANY,
    "Data": _DATA,
}
_NOT_PLAIN = object()
_LOWEST_INT, _HIGHEST_INT = -(2**63), 2**63 - 1


def _plain(value: Any, kinds: int) -> Any:
    """Returns the value if its type is among `kinds`, and `_NOT_PLAIN` if it needs the slow path.

    A list becomes a tuple, and an int becomes a float where a float is expected.
    """
    kind = type(value)
    if kinds & _TENSOR and (kind is Tensor or kind in TENSOR_TYPES):
        return value
    if kinds & (_ANY | _DATA):
        if kinds & _DATA:
            return _NOT_PLAIN if isinstance(value, TensorBase) and kind is not Tensor else value
        return _NOT_PLAIN if overloaded_args((value,)) else value
    if kind is int:
        if not _LOWEST_INT <= value <= _HIGHEST_INT:
            return _NOT_PLAIN
        return value if kinds & _INT else float(value) if kinds & _INT_AS_FLOAT else _NOT_PLAIN
    if kind is tuple or kind is list or kind is Size:
        items = value if kind is tuple else tuple(value)
        wanted = kinds & (_INTS if items and type(items[0]) is int else _TENSORS | _INTS)
        item_kinds = _TENSOR if items and wanted & _TENSORS else _INT
        for item in items:
            if _plain(item, item_kinds) is not item:
                return _NOT_PLAIN
        return items if wanted else _NOT_PLAIN
    if kind is float:
        found = _FLOAT
    elif kind is bool:
        found = _BOOL
    elif value is None:
        found = _NONE
    else:
        found = _OTHER_KINDS.get(kind, 0)
    return value if found & kinds else _NOT_PLAIN


_OTHER_KINDS: dict[type, int] = {
    str: _STR,
    dtypes.dtype: _DTYPE,
    device: _DEVICE,
    memory_format: _FORMAT,
}


def _kinds_of(annotation: str) -> int:
    kinds = 0
    for name in _names_in(annotation):
        kinds |= _KINDS_BY_NAME.get(name, 0)
    return kinds


class Parameters:
    """An op's public signature. To keep imports fast, it is inspected only on the first call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.is_read = False

    def read(self) -> None:
        declared = inspect.signature(self.function)
        public = [each for each in declared.parameters.values() if each.name != "out"]
        self.signature = declared.replace(parameters=public)
        self.positional: list[str] = []
        self.rest: str | None = None  # The name of the `*args` parameter.
        self.annotations: dict[str, str] = {}
        for parameter in public:
            if parameter.kind is parameter.VAR_KEYWORD:
                self.annotations |= _OPTIONS
                continue
            self.annotations[parameter.name] = parameter.annotation
            if parameter.kind is parameter.VAR_POSITIONAL:
                self.rest = parameter.name
            elif parameter.kind is not parameter.KEYWORD_ONLY:
                self.positional.append(parameter.name)
        kinds = {name: _kinds_of(annotation) for name, annotation in self.annotations.items()}
        self.kinds_of_rest = kinds.pop(self.rest) if self.rest else 0
        self.kinds_by_position = [kinds[name] for name in self.positional]
        self.kinds_by_name = kinds
        self.is_read = True

    def plain_args(self, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Returns the positional arguments for the body, or None if any of them needs `convert`."""
        if not self.is_read:
            self.read()
        changed = None
        count = len(self.kinds_by_position)
        if count and not args:
            return None
        for at in range(len(args)):
            kinds = self.kinds_by_position[at] if at < count else self.kinds_of_rest
            plain = _plain(args[at], kinds)
            if plain is not args[at]:
                if plain is _NOT_PLAIN:
                    return None
                changed = changed or list(args)
                changed[at] = plain
        return args if changed is None else tuple(changed)

    def names_rest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether `*args` is given by its name instead, as in `x.squeeze(dim=0)`."""
        return self.rest in kwargs and len(args) == len(self.kinds_by_position)

    def plain_kwargs(self, kwargs: dict[str, Any]) -> dict[str, Any] | None:
        """Does for keyword arguments what `plain_args` does. Call `plain_args` first."""
        changed = None
        for name, value in kwargs.items():
            plain = _plain(value, self.kinds_by_name.get(name, 0))
            if plain is not value:
                if plain is _NOT_PLAIN:
                    return None
                changed = changed or dict(kwargs)
                changed[name] = plain
        return kwargs if changed is None else changed

    def overloaded(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """Returns the arguments whose `__torch_function__` overrides the op.

        An argument annotated as `Data` counts only if its class sets `_overrides_data`.
        """
        if not self.is_read:
            self.read()
        values = [*args, *kwargs.values()]
        names = [*self.positional, *[self.rest or ""] * len(args)][: len(args)]
        for at, name in enumerate([*names, *kwargs]):
            if self.annotations.get(name) == "Data" and not hasattr(values[at], "_overrides_data"):
                values[at] = None
        return overloaded_args(values)

    def implied_by(
        self, out: Tensor, args: Sequence[Any], kwargs: dict[str, Any], with_dtype: bool
    ) -> dict[str, Any]:
        """Returns the `dtype` and `device` of `out` as keyword arguments.

        Each is included only if the op accepts it and the caller has not given it.
        """
        positional, annotations = self.positional, self.annotations
        implied: dict[str, Any] = {"device": out.device}
        if with_dtype and all(can_cast(x.dtype, out.dtype) for x in args if isinstance(x, Tensor)):
            implied["dtype"] = out.dtype
        free = annotations.keys() - set(positional[: len(args)])
        return {n: value for n, value in implied.items() if n in free and kwargs.get(n) is None}

    def convert(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[list[Any], Any]:
        """Converts all arguments to their annotated types, and resolves keyword aliases."""
        positional, rest, annotations = self.positional, self.rest, self.annotations
        if len(args) > len(positional) and not rest:
            args, kwargs = self._with_factors_named(args, kwargs)
        names = [*positional, *[rest or ""] * len(args)]
        plain = [convert(n, arg, annotations[n]) for n, arg in zip(names, args, strict=False)]
        keywords = {}
        for given, value in kwargs.items():
            name = given if given in annotations else _KEYWORD_ALIASES.get(given, given)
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
        """Turns surplus positional arguments into scale factors. `beta` may precede the input."""
        count, names = len(self.positional), _FACTORS.get(self.function.__name__, ())
        surplus = len(args) - count
        if surplus > len(names) or kwargs.keys() & names or not isinstance(args[-1], Tensor):
            raise TypeError(f"takes at most {count} positional arguments: {len(args)} given")
        factors, term = list(args[: surplus + 1]), args[surplus + 1 :]
        input = factors.pop(1 if "beta" in names and not isinstance(args[0], Tensor) else 0)
        return [input, *term], kwargs | dict(zip(names, factors, strict=False))
