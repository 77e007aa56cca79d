"""PyTorch's collectives. Every member of a group must make the same calls in the same order.

Each collective writes into the tensors that it is given, and autograd does not record that. With
`async_op` it returns a `Work`, and the tensors must not be used until that has completed. A rank
outside the group does nothing. Calls that do not match raise `DistBackendError` on every member and
write nothing.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, ParamSpec

from refflow.core.tensor import Tensor
from refflow.distributed.groups import (
    Group,
    ProcessGroup,
    require_group,
    resolve_group,
    resolve_peer,
)
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.distributed.work import Work
from refflow.ops.shape.joining import cat

Arguments = ParamSpec("Arguments")


def skip_on_non_members(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """Makes a function warn and do nothing when it is called on a rank outside its `group`."""
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if resolve_group(args[position] if len(args) > position else kwargs.get("group")):
            return function(*args, **kwargs)
        warnings.warn(f"{function.__name__}(): this rank is not in the group", stacklevel=2)
        return None

    return call


def check_tensors(name: str, **given: Any) -> None:
    """Raises unless all arguments are dense local tensors of one dtype, or lists of such."""
    kinds = set()
    for argument, value in given.items():
        is_list = argument.endswith("list")
        if is_list and not isinstance(value, list | tuple):
            raise TypeError(f"{name}(): {argument} must be a list, not {type(value).__name__}")
        for x in value if is_list else [value]:
            if not isinstance(x, Tensor):
                raise TypeError(f"{name}(): {argument} takes tensors, not {type(x).__name__}")
            if x.is_global or x._is_sparse_layout or x.is_meta:
                kind = "global" if x.is_global else "sparse" if x._is_sparse_layout else "meta"
                raise ValueError(f"{name}(): {argument} must be local and dense, but is {kind}")
            kinds.add(x.dtype.name)
    if len(kinds) > 1:
        raise ValueError(f"{name}(): the tensors must have one dtype, not {sorted(kinds)}")


def _check_one_per_rank(name: str, group: ProcessGroup, **lists: Any) -> None:
    for argument, tensors in lists.items():
        if len(tensors) != group.size():
            raise ValueError(
                f"{name}(): {argument} needs a tensor for each of {group.size()} ranks, "
                f"not {len(tensors)}"
            )


def _run(
    name: str,
    how: Transfer,
    group: ProcessGroup,
    sources: Sequence[Tensor],
    targets: Sequence[Tensor],
    async_op: bool,
) -> Work | None:
    work = transfer(name, how, group, sources, targets, waits=not async_op)
    return work if async_op else None


def _exchange(
    name: str,
    group: ProcessGroup,
    sources: dict[int, Tensor],
    targets: dict[int, Tensor],
    async_op: bool,
    root: int = 0,
) -> Work | None:
    """Runs an exchange. The keys are ranks in the group, and may include this rank."""
    how = Transfer("Exchange", root=root, receivers=tuple(sources), senders=tuple(targets))
    return _run(name, how, group, [*sources.values()], [*targets.values()], async_op)


@skip_on_non_members
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copies the tensor of `src`, which is a global rank, to every rank of the group."""
    check_tensors("broadcast", tensor=tensor)
    group = require_group(group)
    root = resolve_peer(group, "src", src, group_src)
    sources, targets = ([tensor], []) if root == group.rank() else ([], [tensor])
    work = _run("broadcast", Transfer("Bcast", root=root), group, sources, targets, async_op)
    return work and work.on_completion(lambda: None, [tensor])


@skip_on_non_members
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Reduces the tensor over all ranks, in place.

    Every rank gets exactly the same bits. 16-bit floats are reduced in float32 and rounded once.
    """
    check_tensors("all_reduce", tensor=tensor)
    return _run(
        "all_reduce", _reduction("Allreduce", op), require_group(group), [], [tensor], async_op
    )


def _reduction(kind: str, op: ReduceOp, root: int = 0) -> Transfer:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    return Transfer(kind, op, root)


@skip_on_non_members
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Reduces the tensor over all ranks like `all_reduce`, but writes the result only on `dst`."""
    check_tensors("reduce", tensor=tensor)
    group = require_group(group)
    root = resolve_peer(group, "dst", dst, group_dst)
    sources, targets = ([], [tensor]) if root == group.rank() else ([tensor], [])
    return _run("reduce", _reduction("Reduce", op, root), group, sources, targets, async_op)


