"""The result of running a case, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from refflow.core.tensor.storage import Array


class Value(NamedTuple):
    """A tensor, or a Python number, as it was after the call."""

    dtype: str  # For example "float32" or "Python's bool".
    array: Array
    details: dict[str, Any]  # In a strict check, the strides, the aliasing and the version.

    @property
    def is_tensor(self) -> bool:
        return " " not in self.dtype


class Raised(NamedTuple):
    classes: tuple[str, ...]  # The exception's class, then its bases.
    message: str

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        first_line = str(error).strip().partition("\n")[0]
        return cls(tuple(each.__name__ for each in type(error).__mro__), first_line[:200])

    @property
    def is_not_implemented(self) -> bool:
        """Whether the error's class or message says that something is not implemented."""
        admissions = ("not implemented", "does not support automatic differentiation for")
        return "NotImplementedError" in self.classes or any(w in self.message for w in admissions)

    def __str__(self) -> str:
        return f"{self.classes[0]}: {self.message}"


@dataclass
class Outcome:
    """Everything that a call produced, under labels such as "result[0]", "x" and "x.grad"."""

    results: dict[str, Value] = field(default_factory=dict)
    inputs: dict[str, Value] = field(default_factory=dict)
    gradients: dict[str, Value] = field(default_factory=dict)
    raised: Raised | None = None
    unsupported: str | None = None  # What the target lacks.
    kernels: frozenset[str] = frozenset()  # The primitives that ran on a backend's own kernels.

    @property
    def values(self) -> dict[str, Value]:
        return self.results | self.inputs | self.gradients


class CannotCheckError(Exception):
    """The check cannot run at all. The message says why."""
