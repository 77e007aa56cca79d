"""Describes how another framework spells one of PyTorch's ops: names, parameters and defaults."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from string import Formatter
from typing import Any

from refflow.core.dispatch.op import OPS
from refflow.oracle.case import Case, Input
from refflow.oracle.targets.target import UnsupportedError

Arguments = Mapping[str, Any]
"""A call's arguments under PyTorch's names. A tensor is an `Input`, and `*dims` are one tuple."""


@dataclass(frozen=True)
class Spelling:
    """One way to write an op. `function` and `formula` make these."""

    path: str = ""  # A function's path within the adapter's module, or "Tensor." and a method.
    formula: str = ""  # Otherwise an expression, with PyTorch's parameters in braces.
    by_position: tuple[str, ...] = ()  # PyTorch's parameters, in the target's order.
    # Maps PyTorch's names to the target's keywords.
    renamed: Mapping[str, str] = field(default_factory=dict)
    # Maps the target's keywords to the values that they always get.
    always: Mapping[str, Any] = field(default_factory=dict)
    converted: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    condition: Callable[[Arguments], object] | None = None

    def passing(self, **always: Any) -> Spelling:
        """Adds keywords that make the target behave as PyTorch does by default."""
        return replace(self, always={**self.always, **always})

    def converting(self, **converted: Callable[[Any], Any]) -> Spelling:
        """Adds functions that convert non-tensor arguments, keyed by PyTorch's parameter names."""
        return replace(self, converted={**self.converted, **converted})

    def when(self, condition: Callable[[Arguments], object]) -> Spelling:
        """Restricts the spelling to calls whose arguments, with defaults, meet the condition."""
        return replace(self, condition=condition)

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of PyTorch's parameters that have a counterpart."""
        in_formula = [name for _, name, _, _ in Formatter().parse(self.formula) if name]
        return tuple(dict.fromkeys([*self.by_position, *self.renamed, *in_formula]))

    def source(self, case: Case, module: str, literal: Callable[[Any], str]) -> str:
        """Returns the case's call as an expression."""
        given, defaults = _arguments(case)
        changed = {
            name
            for name, value in given.items()
            if name not in defaults or repr(value) != repr(defaults[name])
        }
        if lacking := changed - {*self.parameters}:
            raise UnsupportedError(f"{self} has no {', '.join(sorted(lacking))}")
        values = dict.fromkeys(self.parameters) | defaults | given
        try:
            if self.condition and not self.condition(values):
                raise UnsupportedError(f"{self} does not take such arguments")
            values |= {name: convert(values[name]) for name, convert in self.converted.items()}
        except (TypeError, ValueError, LookupError, AttributeError):
            raise UnsupportedError(f"the arguments of {self} cannot be translated") from None
        if self.formula:
            return self._filled(values, literal)
        args = [values[name] for name in self.by_position]
        unset = {name for name in defaults if values[name] is None and name not in changed}
        named = {
            self.renamed[name]: values[name]
            for name in given
            if name in self.renamed.keys() - unset
        }
        callee = f"{module}.{self.path}"
        if self.path.startswith("Tensor."):
            callee = literal(self._receiver(args.pop(0))) + self.path.removeprefix("Tensor")
        keywords = [f"{name}={literal(value)}" for name, value in {**self.always, **named}.items()]
        return f"{callee}({', '.join([*map(literal, args), *keywords])})"

    def _filled(self, values: Arguments, literal: Callable[[Any], str]) -> str:
        texts = {}
        for name in self.parameters:
            if f"{{{name}}}." in self.formula:
                self._receiver(values[name])
            text = literal(values[name])
            is_base = text.startswith("-") and f"{{{name}}} **" in self.formula
            texts[name] = f"({text})" if is_base else text
        return self.formula.format_map(texts)

    def _receiver(self, value: Any) -> Input:
        if not isinstance(value, Input):
            raise UnsupportedError(f"{self} is a method, and needs a tensor")
        return value

    def __str__(self) -> str:
        return self.path or self.formula


class Choices(dict[Any, Any]):
    """A converter that maps PyTorch's values to the target's. Other values are unsupported."""

    def __call__(self, value: Any) -> Any:
        return self[value]


Table = Mapping[str, Spelling | Sequence[Spelling]]
"""Spellings by PyTorch's name. Of several, the first that can express a call is used."""


def function(path: str, by_position: str = "input", /, **renamed: str) -> Spelling:
    """Spells a function, as in `function("sum", "input", dim="axis")`, or a "Tensor." method.

    If a call omits an argument, a positional one gets PyTorch's default, and a keyword one gets
    the target's default.
    """
    return Spelling(path, by_position=tuple(by_position.split()), renamed=renamed)


def formula(expression: str) -> Spelling:
    """Spells an operator or several calls, as in `formula("{input} // {other}")`."""
    return Spelling(formula=expression)


def alike(by_position: str, names: str, within: str = "", /, **renamed: str) -> dict[str, Spelling]:
    """Spells several ops that have the same parameters.

    In `names`, "neg:negative" means that the target calls `neg` by the name `negative`. `within` is
    the target's namespace for all of these ops, such as "Tensor" or "nn".
    """
    table = {}
    for op, _, path in (name.partition(":") for name in names.split()):
        path = f"{within}.{path or op.rpartition('.')[2]}" if within else path or op
        table[op] = function(path, by_position, **renamed)
    return table


def tensors(*names: str) -> Callable[[Arguments], bool]:
    """Returns a condition for `when`: these arguments are tensors, and not Python's numbers."""
    return lambda arguments: all(isinstance(arguments[name], Input) for name in names)


def _arguments(case: Case) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the arguments that a case gives, and PyTorch's defaults."""
    signature = OPS[case.op].signature
    try:
        given = dict(signature.bind(*case.args, **case.kwargs).arguments)
    except TypeError as mismatch:
        raise UnsupportedError(f"the table has no such call: {mismatch}") from None
    defaults = {}
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and len(given.get(name, ())) == 1:
            given[name] = given[name][0]
        elif parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name, {})
        elif parameter.default is not parameter.empty:
            defaults[name] = parameter.default
    return given, defaults
