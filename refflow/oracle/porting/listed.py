"""Turns a call from a case list into cases with random values, without and with gradients."""

from __future__ import annotations

import functools
import inspect
import math
import warnings
import zlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import refflow
from refflow.core.dispatch.op import OPS
from refflow.core.tensor import Tensor, dtypes
from refflow.core.trees import tree_leaves, tree_map
from refflow.oracle.case import Case, Judged, Named
from refflow.oracle.cases import cases_of
from refflow.oracle.cases.inputs import DTYPES, Draw
from refflow.oracle.cases.rules import takes
from refflow.oracle.porting.filling import filled
from refflow.oracle.porting.syntax import BadLineError, Call, Shaped
from refflow.oracle.porting.translation import Route, as_case
from refflow.oracle.targets.adapter import Definition
from refflow.oracle.targets.target import UnsupportedError, leaves

LARGEST = 2**24
"""The most elements in a call's inputs or results. The reference makes many float64 copies."""

_MOST_DIMS = 32
_CONSTANTS = {"target", "pos_weight", "running_mean", "running_var", "q", "label", "attn_mask"}


def require_runnable(call: Call) -> None:
    """Raises if a call is too large or has an unknown dtype, before any values are drawn."""
    tensors = list(_tensors([call.args, call.kwargs]))
    if any(len(each.shape) > _MOST_DIMS for each in tensors):
        raise BadLineError(f"a tensor has more than {_MOST_DIMS} dims")
    _require_small("inputs", [each.shape for each in tensors])
    if others := {each.dtype for each in tensors} - {*DTYPES}:
        raise UnsupportedError(f"the oracle cannot generate values of {min(others)}")


def cases(route: Route, arguments: dict[str, Any], seed: int) -> list[Case]:
    """Returns a call's cases, or raises `UnsupportedError` if the op cannot express the call."""
    op = route.op
    for name, value in arguments.items():
        if any(_tensors(value)) and not (takes(op, name, "Tensor") or takes(op, name, "Any")):
            raise UnsupportedError(f"PyTorch's {name} is not a tensor")
    results = _meta_results(route, arguments)
    _require_small("results", [tuple(each.shape) for each in results])
    if not results:  # The results' size depends on values, and on counts such as `minlength`.
        _require_small("counts", [(n,) for n in arguments.values() if isinstance(n, int)])
    # The values depend on the call, and not on where in the list it stands.
    seeds = np.random.default_rng([seed, zlib.crc32(repr((op, arguments)).encode())])
    try:
        values = filled(op, arguments, seeds)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise UnsupportedError("no valid values can be generated for these shapes") from None
    judged, has_ties = _how_judged(op)
    ties = values.get("dim", -1) if has_ties and not values.get("stable") else None
    case = as_case(route, values).but(judged=judged, ties_along=ties)
    route.spelling.source(case, "", repr)  # This raises if the spelling's condition does not hold.
    tracked = {
        each: replace(each, requires_grad=True)
        for name, value in values.items()
        for each in Case((value,)).inputs.values()
        if dtypes.BY_NAME[each.dtype].is_inexact and _is_differentiated(op, name)
    }
    is_inexact = not results or any(each.dtype.is_inexact for each in results)
    writes = op.endswith("_") and op != "Tensor.__getitem__"
    has_gradient = tracked and is_inexact and not writes and judged is not Judged.LAYOUT
    return [case, case.with_inputs(tracked)] if has_gradient else [case]


