"""`vmap`, which turns a function of one sample into a function of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from refflow.core import random
from refflow.core.dispatch.function_modes import call_overridable
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.trees import TreeSpec, tree_flatten, tree_leaves
from refflow.ops.rules.batching import for_each_sample
from refflow.ops.shape.joining import cat
from refflow.transforms.batch_mode import BatchMode, without_history

Mapped = tuple[list[Any], TreeSpec, list[int | None]]
"""A function's results as a flat list, how they were nested, and the out_dim of each."""


def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: str = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Applies `func` to each slice along `in_dims`, and stacks the results along `out_dims`.

    Each of the two is an int, None for a value without a batch, or such values nested like the
    arguments or the results. Keyword arguments are not mapped. `func` runs only once, on tensors
    that stand for all samples, or once for every `chunk_size` samples, which limits the memory.
    `randomness` says whether the samples get "different" random numbers or the "same" ones, or
    whether drawing any is an "error".
    """
    check_randomness("vmap", randomness)
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"vmap(): chunk_size must be positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = tree_flatten(args)
        dims = _dim_of_each("in_dims", in_dims, structure)
        size = _batch_size(leaves, dims)
        batches = [x.movedim(dim, 0) if dim else x for x, dim in zip(leaves, dims, strict=True)]

        def of_sample(samples: list[Any]) -> Any:
            return func(*structure.unflatten(samples), **kwargs)

        def run(inputs: list[Any], count: int) -> Any:
            arguments = of_sample, inputs, dims, out_dims, count, randomness
            return call_overridable(map_batch, inputs, arguments)

        if chunk_size is None or chunk_size >= size:
            results, outline, result_dims = run(batches, size)
            return outline.unflatten(results)
        chunks, state = [], random.snapshot() if randomness == "same" else []
        for start in range(0, size, chunk_size):
            random.restore(state)
            pairs = zip(batches, dims, strict=True)
            part = [x if dim is None else x[start : start + chunk_size] for x, dim in pairs]
            results, outline, result_dims = run(part, min(chunk_size, size - start))
            chunks.append(results)
        columns = zip(zip(*chunks, strict=True), result_dims, strict=True)
        return outline.unflatten(xs[0] if dim is None else cat(xs, dim) for xs, dim in columns)

    return mapped


def map_batch(
    func: Callable[[list[Any]], Any],
    inputs: list[Any],
    dims: list[int | None],
    out_dims: Any,
    count: int,
    randomness: str,
) -> Mapped:
    """Maps over the first dim of each input whose entry in `dims` is not None."""
    with BatchMode(count, randomness) as mode:
        pairs = zip(inputs, dims, strict=True)
        returned = func([x if dim is None else mode.logical(x) for x, dim in pairs])
    leaves, structure, dims = flatten_results(returned, out_dims)
    results = [_physical_result(mode, x, dim) for x, dim in zip(leaves, dims, strict=True)]
    return results, structure, dims


def check_randomness(caller: str, randomness: str) -> None:
    if randomness not in ("error", "different", "same"):
        raise RuntimeError(
            f"{caller}(): randomness must be 'error', 'different' or 'same', not {randomness!r}"
        )


def _dim_of_each(name: str, dims: Any, structure: TreeSpec) -> list[int | None]:
    """Returns one dim for each leaf. A dim that is given for a container applies to all of it."""
    if dims is None or type(dims) is int:
        return [dims] * structure.num_leaves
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


def flatten_results(returned: Any, out_dims: Any) -> Mapped:
    leaves, structure = tree_flatten(returned)
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        out_dims = out_dims[0]
    return leaves, structure, _dim_of_each("out_dims", out_dims, structure)


def _physical_result(mode: BatchMode, x: Any, dim: int | None) -> Any:
    if not isinstance(x, Tensor):
        if dim is not None:
            raise ValueError(f"vmap(): the function must return tensors, not {type(x).__name__}")
        return x
    if dim is not None:
        batch = for_each_sample(mode.physical(x), mode.size)
        if batch.requires_grad and not is_grad_enabled():  # `func.grad` records regardless.
            batch = without_history(batch)
        return batch.movedim(0, dim) if dim else batch
    if mode.is_batched(x):
        raise ValueError("vmap(): a result with the out_dim None differs between samples")
    return mode.physical(x)[0] if mode.owns(x) else x
