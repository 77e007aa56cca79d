"""CUDA tensors between ranks: through the host, and by a mock of NCCL.

The mock follows our own reading of NCCL's interface. It catches a slip in an argument's place, a
count or a type, but not a misreading.
"""

import ctypes
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import pytest
from distributed.ranks import assert_close, on_ranks, place

import refflow
from refflow import distributed as dist, nn
from refflow.distributed.groups import internal_group

pytestmark = [
    pytest.mark.skipif(not refflow.cuda.is_available(), reason="needs tests/with-standin-gpu"),
    pytest.mark.parametrize("count", [2]),
    pytest.mark.parametrize("by_nccl", [False, True]),
]

TYPES = {0: "i1", 1: "u1", 2: "i4", 4: "i8", 6: "f2", 7: "f4", 8: "f8"}
OPS = "SUM", "PROD", "MAX", "MIN", "SUM"
AVG = 4
SECRET, COMMUNICATOR = bytes(range(128)), 1 << 40


class MockNccl:
    """Downloads, lets MPI do the work, and uploads."""

    def __init__(self, gpu, job):
        self.gpu, self.mpi, self.comm, self.calls = gpu, job.mpi, job.control.Dup(), []
        self.stream, self.status, self.kinds = 0, 0, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            plain = [getattr(each, "value", each) for each in arguments]
            if not name.startswith(("ncclGet", "ncclComm")) and plain:
                *plain, communicator, self.stream = plain
                assert communicator == COMMUNICATOR and self.stream != self.gpu.stream
            getattr(MockNccl, name.removeprefix("nccl"))(self, *plain)
            return 0

        return call

    def read(self, address, count, kind):
        values = np.empty(count, TYPES[kind])
        self.copy("cuMemcpyDtoHAsync", values.ctypes.data, address, values.nbytes)
        return values

    def write(self, address, values):
        self.copy("cuMemcpyHtoDAsync", address, values.ctypes.data, values.nbytes)

    def copy(self, function, to, source, nbytes):
        """The stand-in copies at once, and fails if the streams have not waited for each other."""
        if nbytes:
            self.gpu.call(function, to, source, nbytes, self.stream)
            if "Stand-in" not in self.gpu.name:
                self.gpu.call("cuStreamSynchronize", self.stream)

    def CommGetAsyncError(self, communicator, status):
        status._obj.value = self.status

    def CommAbort(self, communicator):
        assert communicator == COMMUNICATOR

    def GetUniqueId(self, secret):
        ctypes.memmove(secret, SECRET, len(SECRET))

    def CommInitRank(self, communicator, size, secret, rank):
        assert (size, bytes(secret), rank) == (self.comm.size, SECRET, self.comm.rank)
        communicator._obj.value = COMMUNICATOR

    def reduced(self, source, count, kind, op):
        self.kinds.append(TYPES[kind])
        values = self.read(source, count, kind).astype("f8" if "f" in TYPES[kind] else "i8")
        self.comm.Allreduce(self.mpi.IN_PLACE, values, getattr(self.mpi, OPS[op]))
        return (values / self.comm.size if op == AVG else values).astype(TYPES[kind])

    def AllReduce(self, source, target, *rest):
        self.write(target, self.reduced(source, *rest))

    def Reduce(self, source, target, count, kind, op, root):
        values = self.reduced(source, count, kind, op)
        self.write(target, values[: count * (root == self.comm.rank)])

    def ReduceScatter(self, source, target, count, kind, op):
        values = self.reduced(source, count * self.comm.size, kind, op)
        self.write(target, values.reshape(-1, count)[self.comm.rank])

    def Broadcast(self, source, target, count, kind, root):
        self.write(target, self.comm.bcast(self.read(source, count, kind), root))

    def AllGather(self, source, target, count, kind):
        self.write(target, np.concatenate(self.comm.allgather(self.read(source, count, kind))))

    def GroupStart(self):
        self.sent, self.wanted = {}, {}

    def Send(self, source, count, kind, peer):
        self.sent[peer] = self.read(source, count, kind)

    def Recv(self, target, count, kind, peer):
        self.wanted[peer] = target, count

    def GroupEnd(self):
        arrived = self.comm.alltoall([self.sent.get(peer) for peer in range(self.comm.size)])
        for peer, (target, count) in self.wanted.items():
            assert len(arrived[peer]) == count
            self.write(target, arrived[peer])


