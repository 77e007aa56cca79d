"""Translates a call in the target's spelling back to one of PyTorch's ops."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from refflow.core.dispatch.arguments import Options
from refflow.core.dispatch.op import OPS
from refflow.core.tensor import dtypes
from refflow.oracle.case import Case, Named
from refflow.oracle.porting.syntax import BadLineError, Call
from refflow.oracle.targets.adapter import Adapter, Definition
from refflow.oracle.targets.signature import REQUIRED, Parameter, Signature, shown
from refflow.oracle.targets.spelling import Choices, Spelling
from refflow.oracle.targets.target import UnsupportedError

# The namespaces that may hold a function with a method's name.
_METHOD_NAMESPACES = ("", "linalg.", "nn.functional.")


class Route(NamedTuple):
    """One op that an API of the target's may stand for."""

    op: str
    spelling: Spelling
    operands: slice | None = None  # For an operator, the order of its operands.


class Translator:
    def __init__(self, adapter: Adapter, describe: Callable[[str], Signature | None]) -> None:
        self._adapter, self._describe = adapter, describe
        self._routes: dict[str, list[Route]] = {}
        for op in adapter.ops:
            for path, route in _routes(op, adapter.spellings(op)):
                self._routes.setdefault(path, []).append(route)

    def routes(self, api: str) -> list[Route]:
        """Returns the ops that an API may stand for. An unlisted method counts as its function."""
        path = api.removeprefix(f"{self._adapter.module}.")
        found = list(self._routes.get(path, [])) if path != api else []
        if path.startswith("Tensor.") and not found:
            paths = (home + path.removeprefix("Tensor.") for home in _METHOD_NAMESPACES)
            found = next((self._routes[each] for each in paths if each in self._routes), [])
        return found

    def definition(self, api: str) -> tuple[str, Definition] | None:
        """Returns an API's path and definition. A method may use its function's definition."""
        path, known = api.removeprefix(f"{self._adapter.module}."), self._adapter.definitions
        paths = [path, *(home + path.removeprefix("Tensor.") for home in _METHOD_NAMESPACES)]
        found = [
            each for each in (paths if path.startswith("Tensor.") else [path]) if each in known
        ]
        return (path, known[found[0]]) if found and path != api else None

    def without_inert(self, call: Call, path: str) -> Call:
        """Drops the arguments that change no result, such as Paddle's `name`."""
        inert, signature = self._adapter.inert, self._describe(path)
        if signature is None:
            raise UnsupportedError(f"there is no {path}")
        names = [each.name for each in signature.parameters or ()]
        count = len(call.args)
        if 0 < count <= len(names) and names[count - 1] in inert:
            count -= 1
        kwargs = {name: value for name, value in call.kwargs.items() if name not in inert}
        return Call(call.api, call.args[:count], kwargs)

    def arguments(self, call: Call, route: Route) -> dict[str, Any]:
        """Returns the call's arguments under PyTorch's names, or raises `UnsupportedError`."""
        spelling, ours = route.spelling, OPS[route.op].signature.parameters
        if route.operands:
            if call.kwargs or len(call.args) != len(spelling.parameters):
                raise UnsupportedError("the operator has other arguments than its operands")
            return dict(zip(spelling.parameters, call.args[route.operands], strict=True))
        if (signature := self._describe(spelling.path)) is None:
            raise UnsupportedError(f"there is no {spelling}")
        theirs = [each for each in signature.parameters or () if not each.stars]
        unnamed = range(len(theirs), len(spelling.by_position))
        theirs += [Parameter(f"argument {place + 1}") for place in unnamed]
        given, defaults = _bound(call, theirs), {each.name: each.default for each in theirs}
        twins = {name: each.name for name, each in zip(spelling.by_position, theirs, strict=False)}
        known = {*ours, *(Options.__annotations__ if "options" in ours else ())}
        twins |= {name: keyword for name, keyword in spelling.renamed.items() if name in known}
        for keyword in sorted({*given, *spelling.always} - {*twins.values(), *self._adapter.inert}):
            default = defaults.get(keyword, REQUIRED)
            if given.get(keyword, default) != spelling.always.get(keyword, default):
                raise UnsupportedError(f"the adapter cannot translate this {keyword}")
        arguments = {}
        for name, keyword in twins.items():
            is_stated = name in spelling.by_position or keyword in spelling.always
            value = given.get(keyword, defaults.get(keyword) if is_stated else None)
            if value is REQUIRED:
                raise BadLineError(f"{call.api} needs its {keyword}")
            if value is not None or name == "key":
                arguments[name] = _restored(value, keyword, spelling.converted.get(name))
            elif name in ours and ours[name].default is REQUIRED and not _is_starred(ours[name]):
                if "None" not in str(ours[name].annotation):
                    raise UnsupportedError(f"PyTorch's {route.op} needs a {name}")
                arguments[name] = None
        return arguments


def as_case(route: Route, arguments: dict[str, Any]) -> Case:
    """Builds a case. Arguments go by position until the first gap, as a user would write them."""
    rest = dict(arguments)
    args: list[Any] = []
    for name, parameter in OPS[route.op].signature.parameters.items():
        if name not in rest or parameter.kind is parameter.KEYWORD_ONLY:
            break
        value = rest.pop(name)
        are_several = _is_starred(parameter) and type(value) in (list, tuple) and len(value) > 0
        args += value if are_several else [value]
    return Case(tuple(args), rest, route.op, route.op, via=str(route.spelling))


def _routes(op: str, spellings: Sequence[Spelling]) -> Iterator[tuple[str, Route]]:
    yield from ((each.path, Route(op, each)) for each in spellings if each.path)
    operators = [form for form in OPS[op].forms if form.endswith("__")]
    paths = {each.path for each in spellings}
    spelling = min(spellings, key=lambda each: not each.formula)
    if not spelling.formula:  # An operator has no keyword arguments.
        spelling = replace(spelling, renamed={})
    for form in operators:
        is_reflected = form.replace("__r", "__", 1) in {*operators} - {form}
        is_in_place = form.startswith("Tensor.__i") and form != op
        if form not in paths and not is_in_place:
            yield form, Route(op, spelling, slice(None, None, -1 if is_reflected else 1))


def _bound(call: Call, parameters: Sequence[Parameter]) -> dict[str, Any]:
    if len(call.args) > len(parameters):
        raise UnsupportedError(f"it has more than {len(parameters)} arguments")
    given = {each.name: value for each, value in zip(parameters, call.args, strict=False)}
    if twice := given.keys() & call.kwargs.keys():
        raise BadLineError(f"{min(twice)} is given twice")
    return given | call.kwargs


def _is_starred(parameter: inspect.Parameter) -> bool:
    return parameter.kind is parameter.VAR_POSITIONAL


def _restored(value: Any, keyword: str, convert: Callable[[Any], Any] | None) -> Any:
    """Returns the argument for PyTorch that the spelling converts to `value`."""
    if keyword == "dtype" and isinstance(value, str) and value in dtypes.BY_NAME:
        return Named(value)
    if convert is None:
        return value
    guesses = list(convert) if isinstance(convert, Choices) else [value]
    with contextlib.suppress(TypeError, ValueError, LookupError):
        guesses.append(convert(value))  # Some conversions, such as `not`, are their own inverses.
    for guess in guesses:
        with contextlib.suppress(TypeError, ValueError, LookupError):
            if _flat(convert(guess)) == _flat(value):
                return guess
    raise UnsupportedError(f"{keyword}={shown(value)} cannot be translated")


def _flat(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value]
