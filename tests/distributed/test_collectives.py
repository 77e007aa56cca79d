"""Each collective and message, on real ranks."""

from datetime import timedelta
from functools import reduce

import pytest
from distributed.ranks import on_ranks, place

import refflow
from refflow import distributed as dist
from refflow.distributed import ReduceOp

FOLDS = {
    ReduceOp.SUM: refflow.add,
    ReduceOp.PRODUCT: refflow.mul,
    ReduceOp.MIN: refflow.minimum,
    ReduceOp.MAX: refflow.maximum,
    ReduceOp.BAND: refflow.bitwise_and,
    ReduceOp.BOR: refflow.bitwise_or,
    ReduceOp.BXOR: refflow.bitwise_xor,
}
DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
both_ways = pytest.mark.parametrize("later", [False, True])


def of(rank, dtype=refflow.float32):
    return ((refflow.arange(6) * (rank + 1)) % 5).view(2, 3).to(dtype)


def finish(work, later):
    assert work.wait() and work.is_completed() if later else work is None


def same(a, b):
    assert a.dtype is b.dtype and a.tolist() == b.tolist(), (a, b)


@both_ways
@on_ranks
def test_all_reduce_folds_every_dtype_or_says_that_it_cannot(later):
    rank, size = place()
    for dtype in (getattr(refflow, name) for name in DTYPES.split()):
        for op, fold in FOLDS.items():
            x = of(rank, dtype)
            is_bitwise = op.name.startswith("B")
            if (dtype.is_inexact and is_bitwise) or (dtype.is_complex and op is not ReduceOp.SUM):
                with pytest.raises(ValueError, match=dtype.name):
                    dist.all_reduce(x, op)
                continue
            finish(dist.all_reduce(x, op, async_op=later), later)
            same(x, reduce(fold, [of(each, dtype) for each in range(size)]))


@both_ways
@on_ranks
def test_all_reduce_takes_any_layout(later):
    rank, size = place()
    views = [lambda x: x.t(), lambda x: x[:, 1], lambda x: x[1, 2], lambda x: x[:0]]
    for view in views:
        x, expected = of(rank), of(rank)
        view(expected).copy_(view(sum(map(of, range(size)))) / size)
        finish(dist.all_reduce(view(x), ReduceOp.AVG, async_op=later), later)
        same(x, expected)


@on_ranks
def test_half_floats_are_rounded_once():
    rank, size = place()
    x = refflow.tensor(1 if rank else 256, dtype=refflow.bfloat16)
    dist.all_reduce(x)
    same(x, refflow.tensor(255.0 + size).bfloat16())


@both_ways
@on_ranks
def test_rooted_collectives(later):
    rank, size = place()
    root, everyone = size - 1, [of(each) for each in range(size)]
    x = of(rank).requires_grad_()
    finish(dist.broadcast(x, root, async_op=later), later)
    same(x, of(root))
    finish(dist.reduce(x := of(rank), root, async_op=later), later)
    same(x, sum(everyone) if rank == root else of(rank))
    found = [refflow.empty_like(x) for _ in everyone] if rank == root else None
    finish(dist.gather(of(rank), found, root, async_op=later), later)
    same(refflow.stack(found or everyone), refflow.stack(everyone))
    finish(dist.scatter(x := of(7), found, root, async_op=later), later)
    same(x, of(rank))


@both_ways
@on_ranks
def test_gathers_and_scatters_between_all(later):
    rank, size = place()
    uneven = [refflow.zeros(each) for each in range(size)]
    finish(dist.all_gather(uneven, refflow.full([rank], rank + 0.5), async_op=later), later)
    assert [x.tolist() for x in uneven] == [[each + 0.5] * each for each in range(size)]

    joined = refflow.zeros(size, 2, 3, dtype=refflow.float32)
    joined[rank] = of(rank)
    finish(dist.all_gather_into_tensor(joined, joined[rank], async_op=later), later)
    same(joined, refflow.stack([of(each) for each in range(size)]))
    finish(dist.reduce_scatter_tensor(x := of(7), joined, async_op=later), later)
    same(x, of(rank) * size)
    finish(dist.reduce_scatter(x := refflow.zeros(rank), uneven, async_op=later), later)
    same(x, uneven[rank] * size)

    rows = refflow.cat([refflow.full([to + 1], 10 * rank + to) for to in range(size)])
    found, sizes = rows.new_empty(size * (rank + 1)), [*range(1, size + 1)]
    finish(dist.all_to_all_single(found, rows, [rank + 1] * size, sizes, async_op=later), later)
    assert found.tolist() == [10 * each + rank for each in range(size) for _ in range(rank + 1)]
    finish(dist.barrier(async_op=later), later)
    dist.monitored_barrier(timeout=timedelta(minutes=10))


