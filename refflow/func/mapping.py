"""`vmap`: a function of one sample, applied to a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from refflow.core import random
from refflow.core.tensor import Tensor
from refflow.core.trees import TreeSpec, tree_flatten, tree_leaves
from refflow.ops.shape.joining import stack


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Calls `func` on each slice along `in_dims`, and stacks what it returns along `out_dims`.

    Each is an int, None for what has no batch, or those nested like the arguments or the results.
    Keywords are passed whole. `randomness` says whether the slices get "different" random numbers,
    the "same", or an "error". One slice runs at a time, so `chunk_size` changes nothing.
    """
    check_randomness("vmap", randomness)
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap(): chunk_size must be positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = _dim_of_each("in_dims", in_dims, structure)
        size = _batch_size(leaves, dims)
        columns = [_slices(x, dim, size) for x, dim in zip(leaves, dims, strict=True)]
        start, results = random.snapshot(), []
        for row in zip(*columns, strict=True):
            if randomness == "same":
                random.restore(start)
            results.append(func(*structure.unflatten(row), **kwargs))
        if randomness == "error" and any(map(has_drawn, start)):
            raise RuntimeError(
                "vmap(): the function draws random numbers; pass randomness='different' or 'same'"
            )
        return _stacked(results, out_dims, size)

    return mapped


def _dim_of_each(name: str, dims: Any, structure: TreeSpec) -> list[int | None]:
    """One dim for each leaf. A dim that stands for a container counts for all in it."""
    given, outline = tree_flatten(dims)
    if not all(dim is None or isinstance(dim, int) for dim in given):
        raise ValueError(f"vmap(): {name} must hold ints and None, not {dims!r}")
    try:
        parts = outline.flatten_up_to(structure.unflatten(range(structure.num_leaves)))
    except ValueError as error:
        raise ValueError(f"vmap(): {name} {dims!r} does not fit the values: {error}") from None
    return [dim for dim, part in zip(given, parts, strict=True) for _ in tree_leaves(part)]


def _batch_size(leaves: list[Any], dims: list[int | None]) -> int:
    sizes = []
    for x, dim in zip(leaves, dims, strict=True):
        if dim is None:
            continue
        if not isinstance(x, Tensor):
            raise ValueError(f"vmap(): a {type(x).__name__} has no batch; give it the in_dim None")
        if not -x.ndim <= dim < x.ndim:
            raise ValueError(f"vmap(): in_dim {dim} is out of range for shape {tuple(x.shape)}")
        sizes.append(x.shape[dim])
    if len(set(sizes)) != 1:
        raise ValueError(f"vmap(): expected mapped dims, all of one size, but found sizes {sizes}")
    return sizes[0]


def _slices(x: Any, dim: int | None, size: int) -> list[Any]:
    """An empty batch gets one slice of zeros, from which the results' shapes are learnt."""
    if dim is None:
        return [x] * max(size, 1)
    if not size:
        return [x.sum(dim, dtype=x.dtype)]
    return list(x.unbind(dim))


def check_randomness(caller: str, randomness: str) -> None:
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(
            f"{caller}(): randomness must be 'error', 'different' or 'same', not {randomness!r}"
        )


def has_drawn(state: tuple[random.Generator, Tensor]) -> bool:
    generator, before = state
    return generator.get_state().numpy().tobytes() != before.numpy().tobytes()


def _stacked(results: list[Any], out_dims: Any, size: int) -> Any:
    structure = tree_flatten(results[0])[1]
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        out_dims = out_dims[0]
    dims = _dim_of_each("out_dims", out_dims, structure)
    columns = zip(*map(structure.flatten_up_to, results), strict=True)
    return structure.unflatten(_joined(*pair, size) for pair in zip(columns, dims, strict=True))


def _joined(column: tuple[Any, ...], dim: int | None, size: int) -> Any:
    first = column[0]
    if dim is None:
        if isinstance(first, Tensor) and not all(x is first or x.equal(first) for x in column):
            raise ValueError("vmap(): a result with the out_dim None differs between slices")
        return first
    if not isinstance(first, Tensor):
        raise ValueError(f"vmap(): the function must return tensors, not {type(first).__name__}")
    return stack(column, dim) if size else first.unsqueeze(dim).narrow(dim, 0, 0)
