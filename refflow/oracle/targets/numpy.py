"""NumPy as a target: a table of its own spellings. It translates names, and repairs nothing."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.op import OPS
from refflow.core.storage import Array
from refflow.oracle import source
from refflow.oracle.case import NUMPY_VIEWS, Case, Input
from refflow.oracle.targets.target import Invocation, Target, UnsupportedError


class Spelling:
    """NumPy's function, PyTorch's parameters that it takes by position, and its names for others.

    `always` holds arguments that say what PyTorch's default means.
    """

    def __init__(
        self, path: str, by_position: str, always: dict[str, Any] | None = None, **renamed: str
    ) -> None:
        self.path, self.by_position = path, by_position.split()
        self.always, self.renamed = always or {}, renamed


def _alike(by_position: str, names: str, **renamed: str) -> dict[str, Spelling]:
    """Ops with the same parameters. "ours:theirs" is one that NumPy has under another name."""
    pairs = [name.partition(":") for name in names.split()]
    return {op: Spelling(path or op, by_position, None, **renamed) for op, _, path in pairs}


_AXIS = {"dim": "axis", "keepdim": "keepdims"}

SPELLINGS = {
    **_alike("input", "abs neg:negative positive sign sgn:sign square reciprocal sqrt"),
    **_alike("input", "exp expm1 log log2 log1p sin cos tanh floor ceil trunc"),
    **_alike("input", "isnan isinf isfinite logical_not bitwise_not conj real imag"),
    **_alike("input", "round", decimals="decimals"),
    **_alike("input other", "add sub:subtract mul:multiply div:divide true_divide"),
    **_alike("input other", "floor_divide remainder fmod maximum minimum matmul"),
    **_alike("input other", "eq:equal ne:not_equal lt:less le:less_equal gt:greater"),
    **_alike("input other", "ge:greater_equal equal:array_equal logical_and logical_or"),
    **_alike("input other", "logical_xor bitwise_and bitwise_or bitwise_xor"),
    **_alike("input other", "isclose allclose", rtol="rtol", atol="atol", equal_nan="equal_nan"),
    **_alike("input exponent", "pow:power"),
    **_alike("condition input other", "where"),
    **_alike("input", "clamp:clip", min="min", max="max"),
    **_alike("input", "sum mean prod cumsum cumprod", **_AXIS, dtype="dtype"),
    **_alike("input", "amax amin argmax argmin any all count_nonzero", **_AXIS),
    "var": Spelling("var", "input", {"correction": 1}, **_AXIS, correction="correction"),
    "std": Spelling("std", "input", {"correction": 1}, **_AXIS, correction="correction"),
    **_alike("input", "argsort", dim="axis", stable="stable"),
    **_alike("input tensor", "dot"),
    **_alike("A", "linalg.inv"),
    **_alike("tensors", "cat:concatenate stack", dim="axis"),
    **_alike("input dim", "unsqueeze:expand_dims"),
    **_alike("input dims", "flip permute:permute_dims"),
    **_alike("input shape", "reshape"),
    **_alike("input size", "broadcast_to"),
    **_alike("input dim0 dim1", "transpose:swapaxes"),
    **_alike("input source destination", "movedim:moveaxis"),
    **_alike("input", "diagonal", offset="offset", dim1="axis1", dim2="axis2"),
    **_alike("input index", "index_select:take", dim="axis"),
    **_alike("input", "nonzero:argwhere"),
    **_alike("input", "zeros_like ones_like", dtype="dtype"),
    **_alike("self key", "Tensor.__getitem__"),
    **_alike("self key value", "Tensor.__setitem__"),
}


class NumpyTarget(Target):
    module, prefix = np, "np"

    def forms(self, op: str) -> list[str]:
        return [op] if op in SPELLINGS else []

    def spell(self, case: Case) -> Invocation:
        spelling = SPELLINGS[case.op]
        given = _by_name(case)
        if lacking := given.keys() - {*spelling.by_position, *spelling.renamed}:
            raise UnsupportedError(f"np.{spelling.path} has no {', '.join(sorted(lacking))}")
        args = tuple(given[name] for name in spelling.by_position if name in given)
        kwargs = {theirs: given[ours] for ours, theirs in spelling.renamed.items() if ours in given}
        return Invocation(spelling.path, args, spelling.always | kwargs)

    def make(self, input: Input) -> Array:
        if not dtypes.BY_NAME[input.dtype].in_numpy:
            raise UnsupportedError("NumPy has no such dtype")
        base = input.base.copy()
        return input.view.of_array(base) if input.view else base

    def make_source(self, input: Input) -> str:
        text = source.array_literal(input.base, input.recipe)
        if input.view is None:
            return text
        method, arguments = input.view
        if method == "__getitem__":
            return text + source.subscript(*arguments)
        return f"np.{NUMPY_VIEWS[method]}({', '.join([text, *map(source.literal, arguments)])})"

    def read(self, tensor: Any) -> Array:
        return np.array(tensor)


def _by_name(case: Case) -> dict[str, Any]:
    """The arguments that a case gives, under PyTorch's names. `*dims` are one tuple."""
    signature = inspect.signature(OPS[case.op].body)
    try:
        given = dict(signature.bind(*case.args, **case.kwargs).arguments)
    except TypeError as mismatch:
        raise UnsupportedError(f"the table has no such call: {mismatch}") from None
    for name, parameter in signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL and len(given.get(name, ())) == 1:
            given[name] = given[name][0]
        elif parameter.kind is parameter.VAR_KEYWORD:
            given |= given.pop(name, {})
    return given