@contextmanager
def on_gpus(by_nccl, *expected_calls):
    """A new group, whose ranks each have a GPU."""
    from refflow._cuda.runtime import driver
    from refflow.distributed import nccl

    index, group = dist.get_rank() % refflow.cuda.device_count(), dist.new_group()
    mock = MockNccl(driver.gpu(index), group.job)
    with patch.object(nccl, "library", nccl._Nccl()), refflow.cuda.device(index):
        nccl.library.api, nccl.library.is_available = mock, lambda: by_nccl
        yield group
        refflow.cuda.synchronize()
    if by_nccl and refflow.cuda.device_count() > 1:
        assert {f"nccl{name}" for name in expected_calls} <= set(mock.calls)


@on_ranks
def test_collectives(by_nccl):
    rank, size = place()
    rows = refflow.arange(2.0 * size).view(size, 2)
    calls = "AllReduce", "Reduce", "Broadcast", "AllGather", "ReduceScatter", "Send"
    with on_gpus(by_nccl, *calls) as group:
        dist.all_reduce(x := rows[rank].cuda(), dist.ReduceOp.MAX, group, async_op=True).wait()
        assert_close(x, rows[-1])
        dist.reduce(x := rows[rank].cuda(), 1, group=group)
        assert_close(x, rows.sum(0) if rank == 1 else rows[rank])
        dist.broadcast(x, 1, group)
        assert_close(x, rows.sum(0))
        dist.all_gather_into_tensor(table := rows.neg().cuda(), rows[rank].cuda(), group)
        assert_close(table, rows)
        dist.reduce_scatter_tensor(x, table, group=group)
        assert_close(x, rows[rank] * size)
        dist.all_to_all_single(found := table.clone(), table, group=group)
        assert_close(found, rows[rank].expand(size, 2))


@on_ranks
def test_data_parallel_gradients(by_nccl):
    rank, size = place()
    model, x = nn.Linear(3, 2, bias=False), refflow.randn(size, 3)
    with on_gpus(by_nccl, "AllReduce") as group:
        spread = nn.parallel.DistributedDataParallel(model.cuda(), ["cuda"], process_group=group)
        spread(x[rank]).sum().backward()
    assert_close(model.weight.grad, x.mean(0).expand(2, 3))


@on_ranks
def test_global_tensors(by_nccl):
    x, weight = refflow.randn(4, 3), refflow.randn(3, 2, requires_grad=True)
    (x @ weight).tanh().sum().backward()
    with on_gpus(by_nccl, "Broadcast", "AllReduce"):
        internal_group(range(2)).nccl.clear()  # it outlives each mock
        where = refflow.placement.all("cuda")
        rows = x.to_global(where, refflow.sbp.broadcast).to_global(sbp=refflow.sbp.split(0))
        own = weight.detach().to_global(where, refflow.sbp.broadcast).requires_grad_()
        (rows @ own).tanh().sum().backward()
        assert (own.grad.placement, rows.cpu().placement.type) == (where, "cpu")
        assert_close([rows, own.grad], [x, weight.grad])


@on_ranks
def test_16_bit_floats_travel_as_they_are_and_their_mean_does_not_overflow(by_nccl):
    from refflow.distributed import nccl

    with on_gpus(by_nccl, "AllReduce") as group:
        dist.all_reduce(x := refflow.full((3,), 6e4).half().cuda(), dist.ReduceOp.AVG, group)
        assert (x.tolist(), nccl.library.api.kinds) == ([6e4] * 3, ["f2"] * by_nccl)


@on_ranks
def test_a_rank_goes_on_while_the_other_has_not_joined_its_transfer(by_nccl):
    rank, size = place()
    with on_gpus(by_nccl, "AllReduce") as group:
        dist.all_reduce(x := refflow.ones(2).cuda(), group=group)  # This connects.
        if rank == 1:
            dist.recv(refflow.zeros(1), 0)
        work = dist.all_reduce(x, group=group, async_op=True)
        if rank == 0:
            dist.send(refflow.zeros(1), 1)
        refflow.cuda.synchronize() if by_nccl else work.wait()
        assert x.tolist() == [size * size] * 2


@on_ranks
def test_an_error_after_the_transfer_was_queued_is_reported(by_nccl):
    from refflow.distributed import nccl

    with on_gpus(by_nccl, "CommAbort") as group:
        work = dist.all_reduce(refflow.ones(2).cuda(), group=group, async_op=True)
        while by_nccl and work.is_running:
            group.job.advance()
        nccl.library.api.status = 6
        with pytest.raises(dist.DistBackendError, match="status 6") if by_nccl else nullcontext():
            work.wait()
    nccl._aborted.clear()
