"""Placeholders for what PyTorch has and refflow lacks.

A placeholder is a class, whatever it stands for, so that it can be a base class, an annotation, a
key or the second argument of `isinstance`. Calling it raises an error that says what is lacking.
"""

from __future__ import annotations

from abc import ABCMeta
from collections.abc import Iterator
from functools import cache
from typing import Any, NoReturn, TypeVar

from refflow.compat import probes

_BASES = {"exception": (Exception,), "warning": (Warning,)}
_CONTAINERS = {"dict": dict, "list": list, "set": set}


def refuse(path: str) -> NoReturn:
    raise NotImplementedError(f"refflow lacks {path}")


class Lacking(ABCMeta):
    """The class of placeholders, and of their subclasses."""

    _lacking: str

    def _use(cls) -> None:
        if not probes.may_postpone("NotImplementedError", "RuntimeError"):
            refuse(cls._lacking)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        cls._use()
        is_decorator = len(args) == 1 and not kwargs and callable(args[0])
        if is_decorator and "register" in cls._lacking:  # Registering leaves a function as it is.
            return args[0]
        return _new(cls._lacking)

    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("__", "_abc_")) or probes.is_attribute_probe(probes.caller()):
            raise AttributeError(f"refflow lacks {cls._lacking}.{name}")
        return placeholder(f"{cls._lacking}.{name}")

    def __getitem__(cls, item: Any) -> Any:
        return cls

    def __setitem__(cls, key: Any, value: Any) -> None:
        cls._use()

    def __iter__(cls) -> Iterator[Any]:
        cls._use()
        return iter(())

    def __bool__(cls) -> bool:
        return False

    def __enter__(cls) -> None:
        cls._use()

    def __exit__(cls, *error: object) -> None:
        return None

    def __str__(cls) -> str:
        return cls._lacking

    def __repr__(cls) -> str:
        return f"<{cls._lacking}, which refflow lacks>"


def _accept_options(cls: type, **options: Any) -> None:
    """Lets a subclass pass the keywords that PyTorch's class would take."""


def _new(path: str, bases: tuple[type, ...] = ()) -> Lacking:
    module, _, name = path.rpartition(".")
    members = {"__module__": module, "__doc__": f"refflow lacks {path}.", "_lacking": path}
    return Lacking(name, bases, members | {"__init_subclass__": _accept_options})


@cache
def placeholder(path: str, kind: str = "object") -> Any:
    """Returns what stands in for an object of one of the catalog's kinds.

    Exceptions, metaclasses, type variables and registries need no implementation, so they are real.
    """
    module, _, name = path.rpartition(".")
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]()
    if kind == "typevar":
        return TypeVar(name)
    if kind == "metaclass":
        return type(name, (ABCMeta,), {"__module__": module})
    if kind in _BASES:
        return type(name, _BASES[kind], {"__module__": module})
    return _new(path)
