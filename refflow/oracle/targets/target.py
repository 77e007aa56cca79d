"""The interface that every target implements."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.trees import walk_leaves
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.case import Case, Derivative, Input
from refflow.oracle.outcome import Outcome, Raised, Value
from refflow.oracle.reports import source
from refflow.oracle.targets.signature import Signature, signature_of


class UnsupportedError(Exception):
    """The target lacks what a case needs, which is no fault."""


class Invocation(NamedTuple):
    """The call that a case stands for."""

    path: str  # A function's path within the target, or "Tensor." and a method.
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Target(ABC):
    """An implementation of some ops. It runs a case, and writes the same steps as a program."""

    module: Any

    @abstractmethod
    def forms(self, op: str) -> list[str]:
        """Returns the forms of an op that the target may have."""

    @abstractmethod
    def derivatives(self) -> set[Derivative]:
        """Returns the kinds of derivative that the target can compute."""

    @abstractmethod
    def program(
        self, case: Case, differentiated: tuple[str, Input] | None = None
    ) -> source.Listing:
        """Returns the lines that run a case: imports, inputs, the call, and any derivative."""

    @abstractmethod
    def _run(self, case: Case, strict: bool) -> Outcome: ...

    def profile(self) -> Profile:
        """Returns the shortcuts in arithmetic that the target declares."""
        return Profile()

    def convention(self, op: str, verdict: str, rule: str, dtypes: Sequence[str]) -> str | None:
        """Returns the reason why this kind of fault is a documented convention, if it is one."""
        return None

    def find(self, path: str) -> Any:
        found = self.module
        for part in path.split("."):
            found = member(found, part)
        if found is None:
            raise UnsupportedError(f"there is no {path}")
        return found

    def describe(self, path: str) -> Signature | None:
        try:
            return signature_of(self.find(path))
        except UnsupportedError:
            return None

    def run(self, case: Case, strict: bool = False) -> Outcome:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                return self._run(case, strict)
            except UnsupportedError as lack:
                return Outcome(unsupported=str(lack))
            except Exception as error:
                return Outcome(raised=Raised.of(error))


def member(owner: Any, name: str) -> Any:
    """Returns an attribute, or None. A module's own `__getattr__` may raise any exception."""
    try:
        return getattr(owner, name)
    except Exception:
        return None


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def is_inexact(dtype: str) -> bool:
    return dtype.startswith(("float", "bfloat", "complex"))


def plain_value(value: Any) -> Value:
    """Wraps a result that is not a tensor. Objects other than numbers are compared by name."""
    if isinstance(value, int | float | complex):
        return Value(f"Python's {type(value).__name__}", np.asarray(value), {})
    return Value(f"the object {str(value).rpartition('.')[2]}", np.asarray(0), {})


def is_tensor(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yields the results in nested tuples and lists, except None, with labels like "result[0]"."""
    for path, leaf in walk_leaves(value, lambda each: isinstance(each, Mapping)):
        if leaf is not None:
            yield label + "".join(f"[{position}]" for position in path), leaf