def defined_cases(call: Call, path: str, definition: Definition, seed: int) -> list[Case]:
    """Returns cases that run a call as it is written, with the definition as their reference."""
    function = definition.function
    try:
        bound = inspect.signature(function).bind(*call.args, **call.kwargs)
    except TypeError as mismatch:
        raise UnsupportedError(f"the definition has no such call: {mismatch}") from None
    try:
        args, kwargs = tree_map(_stand_in, (call.args, call.kwargs))
        results = [each for _, each in leaves("", function(*args, **kwargs))]
    except Exception as error:
        raise UnsupportedError(f"the definition refuses the call: {error}") from None
    _require_small("results", [tuple(each.shape) for each in results])
    bound.apply_defaults()
    seeds = np.random.default_rng([seed, zlib.crc32(repr(call).encode())])
    names = list(bound.arguments)
    tracked = {}

    def fill(name: str, item: Any) -> Any:
        if not isinstance(item, Shaped):
            return item
        draw, filler = Draw(seeds, item.dtype), definition.values.get(name)
        x = filler(draw, item.shape, bound.arguments) if filler else draw(*item.shape)
        if dtypes.BY_NAME[x.dtype].is_inexact and _is_differentiated(definition.op, name):
            tracked[x] = replace(x, requires_grad=True)
        return x

    # Any arguments beyond the last name belong to it, as with `*operands`.
    named = zip(names + names[-1:] * len(call.args), call.args, strict=False)
    args = tuple(tree_map(functools.partial(fill, name), value) for name, value in named)
    kwargs = {name: tree_map(functools.partial(fill, name), x) for name, x in call.kwargs.items()}
    if (
        path.startswith("Tensor.") and not args
    ):  # The list names the receiver, as in `x=Tensor(...)`.
        args = (kwargs.pop(names[0]),)
    case = Case(args, kwargs, definition.op, definition.op, function=function, via=path)
    is_inexact = any(each.dtype.is_inexact for each in results)
    has_gradient = tracked and is_inexact and not path.endswith("_")
    return [case, case.with_inputs(tracked)] if has_gradient else [case]


def _is_differentiated(op: str, name: str) -> bool:
    is_loss = op.endswith(("loss", "entropy", "logits"))
    return not (name in _CONSTANTS or (is_loss and name == "weight"))


def _meta_results(route: Route, arguments: dict[str, Any]) -> list[Tensor]:
    """Returns the results on the `meta` device, or an empty list if they depend on values.

    A call that only PyTorch refuses is not a fault, since Paddle accepts more than PyTorch does.
    A refused call is still run if it has an empty tensor, because case lists make such calls by
    zeroing sizes at random.
    """
    case, inputs = as_case(route, tree_map(_stand_in, arguments)), list(_tensors(arguments))
    function = OPS[route.op].forms[route.op]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = function(*case.args, **case.kwargs, **({} if inputs else {"device": "meta"}))
    except Exception as error:
        has_empty = any(0 in each.shape for each in inputs)
        if "meta" in str(error) or (has_empty and not isinstance(error, TypeError)):
            return []
        raise UnsupportedError(f"PyTorch refuses the call: {error}") from None
    return [each for _, each in leaves("", result) if isinstance(each, Tensor)]


def _stand_in(item: Any) -> Any:
    """Turns a listed tensor into one on the `meta` device, and a dtype's name into the dtype."""
    if isinstance(item, Shaped):
        return refflow.empty(item.shape, dtype=dtypes.BY_NAME[item.dtype], device="meta")
    if isinstance(item, Named) and item.name not in dtypes.BY_NAME:
        raise UnsupportedError(f"PyTorch has no {item.name}")
    if isinstance(item, slice) and any(_tensors([item.start, item.stop, item.step])):
        raise UnsupportedError("a slice has a tensor in it")
    return dtypes.BY_NAME[item.name] if isinstance(item, Named) else item


def _require_small(what: str, shapes: list[tuple[int, ...]]) -> None:
    """Raises for too many elements. A size of 0 counts as 1, as it does after a reduction."""
    size = sum(math.prod(max(each, 1) for each in shape) for shape in shapes)
    if size > LARGEST:
        raise BadLineError(f"its {what} span {size:,} elements, and the limit is {LARGEST:,}")


def _tensors(value: Any) -> Iterator[Shaped]:
    return (each for each in tree_leaves(value) if isinstance(each, Shaped))


@functools.cache
def _how_judged(op: str) -> tuple[Judged, bool]:
    """Returns how the op's own cases are judged, and whether it may break ties freely."""
    first = cases_of(op)[0]
    return first.judged, first.ties_along is not None
