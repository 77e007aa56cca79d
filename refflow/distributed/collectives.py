"""PyTorch's collectives. Every member of a group must make the same calls in the same order.

Each writes into the tensors given, unseen by autograd. With `async_op` it returns a `Work`, and
the tensors must be left alone until that is complete. A rank outside the group does nothing.
Calls that do not match raise `DistBackendError` on every member, and write nothing.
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
from refflow.distributed.groups import Group, ProcessGroup, member_of, peer, required
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.distributed.work import Work
from refflow.ops.joining import cat

Arguments = ParamSpec("Arguments")


def members_only(function: Callable[Arguments, Any]) -> Callable[Arguments, Any]:
    """On a rank outside its `group`, the function only warns."""
    position = list(inspect.signature(function).parameters).index("group")

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if member_of(args[position] if len(args) > position else kwargs.get("group")):
            return function(*args, **kwargs)
        warnings.warn(f"{function.__name__}(): this rank is not in the group", stacklevel=2)
        return None

    return call


def check(name: str, **given: Any) -> None:
    """All are plain local tensors, or lists of them, of one dtype."""
    kinds = set()
    for argument, value in given.items():
        is_list = argument.endswith("list")
        if is_list and not isinstance(value, list | tuple):
            raise TypeError(f"{name}(): {argument} must be a list, not {type(value).__name__}")
        for x in value if is_list else [value]:
            if not isinstance(x, Tensor):
                raise TypeError(f"{name}(): {argument} takes tensors, not {type(x).__name__}")
            if x.is_global or x.is_sparse or x.is_meta:
                kind = "global" if x.is_global else "sparse" if x.is_sparse else "meta"
                raise ValueError(f"{name}(): {argument} must be local and dense, but is {kind}")
            kinds.add(x.dtype.name)
    if len(kinds) > 1:
        raise ValueError(f"{name}(): the tensors must have one dtype, not {sorted(kinds)}")


def _one_for_each(name: str, group: ProcessGroup, **lists: Any) -> None:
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
    """The keys are ranks in the group, this one's included."""
    how = Transfer("Exchange", root=root, to=tuple(sources), of=tuple(targets))
    return _run(name, how, group, [*sources.values()], [*targets.values()], async_op)


@members_only
def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Every rank gets the tensor of `src`, which is a rank of the world."""
    check("broadcast", tensor=tensor)
    group = required(group)
    root = peer(group, "src", src, group_src)
    sources, targets = ([tensor], []) if root == group.rank() else ([], [tensor])
    work = _run("broadcast", Transfer("Bcast", root=root), group, sources, targets, async_op)
    return work and work.finishing_with(lambda: None, [tensor])


@members_only
def all_reduce(
    tensor: Tensor, op: ReduceOp = ReduceOp.SUM, group: Group = None, async_op: bool = False
) -> Work | None:
    """Every rank gets the same bits. 16-bit floats are reduced in float32, and rounded once."""
    check("all_reduce", tensor=tensor)
    return _run("all_reduce", _reducing("Allreduce", op), required(group), [], [tensor], async_op)


def _reducing(kind: str, op: ReduceOp, root: int = 0) -> Transfer:
    if not isinstance(op, ReduceOp):
        raise TypeError(f"op must be a ReduceOp, not {op!r}")
    return Transfer(kind, op, root)


@members_only
def reduce(
    tensor: Tensor,
    dst: int | None = None,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """As `all_reduce`, but only the tensor of `dst` changes."""
    check("reduce", tensor=tensor)
    group = required(group)
    root = peer(group, "dst", dst, group_dst)
    sources, targets = ([], [tensor]) if root == group.rank() else ([tensor], [])
    return _run("reduce", _reducing("Reduce", op, root), group, sources, targets, async_op)


@members_only
def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """`tensor_list[i]` gets the tensor of rank `i`. Their sizes may differ."""
    check("all_gather", tensor_list=tensor_list, tensor=tensor)
    _one_for_each("all_gather", group := required(group), tensor_list=tensor_list)
    sources = dict.fromkeys(range(group.size()), tensor.contiguous())
    return _exchange("all_gather", group, sources, dict(enumerate(tensor_list)), async_op)


def _check_multiple(name: str, whole: Tensor, part: Tensor, group: ProcessGroup) -> None:
    if whole.numel() != part.numel() * group.size():
        raise ValueError(
            f"{name}(): shape {tuple(whole.shape)} does not hold {group.size()} tensors of shape "
            f"{tuple(part.shape)}"
        )


@members_only
def all_gather_into_tensor(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Work | None:
    """The inputs of all ranks, joined or stacked along dim 0."""
    name = "all_gather_into_tensor"
    check(name, output_tensor=output_tensor, input_tensor=input_tensor)
    _check_multiple(name, output_tensor, input_tensor, group := required(group))
    return _run(name, Transfer("Allgather"), group, [input_tensor], [output_tensor], async_op)


def root_list(name: str, argument: str, given: Any, group: ProcessGroup, root: int) -> list[Any]:
    """A list that only the root has, with an item for each rank."""
    if root != group.rank() and not given:
        return []
    if root != group.rank() or given is None or len(given) != group.size():
        raise ValueError(
            f"{name}(): {argument} must have {group.size()} items on rank {group.ranks[root]}, "
            "and be None on the others"
        )
    return list(given)


@members_only
def gather(
    tensor: Tensor,
    gather_list: list[Tensor] | None = None,
    dst: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_dst: int | None = None,
) -> Work | None:
    """As `all_gather`, but only `dst`, by default rank 0, has a list."""
    group = required(group)
    root = peer(group, "dst", 0 if dst is group_dst is None else dst, group_dst)
    targets = root_list("gather", "gather_list", gather_list, group, root)
    check("gather", tensor=tensor, gather_list=targets)
    return _exchange("gather", group, {root: tensor}, dict(enumerate(targets)), async_op, root)


@members_only
def scatter(
    tensor: Tensor,
    scatter_list: list[Tensor] | None = None,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Work | None:
    """Rank `i` gets `scatter_list[i]` of `src`, by default rank 0."""
    group = required(group)
    root = peer(group, "src", 0 if src is group_src is None else src, group_src)
    sources = root_list("scatter", "scatter_list", scatter_list, group, root)
    check("scatter", tensor=tensor, scatter_list=sources)
    return _exchange("scatter", group, dict(enumerate(sources)), {root: tensor}, async_op, root)


@members_only
def reduce_scatter(
    output: Tensor,
    input_list: list[Tensor],
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Rank `i` gets the reduction of every rank's `input_list[i]`. Their sizes may differ."""
    name = "reduce_scatter"
    check(name, output=output, input_list=input_list)
    _one_for_each(name, group := required(group), input_list=input_list)
    if (own := input_list[group.rank()]).numel() != output.numel():
        raise ValueError(f"{name}(): shape {tuple(own.shape)} does not fill {tuple(output.shape)}")
    sizes = tuple(x.numel() for x in input_list)
    how, longest = replace(_reducing("Reduce_scatter_block", op), sizes=sizes), max(sizes)
    padded = [part for x in input_list for part in (x.data, x.new_zeros(longest - x.numel()))]
    joined, received = cat([x.reshape(-1) for x in padded]), output.new_empty(longest)
    work = transfer(name, how, group, [joined], [received], waits=not async_op)
    kept = received[: output.numel()].view(output.shape)
    work.finishing_with(lambda: output.data.copy_(kept), [output])
    return work if async_op else None