@on_ranks
def test_messages_are_matched_by_sender_and_tag():
    rank, size = place()
    after, before, x, y = (rank + 1) % size, (rank - 1) % size, of(7), of(7)
    sends = [dist.isend(of(rank), after, tag=1), dist.isend(-of(rank).t(), after, tag=2)]
    assert dist.recv(y.t(), tag=2) == dist.recv(x, before, tag=1) == before
    assert all(work.wait() for work in sends)
    same(x, of(before))
    same(y, -of(before))
    calls = [dist.P2POp(dist.isend, of(rank), before), dist.P2POp(dist.irecv, x, after)]
    assert all(work.wait() for work in dist.batch_isend_irecv(calls))
    same(x, of(after))


@on_ranks
def test_objects_travel():
    rank, size = place()
    dist.all_gather_object(found := [None] * size, {"rank": rank, "x": of(rank)})
    assert [(each["rank"], each["x"].tolist()) for each in found] == [
        (each, of(each).tolist()) for each in range(size)
    ]
    dist.gather_object("x" * rank, texts := [None] * size if rank == 1 else None, dst=1)
    dist.scatter_object_list(own := [None], texts, src=1)
    assert own == ["x" * rank]
    if rank == 0:
        dist.send_object_list([1, "two"], 1)
    elif rank == 1:
        assert (dist.recv_object_list(items := [None, None]), items) == (0, [1, "two"])


@on_ranks
def test_a_group_counts_its_own_ranks_and_leaves_the_others_alone():
    rank, size = place()
    group, x = dist.new_group(range(1, size)), of(rank)
    assert (dist.get_rank(group), dist.get_world_size(group)) == (
        rank - 1,
        size - 1 if rank else -1,
    )
    if rank:
        dist.broadcast(x, size - 1, group)
        assert dist.get_global_rank(group, 0) == 1
    else:
        with pytest.warns(UserWarning, match="not in the group"):
            dist.broadcast(x, size - 1, group)
    same(x, of(rank and size - 1))
    dist.destroy_process_group(group)
    alone, _ = dist.new_subgroups(1)
    assert dist.get_process_group_ranks(alone) == [rank]


@on_ranks
def test_bad_arguments_are_named_before_anything_is_sent():
    x = of(0)
    for call, message in [
        (lambda: dist.all_reduce([x]), "takes tensors, not list"),
        (lambda: dist.all_reduce(x, "sum"), "must be a ReduceOp"),
        (lambda: dist.broadcast(x, 9), "rank 9"),
        (lambda: dist.all_gather([x], x), "a tensor for each"),
        (lambda: dist.all_gather_into_tensor(x, x), "does not hold"),
        (lambda: dist.send(x, dist.get_rank()), "wait for itself"),
        (lambda: dist.new_group([0, 0]), "distinct"),
        (lambda: dist.new_group(timeout=3), "timedelta"),
        (dist.init_process_group, "exists already"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@on_ranks
def test_any_byte_but_0_is_a_true_bool():
    rank, size = place()
    for op in (ReduceOp.PRODUCT, ReduceOp.BAND, ReduceOp.BXOR):
        x = refflow.tensor([0, 128 >> rank], dtype=refflow.uint8).view(refflow.bool)
        dist.all_reduce(x, op)
        assert x.tolist() == [False, op is not ReduceOp.BXOR or size % 2 == 1]
