"""Each kind of parallelism with global tensors, against one process."""

import copy
import tempfile
import warnings
from pathlib import Path

import pytest
from distributed.ranks import assert_close, on_ranks, place
from distributed.test_global_ops import spread, whole

import refflow
from refflow import distributed as dist, nn, optim
from refflow.nn import functional as F
from refflow.sbp import broadcast, partial_sum, split


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(7, 4, padding_idx=1)
        self.image = nn.Sequential(nn.Conv1d(3, 5, 2), nn.Tanh(), nn.BatchNorm1d(5), nn.Flatten())
        self.up, self.down = nn.Linear(15, 7), nn.Linear(7, 4)

    def forward(self, ids, labels):
        x = self.image(self.table(ids))
        if x.is_global:
            x = x.to_global(self.up.weight.placement)
        return F.cross_entropy(self.down(F.dropout(F.gelu(self.up(x)), 0.2)), labels)


def shard(module, ranks=None, **sbps):
    """Every tensor becomes broadcast, and then those that are named get their sbp."""
    module.to_global(refflow.placement("cpu", ranks or [*range(place()[1])]), broadcast)
    for name, sbp in sbps.items():
        getattr(module, name).data = getattr(module, name).data.to_global(sbp=sbp)


def by_data(model):
    shard(model)
    return lambda ids, labels: (spread(ids, split(0)), spread(labels, split(0)))


def by_tensor(model):
    shard(model.image)
    shard(model.table, weight=split(0))
    shard(model.image[0], weight=split(0), bias=split(0))
    shard(model.up, weight=split(0), bias=split(0))
    shard(model.down, weight=split(1))
    return lambda ids, labels: (spread(ids, broadcast), spread(labels, broadcast))


def by_stage(model):
    """With three ranks, the first stage is also data-parallel."""
    *first, last = range(place()[1])
    for name, module in model.named_children():
        shard(module, first if name in ("table", "image") else [last])
    return lambda ids, labels: (spread(ids, split(0), first), spread(labels, broadcast, [last]))


def grouped(model):
    return [{"params": model.parameters(), "clip_grad_max_norm": 0.5}]


class Step(nn.Graph):
    def __init__(self, model, optimizer, parts):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)
        self.config.set_gradient_accumulation_steps(parts)

    def build(self, ids, labels):
        (loss := self.model(ids, labels)).backward()
        return loss


def batch():
    return refflow.randint(7, [10, 3]), refflow.randint(4, [10])


def alike(step, spread_step, spread_batch):
    """Both see the same batch and the same dropout."""
    inputs, state = batch(), refflow.get_rng_state()
    expected = step(*inputs)
    refflow.set_rng_state(state)
    assert_close(whole(spread_step(*spread_batch(*inputs))), expected)


def assert_same_state(spread_model, model):
    assert_close(map(whole, spread_model.state_dict().values()), model.state_dict().values())


each_kind = pytest.mark.parametrize("kind", ["by_data", "by_tensor", "by_stage"])


@each_kind
@pytest.mark.parametrize("count", [2, 3])
@on_ranks
def test_training_has_the_losses_and_gradients_of_one_process(kind):
    def stepper(model, optimizer):
        def step(ids, labels):
            optimizer.zero_grad()
            (loss := model(ids, labels)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss

        return step

    models = [alone := Model(), copy.deepcopy(alone)]
    spread_batch = globals()[kind](models[1])
    for build in (optim.AdamW, lambda p: optim.SGD(p, 0.1, 0.9), optim.Adafactor):
        steps = [stepper(each, build(each.parameters())) for each in models]
        for _ in range(2):
            alike(*steps, spread_batch)
            grads = [[x.grad for x in each.parameters()] for each in models]
            assert_close(map(whole, grads[1]), grads[0])
    assert_same_state(copy.deepcopy(models[1]), alone)


@each_kind
@on_ranks
def test_training_in_a_graph_is_that_of_one_process(kind):
    models = [alone := Model(), copy.deepcopy(alone)]
    spread_batch = globals()[kind](models[1])
    parts = 2 if kind == "by_stage" else 1
    graphs = [Step(each, optim.SGD(grouped(each), 0.1, 0.9), parts) for each in models]
    with warnings.catch_warnings():
        warnings.simplefilter("error", refflow.graph.EagerWarning)
        for _ in range(8):
            alike(*graphs, spread_batch)
    assert "in0" in repr(graphs[1])
    assert_same_state(models[1], alone)


@on_ranks
def test_a_compiled_function_tells_sbps_apart_and_has_gradients():
    compiled = refflow.compile(lambda x: (x @ x.t()).tanh().sum(1), fullgraph=True)
    for sbp in (broadcast, partial_sum, split(1)) * 4:
        plain = refflow.randn(3, 3, requires_grad=True)
        found, expected = compiled(x := spread(plain, sbp)), (plain @ plain.t()).tanh().sum(1)
        refflow.autograd.backward([found.sum(), expected.sum()])
        assert_close([whole(found), whole(x.grad)], [expected, plain.grad])
    assert compiled.graphs


@on_ranks
def test_a_compiled_function_runs_its_collectives():
    @refflow.compile(fullgraph=True)
    def total(x):
        dist.all_reduce(y := x.square())
        dist.broadcast(z := y + x, 1)
        return z

    rank, size = place()
    for rows in refflow.randn(5, size, 3):
        assert_close(total(rows[rank].clone()), rows.square().sum(0) + rows[1])
    assert total.graphs


@each_kind
@on_ranks
def test_a_checkpoint_through_one_rank_is_ordinary_and_resumes_training(kind):
    def trained(model, optimizer, spread_batch):
        refflow.manual_seed(1)
        model(*spread_batch(*batch())).backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3}

    def start(spread_out):
        refflow.manual_seed(0)
        spread_batch = spread_out(model := Model())
        return model, optim.Adam(model.parameters(), eps=1e-3), spread_batch

    alone, first, second = start(lambda _: lambda *x: x), *[start(globals()[kind]) for _ in "12"]
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        path = Path(folder[0], "checkpoint.pt")
        refflow.save(trained(*first), path, global_dst_rank=1)
        assert_close(refflow.load(path)["model"].values(), trained(*alone)["model"].values())
        with pytest.raises(RuntimeError, match=r"up.weight is local.*global_src_rank"):
            second[0].load_state_dict(refflow.load(path)["model"])
        with pytest.raises(FileNotFoundError):
            refflow.load(path.with_name("absent.pt"), global_src_rank=0)
        with pytest.raises(RuntimeError, match="global_dst_rank"):
            refflow.save(first[0].state_dict(), path)
        state = refflow.load(path if place()[0] == 0 else None, global_src_rank=0)
        dist.barrier()  # rank 0 is about to remove the folder
    assert state["epoch"] == 3
    second[0].load_state_dict(state["model"])
    second[1].load_state_dict(state["optimizer"])
    trained(*alone), trained(*second)
    assert_same_state(second[0], alone[0])


