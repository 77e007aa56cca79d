"""Generates values in an op's domain for a call in a case list, which gives only shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from refflow.core.dispatch.op import OPS, Op
from refflow.core.tensor.storage import Array
from refflow.core.trees import tree_map
from refflow.oracle.case import Input
from refflow.oracle.cases.inputs import FLOATS, Draw, given
from refflow.oracle.cases.pointwise.elementwise import DOMAINS, within
from refflow.oracle.porting.syntax import Shaped

Arguments = Mapping[str, Any]
Filler = Callable[[Draw, tuple[int, ...], Arguments], Input]

_FILLERS: dict[tuple[Op, str], Filler] = {}  # The keys are an op and a parameter's name.


def filled(op: str, arguments: Arguments, seeds: np.random.Generator) -> dict[str, Any]:
    """Returns the arguments, with each `Shaped` placeholder replaced by an `Input` with values."""
    domain = DOMAINS.get(OPS[op])

    def fill(name: str, item: Any) -> Any:
        if not isinstance(item, Shaped):
            return item
        draw = Draw(seeds, item.dtype)
        if filler := _FILLERS.get((OPS[op], name)):
            return filler(draw, item.shape, arguments)
        return within(draw, domain, *item.shape)

    result = {name: tree_map(partial(fill, name), value) for name, value in arguments.items()}
    for name, tensor in (("key", "self"), ("indices", "input")):
        if name in result and op in ("Tensor.__getitem__", "Tensor.__setitem__", "index_put"):
            result[name] = _subscript(arguments[name], arguments[tensor].shape, seeds)
    return result


def _fills(ops: str, *names: str) -> Callable[[Filler], Filler]:
    """Registers a filler for the parameters `names` of each op in `ops`, in every namespace."""

    def register(filler: Filler) -> Filler:
        for short in ops.split():
            found = [op for path, op in OPS.items() if path.rpartition(".")[2] == short]
            if not found:
                raise KeyError(f"no op is called {short}")
            _FILLERS.update({(op, name): filler for op in found for name in names})
        return filler

    return register


def _below(draw: Draw, shape: tuple[int, ...], end: int) -> Input:
    return draw.integers(shape, 0, max(min(end, _room(draw.dtype)), 1))


def _room(dtype: str) -> int:
    return np.iinfo(dtype).max if "int" in dtype else 2


def _computed(draw: Draw, shape: tuple[int, ...], change: Callable[[Array], Array]) -> Input:
    return given(change(draw(*shape).base), draw.dtype)


def _length(arguments: Arguments) -> int:
    """Returns the size of the dim that is indexed."""
    sizes = arguments["input"].shape or (1,)
    return int(sizes[arguments.get("dim", 0)])


@_fills("gather index_select index_add index_fill scatter_add scatter_reduce", "index")
@_fills("take_along_dim", "indices")
def _along_a_dim(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _below(draw, shape, _length(arguments))


@_fills("scatter", "index")
def _without_repeats(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    """Returns indices without repeats, since the order of two writes to one place is undefined."""
    dim, length = arguments["dim"], max(_length(arguments), 1)
    order = draw.but("float64")(*shape).base.argsort(dim) if shape else np.zeros((), int)
    if shape and shape[dim] > length:
        raise ValueError("some places would be written twice")
    return given(order, draw.dtype)


@_fills("max_unpool1d max_unpool2d max_unpool3d", "indices")
def _first_places(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return given(
        np.broadcast_to(np.arange(math.prod(shape[2:])).reshape(shape[2:]), shape), draw.dtype
    )


@_fills("take", "index")
def _anywhere(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _below(draw, shape, math.prod(arguments["input"].shape))


@_fills("gather_nd", "index")
def _coordinates(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    fractions = draw.but("float64").uniform(shape, 0, 1).base
    return given(np.floor(fractions * arguments["input"].shape[: shape[-1]]), draw.dtype)


@_fills("embedding", "input")
def _rows(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _below(draw, shape, arguments["weight"].shape[0])


@_fills("one_hot bincount", "input")
@_fills("bitwise_left_shift bitwise_right_shift", "other")
@_fills("repeat_interleave", "repeats")
@_fills("cov", "fweights")
def _counts(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    classes = arguments.get("num_classes", -1)
    return _below(draw, shape, classes if classes > 0 else 4)


@_fills("nll_loss cross_entropy multi_margin_loss multilabel_margin_loss", "target")
def _classes(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _below(draw, shape, arguments["input"].shape[:2][-1])


@_fills("soft_margin_loss hinge_embedding_loss margin_ranking_loss cosine_embedding_loss", "target")
def _signs(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return draw.among([-1, 1], *shape)


@_fills("binary_cross_entropy", "input", "target", "weight")
@_fills("binary_cross_entropy_with_logits multilabel_soft_margin_loss", "target", "pos_weight")
@_fills("kl_div poisson_nll_loss", "target")
@_fills("nll_loss cross_entropy", "weight")
@_fills("gaussian_nll_loss", "var")
@_fills("batch_norm", "running_var")
@_fills("quantile nanquantile", "q")
@_fills("cov", "aweights")
@_fills("polar", "abs")
def _fractions(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return within(draw, (0.05, 0.95), *shape)


@_fills("pow", "exponent")
@_fills("polygamma", "input")
def _positive(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return draw.uniform(shape, 1.2, 4.0) if draw.dtype in FLOATS else _below(draw, shape, 4)


@_fills("mvlgamma", "input")
def _beyond_the_poles(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return draw.uniform(shape, arguments["p"], arguments["p"] + 3)


@_fills("searchsorted", "sorted_sequence")
@_fills("bucketize", "boundaries")
def _ascending(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _computed(draw, shape, np.sort)


@_fills("cholesky eigh eigvalsh", "input")
def _positive_definite(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    def gram(A: Array) -> Array:
        G = A @ A.conj().mT + shape[-1] * np.eye(shape[-2])
        return np.asarray((G + G.conj().mT) / 2)

    return _computed(draw, shape, gram)


@_fills("inv solve solve_triangular", "A")
@_fills("inverse matrix_power", "input")
def _well_conditioned(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    return _computed(
        draw, shape, lambda A: A / max(shape[-1], 1) + 2 * np.eye(shape[-2], shape[-1])
    )


@_fills("cholesky_solve", "input2")
@_fills("cholesky_inverse", "input")
def _triangle(draw: Draw, shape: tuple[int, ...], arguments: Arguments) -> Input:
    full = _well_conditioned(draw, shape, arguments).base
    return given(np.triu(full) if arguments.get("upper") else np.tril(full), draw.dtype)


def _subscript(key: Any, sizes: tuple[int, ...], seeds: np.random.Generator) -> Any:
    """Fills the index tensors of a subscript with indices in range, avoiding repeats."""
    is_several = isinstance(key, tuple | list)
    parts = list(key) if is_several else [key]

    def width(part: Any) -> int:
        if isinstance(part, Shaped) and part.dtype == "bool":
            return len(part.shape)
        return 0 if part is None or part is ... or isinstance(part, bool) else 1

    dim, result = 0, []
    for part in parts:
        if isinstance(part, Shaped) and part.dtype == "bool":
            result.append(Draw(seeds).mask(*part.shape))
        elif isinstance(part, Shaped):
            order = seeds.permutation(max(min(sizes[dim], _room(part.dtype)), 1))
            result.append(given(np.resize(order, part.shape), part.dtype))
        else:
            result.append(part)
        dim += len(sizes) - sum(map(width, parts)) if part is ... else width(part)
    return type(key)(result) if is_several else result[0]
