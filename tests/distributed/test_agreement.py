"""Calls that do not match raise on every rank, write nothing, and leave the group usable."""

import pytest
from distributed.ranks import on_ranks, place

import refflow
from refflow import distributed as dist
from refflow.distributed import DistBackendError, ReduceOp

# What the last rank calls, with `odd` true, differs from what the others call.
MISMATCHES = {
    "dist.all_reduce(x[: 4 + 4 * odd])": "size: 4 elements on rank 0, 8 elements on rank {last}",
    "dist.all_reduce(x[: 4 * odd])": "size: 0 elements on rank 0",
    "dist.all_reduce(x.view(refflow.int64) if odd else x)": "dtype: float64 on rank 0, int64",
    "dist.all_reduce(x.half() if odd else x.float())": "dtype: float32 on rank 0, float16",
    "dist.all_reduce(x, ReduceOp.AVG if odd else ReduceOp.SUM)": "reduction: ReduceOp.SUM .*AVG",
    "dist.broadcast(x, 0) if odd else dist.all_reduce(x)": r"all_reduce\(\) on rank 0, broadcast",
    "dist.barrier() if odd else dist.all_reduce(x)": "barrier",
    "dist.all_gather_object([0] * size, 1) if odd else dist.barrier()": "all_gather_object",
    "dist.broadcast(x, int(odd))": "root: rank 0 on rank 0, rank 1 on rank {last}",
    "dist.broadcast(x[:4].view(refflow.int32) if odd else x[:4], 0)": "dtype",
    "dist.reduce(x, int(odd))": "root",
    "dist.gather(x, [x.clone()] * size, rank)": "root",
    "dist.broadcast_object_list([1], rank)": "root",
    "dist.all_gather_into_tensor(x[: size * (1 + odd)], x[: 1 + odd])": "size: 1 element on",
    "dist.reduce_scatter_tensor(x[: 1 + odd], x[: size * (1 + odd)])": "size",
    "dist.reduce_scatter(x[:2], [x[: 2 - odd], *[x[:2]] * (size - 1)])": r"parts of \[2, 2",
    "dist.all_gather([x[:2]] * size, x[: 2 + odd])": "rank {last} sends 3 elements .* expects 2",
    "dist.scatter(x[: 2 - odd], None if rank else [x[:2]] * size)": "which expects 1 element of",
    "dist.all_to_all_single(*[x[:size].long() if odd else x[:size]] * 2)": "float64 .* of int64",
    "dist.all_reduce(x[: 4 + odd], async_op=True).wait()": "size",
    "dist.all_reduce(x[: 4 + odd], async_op=True), dist.barrier()": r"all_reduce\(\): .* size",
    "refflow.nn.SyncBatchNorm(2 + odd)(refflow.ones(2, 2 + odd))": "size",
    "dist.new_group(range(size)[:: -1 if odd else 1], sort_ranks=False)": "a group other than",
}


@on_ranks
def test_collectives_that_differ_raise_on_every_rank_and_name_the_difference():
    rank, size = place()
    for call, message in MISMATCHES.items():
        x = refflow.full([8], rank + 1.0)
        names = {"x": x, "odd": rank == size - 1, "rank": rank, "size": size}
        with pytest.raises(DistBackendError, match=message.format(last=size - 1)):
            eval(call, globals(), names)
        assert x.tolist() == [rank + 1] * 8, call
        dist.all_reduce(x, ReduceOp.MAX)
        assert x.tolist() == [size] * 8, call


@on_ranks
def test_a_message_that_is_not_the_one_expected_raises_at_both_ends():
    rank, _ = place()
    for sent, message in [
        (refflow.ones(3), "rank 0 sends 3 elements of float64 to rank 1, which expects 4"),
        (refflow.ones(1 << 16), "sends 65536 elements"),
        (refflow.ones(4).long(), "of int64 to rank 1, which expects 4 elements of float64"),
        (refflow.ones(8).float(), "8 elements of float32"),
    ]:
        for source in (0, None) if rank < 2 else ():
            x = refflow.zeros(4)
            with pytest.raises(DistBackendError, match=message):
                dist.recv(x, source) if rank else dist.send(sent, 1)
            assert not x.any()
            dist.recv(x, source) if rank else dist.send(x.add_(7), 1)
            assert x.tolist() == [7] * 4


@on_ranks
def test_messages_of_one_tag_arrive_in_order():
    rank, size = place()
    found = refflow.zeros(20)
    works = [dist.irecv(x, (rank - 1) % size) for x in found]
    works += [dist.isend(x, (rank + 1) % size) for x in refflow.arange(20.0)]
    assert all(work.wait() for work in reversed(works)) and found.tolist() == [*range(20)]


@on_ranks
def test_an_asynchronous_collective_does_not_wait_for_the_others_to_start_it():
    rank, size = place()
    x, y, token = refflow.ones(3), refflow.ones(2).half(), refflow.zeros(())
    if rank == 1:
        dist.recv(token, 0)
    first, second = dist.all_reduce(x, async_op=True), dist.all_reduce(y, async_op=True)
    if rank == 0:
        dist.send(token, 1)
    assert second.wait() and first.wait() and {*x.tolist(), *y.tolist()} == {size}


@on_ranks
def test_a_barrier_delivers_the_results_of_earlier_collectives():
    dist.all_reduce(x := refflow.ones(2).half(), async_op=True)
    dist.barrier()
    assert x.tolist() == [place()[1]] * 2
