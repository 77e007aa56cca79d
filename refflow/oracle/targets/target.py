"""What the oracle asks of a target, and the steps of running a case, which all targets share."""

from __future__ import annotations

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from refflow.core.op import OPS
from refflow.core.storage import Array
from refflow.oracle import source
from refflow.oracle.case import Case, Input, Judged, Named, cotangent, substituted
from refflow.oracle.outcome import Outcome, Raised, Value

SEED = 7  # for the random ops


class UnsupportedError(Exception):
    """The target lacks what a case needs, which is no fault."""


class Invocation(NamedTuple):
    """A case's call in the target's own spelling."""

    path: str  # of a function within the target, or "Tensor." and a method of the first argument
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Target(ABC):
    """An implementation of some ops. It runs a case, and writes the same steps as a program."""

    module: Any
    prefix: str  # what a program calls `module`
    imports: tuple[str, ...] = ()

    @abstractmethod
    def forms(self, op: str) -> list[str]:
        """Those of an op's spellings that the target may have."""

    @abstractmethod
    def spell(self, case: Case) -> Invocation: ...

    @abstractmethod
    def make(self, input: Input) -> Any: ...

    @abstractmethod
    def make_source(self, input: Input) -> str: ...

    @abstractmethod
    def read(self, tensor: Any) -> Array: ...

    def details(self, tensor: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """What a strict check compares besides dtype, shape and values."""
        return {}

    def differentiates(self) -> bool:
        try:
            return hasattr(self._made(Input(np.ones(1, np.float32), "float32")), "backward")
        except UnsupportedError:
            return False

    def find(self, path: str) -> Any:
        found = self.module
        for part in path.split("."):
            found = member(found, part)
        if found is None:
            raise UnsupportedError(f"there is no {path}")
        return found

    def run(self, case: Case, strict: bool = False) -> Outcome:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            try:
                return self._run(case, strict)
            except UnsupportedError as lack:
                return Outcome(unsupported=str(lack))
            except Exception as error:
                return Outcome(raised=Raised.of(error))

    def _run(self, case: Case, strict: bool) -> Outcome:
        invocation = self.spell(case)
        made = {input: self._made(input) for input in case.inputs.values()}
        tensors = {name: made[input] for name, input in case.inputs.items()}

        def convert(argument: Any) -> Any:
            if isinstance(argument, Named):
                return self.find(argument.name)
            if isinstance(argument, np.ndarray):
                return argument.copy()  # the target may share it
            return made[argument] if isinstance(argument, Input) else argument

        def observed(tensor: Any) -> Value:
            if not _is_tensor(tensor):
                return _plain_value(tensor)
            details = self.details(tensor, tensors) if strict else {}
            return Value(dtype_name(tensor), self.read(tensor), details)

        args, kwargs = substituted((invocation.args, dict(invocation.kwargs)), convert)
        if self._seeds(case):
            self.module.manual_seed(SEED)
        results = dict(_leaves("result", self._call(invocation.path, args, kwargs)))
        outcome = Outcome(
            {label: observed(each) for label, each in results.items()},
            {label: observed(each) for label, each in tensors.items()},
        )
        if case.has_gradient:
            self._backward(results)
            grads = {name: x.grad for name, x in tensors.items() if x.requires_grad}
            outcome.gradients = {
                f"{name}.grad": Value(dtype_name(grad), self.read(grad), {})
                for name, grad in grads.items()
                if grad is not None
            }
        return outcome

    def _made(self, input: Input) -> Any:
        try:
            return self.make(input)
        except Exception as error:
            raise UnsupportedError(f"cannot make a {input.dtype} input: {error}") from error

    def _seeds(self, case: Case) -> bool:
        return case.judged is Judged.SEEDED and hasattr(self.module, "manual_seed")

    def _call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not path.startswith("Tensor."):
            return _call_if_it_fits(path, self.find(path), args, kwargs)
        name = path.removeprefix("Tensor.")
        if not hasattr(type(args[0]), name):
            raise UnsupportedError(f"there is no {path}")
        bound = getattr(args[0], name)
        return bound if _is_attribute(path) else _call_if_it_fits(path, bound, args[1:], kwargs)

    def _backward(self, results: Mapping[str, Any]) -> None:
        """Differentiates the first result that can be."""
        for result in results.values():
            if getattr(result, "requires_grad", False):
                result.backward(self._made(cotangent(tuple(result.shape), dtype_name(result))))
                return

    def program(self, case: Case, differentiated: tuple[str, Input] | None = None) -> list[str]:
        """The lines that run a case: imports, a blank, inputs, the call, and maybe `backward`."""
        names = {input: name for name, input in case.inputs.items()}

        def spell(item: Input | Named) -> str:
            return names[item] if isinstance(item, Input) else f"{self.prefix}.{item.name}"

        lines = ["import numpy as np", *self.imports, ""]
        lines += [f"{name} = {self.make_source(input)}" for name, input in case.inputs.items()]
        if self._seeds(case):
            lines.append(f"{self.prefix}.manual_seed({SEED})")
        path, args, kwargs = self.spell(case)
        if path.startswith("Tensor."):
            callee, args = spell(args[0]) + path.removeprefix("Tensor"), args[1:]
        else:
            callee = f"{self.prefix}.{path}"
        given = "" if _is_attribute(path) else f"({source.arguments(args, kwargs, spell)})"
        lines.append(f"result = {callee}{given}")
        if differentiated:
            label, grad = differentiated
            lines.append(f"{label}.backward({self.make_source(grad)})")
        return lines


def member(owner: Any, name: str) -> Any:
    """An attribute, or None. A module's own `__getattr__` may refuse with any exception."""
    try:
        return getattr(owner, name)
    except Exception:
        return None


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).rpartition(".")[2]


def _plain_value(value: Any) -> Value:
    """A Python number, or an object such as a dtype, of which only the name is compared."""
    if isinstance(value, int | float | complex):
        return Value(f"Python's {type(value).__name__}", np.asarray(value), {})
    return Value(f"the object {str(value).rpartition('.')[2]}", np.asarray(0), {})


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "dtype") and hasattr(value, "shape")


def _is_attribute(path: str) -> bool:
    entry = OPS.get(path) or OPS.get(path.removeprefix("Tensor."))
    return path.startswith("Tensor.") and entry is not None and entry.is_attribute


def _leaves(label: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, tuple | list):
        for position, item in enumerate(value):
            yield from _leaves(f"{label}[{position}]", item)
    elif value is not None:
        yield label, value


def _call_if_it_fits(
    path: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """A function that lacks a parameter is incomplete, not wrong."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if "out" in kwargs and "out" in str(error):
            raise UnsupportedError(f"{path} does not take out= here") from None
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UnsupportedError(f"{path} has other parameters: {mismatch}") from None
        except ValueError:
            pass  # it is compiled, and has no signature to ask
        raise
