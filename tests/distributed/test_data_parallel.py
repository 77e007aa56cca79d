"""DDP and SyncBatchNorm on real ranks, against one process that has the whole batch."""

import copy

import pytest
from distributed.ranks import assert_close, on_ranks, place

import refflow
from refflow import distributed as dist, nn
from refflow.nn.parallel import DistributedDataParallel
from refflow.utils.checkpoint import checkpoint

TINY_BUCKETS = 1e-5  # MiB


def perceptron():
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 2))


def convolutional():
    layers = nn.Conv1d(1, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten(), nn.Linear(9, 2)
    return nn.Sequential(nn.Unflatten(1, (1, 4)), *layers)


def spectral():
    old, new = nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm
    return nn.Sequential(old(nn.Linear(4, 5)), nn.Tanh(), new(nn.Linear(5, 2)))


def twins(build, **options):
    """A model for one process, and its distributed twin. Only rank 0 starts with its weights."""
    refflow.manual_seed(dist.get_rank())
    own = nn.SyncBatchNorm.convert_sync_batchnorm(build())
    refflow.manual_seed(0)
    return build(), DistributedDataParallel(own, **options)


def share(batch):
    return batch.chunk(dist.get_world_size())[dist.get_rank()]


def grads(model):
    return [each.grad for each in model.parameters()]


@pytest.mark.parametrize("build", ["perceptron", "convolutional", "spectral"])
@pytest.mark.parametrize(
    "options",
    [{}, {"bucket_cap_mb": TINY_BUCKETS, "gradient_as_bucket_view": True}, {"static_graph": True}],
)
@pytest.mark.parametrize("count", [2, 3])
@on_ranks
def test_training_has_the_losses_and_gradients_of_one_process(build, options):
    alone, spread = twins(globals()[build], **options)
    optimizers = [refflow.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (alone, spread)]
    for step in range(3):
        x, y = refflow.randn(2, 12, 4)
        expected = (alone(x) * alone(y)).mean()  # two forward passes, as a GAN's critic has
        loss = (spread(share(x)) * spread(share(y))).mean()
        refflow.autograd.backward([expected, loss])
        dist.all_reduce(loss := loss.detach(), dist.ReduceOp.AVG)
        assert_close([loss, grads(spread)], [expected, grads(alone)])
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad(set_to_none=bool(step))
    assert_close(spread.module.state_dict().values(), alone.state_dict().values())


@pytest.mark.parametrize("is_view", [False, True])
@on_ranks
def test_no_sync_accumulates_until_the_next_pass(is_view):
    alone, spread = twins(perceptron, gradient_as_bucket_view=is_view)
    own = copy.deepcopy(alone)
    for x in refflow.randn(2, 2, 6, 4):
        with spread.no_sync():
            spread(share(x[0])).mean().backward()
        if own:
            own(share(x[0])).mean().backward()
            own = assert_close(grads(spread), grads(own))
        spread(share(x[1])).mean().backward()
        (alone(x[0]).mean() + alone(x[1]).mean()).backward()
        assert_close(grads(spread), grads(alone))


@on_ranks
def test_a_gradient_that_was_kept_is_not_overwritten():
    _, spread = twins(perceptron)
    spread(refflow.randn(2, 4)).sum().backward()
    kept, copies = grads(spread), [each.clone() for each in grads(spread)]
    spread.zero_grad()
    spread(refflow.randn(2, 4)).sum().backward()
    assert_close(kept, copies)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 2) for _ in range(4))

    def forward(self, x, branch):
        return {"output": [self.branches[branch](x)]}


@on_ranks
def test_a_parameter_that_a_rank_skips_counts_as_zero_and_one_that_all_skip_has_no_grad():
    rank, size = place()
    alone, spread = twins(Branches, find_unused_parameters=True, bucket_cap_mb=TINY_BUCKETS)
    for shift in range(2):
        x = refflow.randn(size, 3, 4)
        spread(x[rank], rank + shift)["output"][0].square().sum().backward()
        for each in range(size):
            (alone(x[each], each + shift)["output"][0].square().sum() / size).backward()
        assert_close(grads(spread), grads(alone))


