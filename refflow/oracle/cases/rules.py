"""The registry of case generators, and the rules that every family applies."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from refflow.core.dispatch.op import OPS, Op
from refflow.oracle.case import Case
from refflow.oracle.cases.inputs import DTYPES, FLOATS, LAYOUTS, Draw

Cases = Iterator[Case]
Generator = Callable[[Draw, str], Iterable[Case]]
"""A generator takes a source of float32 inputs and the op's name, and yields cases."""

GENERATORS: dict[Op, list[Generator]] = {}

PLAIN = "plain"  # The rule of an op's simplest cases, which all of its forms get.


def cases(names: str, **marks: Any) -> Callable[[Generator], Generator]:
    """Registers a generator for the ops named. `marks` sets fields on each of its cases."""

    def register(generator: Generator) -> Generator:
        def marked(draw: Draw, op: str) -> Cases:
            return (case.but(**marks) for case in generator(draw, op))

        for name in names.split():
            GENERATORS.setdefault(OPS[name], []).append(marked)
        return generator

    return register


def rule(name: str, *made: Case) -> Cases:
    return (case.but(rule=name) for case in made)


def invalid(*made: Case) -> Cases:
    """Marks calls that are expected to raise. The reference decides whether they do."""
    return rule("invalid call", *made)


def varied(draw: Draw, build: Callable[[Draw], Case], dtypes: Sequence[str] = DTYPES) -> Cases:
    """Yields one call in each dtype and each layout, and with gradients."""
    yield from rule(PLAIN, build(draw))
    yield from rule("dtypes", *(build(draw.but(each)) for each in dtypes if each != draw.dtype))
    for layout in LAYOUTS:
        case = build(draw.but(layout=layout))
        if any(each.view for each in case.inputs.values()):
            yield from rule(layout, case)
    differentiable = [draw.but(each) for each in dtypes if each in (*FLOATS, "complex64")]
    if "complex64" in dtypes:
        yield from rule("conjugated", build(draw.but("complex64", "conjugated")))
    for each in (*differentiable, draw.but(layout="transposed"), draw.but(layout="strided")):
        yield from rule("gradient", build(each.but(grad=True)))


def with_gradients(name: str, draw: Draw, build: Callable[[Draw], Sequence[Case]]) -> Cases:
    """Yields some calls, first without gradients and then with them."""
    yield from rule(name, *build(draw))
    yield from rule(f"gradient, {name}", *build(draw.but(grad=True)))


def parameters(op: str) -> dict[str, inspect.Parameter]:
    return dict(OPS[op].signature.parameters)


def takes(op: str, parameter: str, annotation: str) -> bool:
    """Whether a parameter's annotation mentions a type, such as "Number" or "Ints"."""
    found = parameters(op).get(parameter)
    return found is not None and annotation in str(found.annotation)