@members_only
def reduce_scatter_tensor(
    output: Tensor,
    input: Tensor,
    op: ReduceOp = ReduceOp.SUM,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`reduce_scatter` of the equal parts of one tensor."""
    name = "reduce_scatter_tensor"
    check(name, output=output, input=input)
    _check_multiple(name, input, output, group := required(group))
    return _run(name, _reducing("Reduce_scatter_block", op), group, [input], [output], async_op)


@members_only
def all_to_all(
    output_tensor_list: list[Tensor],
    input_tensor_list: list[Tensor],
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """Input `j` of rank `i` becomes output `i` of rank `j`."""
    lists = {"output_tensor_list": output_tensor_list, "input_tensor_list": input_tensor_list}
    check("all_to_all", **lists)
    _one_for_each("all_to_all", group := required(group), **lists)
    sources, targets = dict(enumerate(input_tensor_list)), dict(enumerate(output_tensor_list))
    return _exchange("all_to_all", group, sources, targets, async_op)


@members_only
def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: Sequence[int] | None = None,
    input_split_sizes: Sequence[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Work | None:
    """`all_to_all` of parts along dim 0, which by default are equal."""
    check("all_to_all_single", output=output, input=input)
    count = required(group).size()

    def parts(x: Tensor, sizes: Sequence[int] | None) -> list[Tensor]:
        if not sizes and len(x) % count:
            raise ValueError(f"all_to_all_single(): {count} ranks cannot share {len(x)} rows")
        return list(x.data.split(list(sizes or [len(x) // count] * count)))

    work: Work | None = all_to_all(
        parts(output, output_split_sizes), parts(input, input_split_sizes), group, async_op
    )
    return work and work.finishing_with(lambda: None, [output])


@members_only
def barrier(
    group: Group = None,
    async_op: bool = False,
    device_ids: Sequence[int] | None = None,
    timeout: timedelta | None = None,
) -> Work | None:
    """Returns once every rank has called it."""
    work = _run("barrier", Transfer("Barrier"), required(group), [], [], async_op or bool(timeout))
    if work and not async_op:
        work.wait(timeout)
        required(group).finish_earlier()
    return work if async_op else None


@members_only
def monitored_barrier(
    group: Group = None, timeout: timedelta | None = None, wait_all_ranks: bool = False
) -> None:
    """A barrier whose timeout names exactly the ranks that have not come."""
    group = required(group)
    others = tuple(rank for rank in range(group.size()) if rank != group.rank())
    nothing = [bytearray()] * len(others)
    roll_call = Transfer("Exchange", to=others, of=others).steps(group, nothing, nothing)
    group.work("monitored_barrier", roll_call, is_collective=True).wait(timeout)
    group.finish_earlier()