@skip_on_non_members
def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Copies the tensor of rank `i` to `tensor_list[i]` on every rank. Their sizes may differ."""
    check_tensors("all_gather", tensor_list=tensor_list, tensor=tensor)
    _check_one_per_rank("all_gather", group := require_group(group), tensor_list=tensor_list)
    sources = dict.fromkeys(range(group.size()), tensor.contiguous())
    return _exchange("all_gather", group, sources, dict(enumerate(tensor_list)), async_op)


def _check_multiple(name: str, full: Tensor, part: Tensor, group: ProcessGroup) -> None:
    if full.numel() != part.numel() * group.size():
        raise ValueError(
            f"{name}(): shape {tuple(full.shape)} does not hold {group.size()} tensors of shape "
            f"{tuple(part.shape)}"
        )


@skip_on_non_members
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """Fills `output_tensor` with the inputs of all ranks, concatenated or stacked along dim 0."""
    name = "all_gather_into_tensor"
    check_tensors(name, output_tensor=output_tensor, input_tensor=input_tensor)
    _check_multiple(name, output_tensor, input_tensor, group := require_group(group))
    return _run(name, Transfer("Allgather"), group, [input_tensor], [output_tensor], async_op)


def root_list(name: str, argument: str, given: Any, group: ProcessGroup, root: int) -> list[Any]:
    """Checks a list argument that has one item per rank on the root, and is absent elsewhere."""
    if root != group.rank() and not given:
        return []
    if root != group.rank() or given is None or len(given) != group.size():
        raise ValueError(
            f"{name}(): {argument} must have {group.size()} items on rank {group.ranks[root]}, "
            "and be None on the others"
        )
    return list(given)


@skip_on_non_members
def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """Copies the tensor of rank `i` to `gather_list[i]` on `dst`, which is rank 0 by default."""
    group = require_group(group)
    root = resolve_peer(group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    targets = root_list("gather", "gather_list", gather_list, group, root)
    check_tensors("gather", tensor=tensor, gather_list=targets)
    return _exchange("gather", group, {root: tensor}, dict(enumerate(targets)), async_op, root)


@skip_on_non_members
def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Copies `scatter_list[i]` from `src`, by default rank 0, to the tensor of rank `i`."""
    group = require_group(group)
    root = resolve_peer(group, "src", 0 if src is group_src is None else src, group_src)
    sources = root_list("scatter", "scatter_list", scatter_list, group, root)
    check_tensors("scatter", tensor=tensor, scatter_list=sources)
    return _exchange("scatter", group, dict(enumerate(sources)), {root: tensor}, async_op, root)


@skip_on_non_members
def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Reduces `input_list[i]` over all ranks into the output of rank `i`.

    Sizes may vary with `i`.
    """
    name = "reduce_scatter"
    check_tensors(name, output=output, input_list=input_list)
    _check_one_per_rank(name, group := require_group(group), input_list=input_list)
    if (own := input_list[group.rank()]).numel() != output.numel():
        raise ValueError(
            f"{name}(): this rank's input has shape {tuple(own.shape)}, but output has shape "
            f"{tuple(output.shape)}"
        )
    sizes = tuple(x.numel() for x in input_list)
    how, longest = replace(_reduction("Reduce_scatter_block", op), sizes=sizes), max(sizes)
    padded = [part for x in input_list for part in (x.data, x.new_zeros(longest - x.numel()))]
    joined, received = cat([x.reshape(-1) for x in padded]), output.new_empty(longest)
    work = transfer(name, how, group, [joined], [received], waits=not async_op)
    kept = received[: output.numel()].view(output.shape)
    work.on_completion(lambda: output.data.copy_(kept), [output])
    return work if async_op else None


@skip_on_non_members
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Runs `reduce_scatter` on the equal chunks of one tensor."""
    name = "reduce_scatter_tensor"
    check_tensors(name, output=output, input=input)
    _check_multiple(name, input, output, group := require_group(group))
    return _run(name, _reduction("Reduce_scatter_block", op), group, [input], [output], async_op)


@skip_on_non_members
def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Copies input `j` of rank `i` to output `i` of rank `j`."""
    lists = {"output_tensor_list": output_tensor_list, "input_tensor_list": input_tensor_list}
    check_tensors("all_to_all", **lists)
    _check_one_per_rank("all_to_all", group := require_group(group), **lists)
    sources, targets = dict(enumerate(input_tensor_list)), dict(enumerate(output_tensor_list))
    return _exchange("all_to_all", group, sources, targets, async_op)


@skip_on_non_members
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Runs `all_to_all` on chunks along dim 0, which are of equal size by default."""
    check_tensors("all_to_all_single", output=output, input=input)
    count = require_group(group).size()

    def parts(x: Tensor, sizes: Sequence[int] | None) -> list[Tensor]:
        if not sizes and len(x) % count:
            raise ValueError(
                f"all_to_all_single(): cannot divide {len(x)} rows evenly among {count} ranks"
            )
        return list(x.data.split(list(sizes or [len(x) // count] * count)))

    work: Work | None = all_to_all(
        parts(output, output_split_sizes), parts(input, input_split_sizes), group, async_op
    )
    return work and work.on_completion(lambda: None, [output])


@skip_on_non_members
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Work | None:
    """Returns once every rank has called it."""
    work = _run(
        "barrier", Transfer("Barrier"), require_group(group), [], [], async_op or bool(timeout)
    )
    if work and not async_op:
        work.wait(timeout)
        require_group(group).complete_async_work()
    return work if async_op else None


@skip_on_non_members
def monitored_barrier(
    group: Group = None, timeout: timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """Acts as a barrier. If it times out, the error names exactly the ranks that are missing."""
    group = require_group(group)
    others = tuple(rank for rank in range(group.size()) if rank != group.rank())
    nothing = [bytearray()] * len(others)
    steps = Transfer("Exchange", receivers=others, senders=others).steps(group, nothing, nothing)
    group.start_work("monitored_barrier", steps, is_collective=True).wait(timeout)
    group.complete_async_work()