@on_ranks
def test_a_partial_parameter_cannot_be_stepped():
    (x := spread(refflow.ones(2).requires_grad_(), partial_sum)).sum().backward()
    with pytest.raises(RuntimeError, match="partial_sum"):
        optim.SGD([x]).step()


@on_ranks
def test_layers_that_make_tensors_of_their_own_work():
    x = refflow.randn(5, 3, 4, requires_grad=True)
    for layer in [
        nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True),
        nn.LSTM(4, 2, 2, batch_first=True),
        nn.utils.spectral_norm(nn.Linear(4, 2)),
        nn.SyncBatchNorm(3, process_group=dist.new_subgroups(1)[0]),
        nn.InstanceNorm1d(3, track_running_stats=True),
        nn.GroupNorm(1, 3),
    ]:
        if hasattr(layer, "weight_orig"):
            layer.weight = layer.weight.detach()
        shard(twin := copy.deepcopy(layer))
        found, expected = (
            y[0] if isinstance(y, tuple) else y for y in (twin(spread(x, split(0))), layer(x))
        )
        refflow.autograd.backward([found.sin().sum(), expected.sin().sum()])
        assert_close(whole(found), expected)
        assert_close(
            [whole(p.grad) for p in twin.parameters()], [p.grad for p in layer.parameters()]
        )
        assert_same_state(twin, layer)


@pytest.mark.parametrize("ranks", [None, [1, 0], [1]])
@pytest.mark.parametrize("count", [2, 3])
@on_ranks
def test_partial_fc_has_the_loss_and_gradients_of_one_process_on_its_sample(ranks):
    weight, x = (refflow.randn(rows, 3, requires_grad=True) for rows in (20, 5))
    labels = refflow.tensor([19, 2, 2, 9, 0])
    own_weight, own_x = spread(weight, split(0), ranks), spread(x, broadcast, ranks)
    sampler = nn.DistributedPariticalFCSample(12)
    mapped, sampled, rows = sampler(own_weight, spread(labels, broadcast, ranks))
    assert (mapped.sbp, sampled.sbp, rows.sbp) == ((broadcast,), (split(0),), (split(0),))
    classes, places = whole(sampled), whole(mapped)
    assert len(classes.unique()) == 12 and classes[places].tolist() == labels.tolist()
    own, held = sampled.to_local().tolist(), spread(refflow.arange(20), split(0), ranks)
    named = sorted(set(held.to_local().tolist()) & set(labels.tolist()))
    assert own[: len(named)] == named and set(own) <= set(held.to_local().tolist())

    loss = F.cross_entropy(own_x @ rows.t(), mapped)
    expected = F.cross_entropy(x @ weight[classes].t(), places)
    refflow.autograd.backward([loss, expected])
    assert_close(map(whole, [loss, own_weight.grad, own_x.grad]), [expected, weight.grad, x.grad])


@on_ranks
def test_partial_fc_says_on_every_rank_why_it_cannot_sample():
    weight = spread(refflow.ones(12, 2), split(0))
    for labels, number, message in [
        ([0], 5, "cannot share num_sample=5"),
        ([0, 1, 2, 3], 6, "label names 4"),
        ([0], 18, "of the classes 0 to"),
        ([12], 6, "label 12"),
    ]:
        with pytest.raises((ValueError, IndexError), match=message):
            labels = spread(refflow.tensor(labels), broadcast)
            refflow.distributed_partial_fc_sample(weight, labels, number)


def test_partial_fc_takes_local_tensors_too():
    weight, labels = refflow.randn(9, 2), refflow.tensor([7, 1, 7], dtype=refflow.int32)
    mapped, sampled, rows = refflow.distributed_partial_fc_sample(weight, labels, 9)
    assert mapped.tolist() == [1, 0, 1] and sorted(sampled.tolist()) == [*range(9)]
    assert rows.equal(weight[sampled])