@on_ranks
def test_buckets_start_while_the_backward_pass_runs():
    alone, spread = twins(perceptron, bucket_cap_mb=TINY_BUCKETS)
    events = []

    def hook(state, bucket):
        state.append("bucket")
        work = dist.all_reduce(bucket.buffer(), dist.ReduceOp.AVG, async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    spread.register_comm_hook(events, hook)
    spread.module[1].register_full_backward_hook(lambda *_: events.append("layer"))
    x = refflow.randn(6, 4)
    spread(share(x)).mean().backward()
    alone(x).mean().backward()
    assert events == ["bucket"] * 4 + ["layer"] + ["bucket"] * 2
    assert_close(grads(spread), grads(alone))


@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks
def test_checkpointed_layers_and_sparse_gradients_are_averaged(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.rest = nn.Embedding(7, 4, sparse=True), perceptron()

        def forward(self, ids):
            return checkpoint(self.rest, self.table(ids), use_reentrant=reentrant)

    alone, spread = twins(Model)
    ids = refflow.randint(7, [6])
    spread(share(ids)).mean().backward()
    alone(ids).mean().backward()
    assert_close(*([each.to_dense() for each in grads(m)] for m in (spread, alone)))


@on_ranks
def test_buffers_follow_rank_0_unless_asked_not_to():
    for follows in (True, False):
        spread = DistributedDataParallel(nn.BatchNorm1d(2), broadcast_buffers=follows).eval()
        spread.module.running_mean.fill_(dist.get_rank())
        spread(refflow.ones(3, 2))
        assert spread.module.running_mean.tolist() == [0 if follows else dist.get_rank()] * 2


@on_ranks
def test_a_copy_of_the_wrapper_averages_too():
    alone, spread = twins(perceptron)
    copied, x = copy.deepcopy(spread), refflow.randn(6, 4)
    copied(share(x)).mean().backward()
    alone(x).mean().backward()
    assert_close([grads(copied), grads(spread)], [grads(alone), [None] * 6])


@on_ranks
def test_models_that_differ_are_an_error_on_every_rank():
    rank = dist.get_rank()
    with pytest.raises(RuntimeError, match=r"weight.*\(3, 2\).*rank 1 has weight.*\(4, 2\)"):
        DistributedDataParallel(nn.Linear(2, 3 + rank))
    with pytest.raises(RuntimeError, match="rank 1 has nothing more"):
        DistributedDataParallel(nn.Linear(2, 3, bias=not rank))


@pytest.mark.parametrize("sizes", [[1, 4, 2], [3, 0, 0], [0, 1, 5], [0, 0, 0]])
@pytest.mark.parametrize("options", [{}, {"affine": False, "momentum": None}])
@pytest.mark.parametrize("count", [2, 3])
@on_ranks
def test_sync_batch_norm_pools_uneven_and_empty_batches(sizes, options):
    rank, size = place()
    alone = nn.BatchNorm2d(3, **options)
    for each in alone.parameters():
        nn.init.normal_(each)
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone))
    for _ in range(2):
        x, weights = refflow.randn(2, sum(sizes[:size]), 3, 2, 2) + 1e3
        own, own_weights = (each.split(sizes[:size])[rank].clone() for each in (x, weights))
        expected, found = alone(x.requires_grad_()), synced(own.requires_grad_())
        refflow.autograd.backward([expected, found], [weights, own_weights])
        assert_close(
            [found, own.grad], [each.split(sizes[:size])[rank] for each in (expected, x.grad)]
        )
    for each in grads(synced):
        dist.all_reduce(each)
    assert_close([grads(synced), synced.buffers()], [grads(alone), alone.buffers()])
    assert_close(synced.eval()(x), alone.eval()(x))


@on_ranks
def test_sync_batch_norm_needs_two_values_on_all_ranks_together():
    with pytest.raises(ValueError, match="more than 1 value"):
        nn.SyncBatchNorm(3)(refflow.ones(int(dist.get_rank() == 1), 3))


@on_ranks
def test_the_sampler_deals_each_index_to_one_rank():
    sampler = refflow.utils.data.DistributedSampler(range(12))
    dist.all_gather_object(dealt := [None] * dist.get_world_size(), list(sampler))
    assert sorted(index for indices in dealt for index in indices) == [*range(12)]


class Step(nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(refflow.optim.SGD(model.parameters(), 0.1))

    def build(self, x):
        self.model(x).square().mean().backward()


@on_ranks
def test_a_graph_around_the_wrapper_and_a_compiled_module_inside_it_train_alike():
    alone, spread = twins(convolutional)
    inner = refflow.compile(copy.deepcopy(spread.module), fullgraph=True)
    wrapped = DistributedDataParallel(inner)
    steps, optimizer = [Step(alone), Step(spread)], refflow.optim.SGD(inner.parameters(), 0.1)
    with pytest.warns(refflow.graph.EagerWarning, match="DistributedDataParallel"):
        for x in refflow.randn(6, 12, 4):
            steps[0](x), steps[1](share(x))
            wrapped(share(x)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    for each in (spread, wrapped):
        assert_close(each.state_dict().values(), alone.state_dict().values())
