"""What ends a segment, what is cached, and where errors are raised."""

import copy
import gc
import io
import os
import pickle

import pytest
from replays import assert_agrees, assert_replays, names

import refflow
from refflow import graph, nn
from refflow.core.dispatch.queues import current_queue
from refflow.graph import CaptureError
from refflow.graph.lazy import cost_model, queue
from refflow.graph.runtime.cache import cache
from refflow.nn import functional as F
from refflow.testing import assert_close
from refflow.utils.checkpoint import checkpoint


def saved_and_loaded(y):
    file = io.BytesIO()
    refflow.save(y, file)
    return refflow.load(io.BytesIO(file.getvalue()))


LOOKS = {
    "item": lambda y: y * y[0].item(),
    "tolist": lambda y: refflow.tensor(y.tolist()),
    "repr": lambda y: y + len(repr(y)),
    "numpy": lambda y: refflow.from_numpy(y.numpy() + 1),
    "dlpack": lambda y: refflow.from_dlpack(y.__dlpack__()) + 1,
    "deepcopy": copy.deepcopy,
    "pickle": lambda y: pickle.loads(pickle.dumps(y)),
    "save": saved_and_loaded,
    "resize": lambda y: y.resize_(9)[:4],
    "share": lambda y: y.share_memory_(),
    "address": lambda y: y * (y.data_ptr() > 0),
    "collate": lambda y: refflow.utils.data.default_collate([y, y]),
    "mask": lambda y: y[y > 0],
    "unique": lambda y: y.round().unique(),
    "sort": lambda y: y.sort().values,
}


@pytest.mark.parametrize("look", LOOKS)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_whatever_needs_queued_values_finds_them(look, is_in_place):
    def make(wrap):
        function = wrap(lambda x: LOOKS[look](x.mul_(2) if is_in_place else x * 2) * 3)
        return lambda number: function(refflow.randn(4))

    assert_agrees(make)


FAILURES = {
    "cholesky": lambda x, bad: refflow.linalg.cholesky(refflow.eye(3) * (1 - 2 * bad) + x * 0),
    "inverse": lambda x, bad: (refflow.eye(3) * (1 - bad) + x * 0).inverse(),
    "solve": lambda x, bad: refflow.linalg.solve(refflow.eye(3) * (1 - bad) + x * 0, x),
    "lu": lambda x, bad: refflow.linalg.lu_factor(refflow.eye(3) * (1 - bad) + x * 0)[0],
    "eigvals": lambda x, bad: refflow.linalg.eigvals(x / (1 - bad)).abs(),
    "given index": lambda x, bad: (x * 2)[refflow.tensor([0, -3 - bad])],
    "computed index": lambda x, bad: x[(x[0] * 0).long() + 3 * bad],
    "gather": lambda x, bad: (x * 2).gather(0, refflow.tensor([[-bad]])),
    "write": lambda x, bad: (x * 2).index_put_((refflow.tensor([3 * bad]),), x[0]),
    "class": lambda x, bad: F.cross_entropy(x * 2, refflow.tensor([-100, 2 + bad, 0])),
    "many classes": lambda x, bad: F.one_hot(refflow.full((999,), 2 + bad), 3) * x[0],
    "division": lambda x, bad: x.long() // ((x * 0).long() + 1 - bad),
}


@pytest.mark.parametrize("failure", FAILURES)
def test_an_op_that_fails_on_its_values_raises_at_its_line(failure):
    def make(wrap):
        @wrap
        def function(x, bad):
            x += refflow.rand(1)
            try:
                return FAILURES[failure](x, bad) + 1
            except (RuntimeError, IndexError) as error:
                return x + 2, str(error) == expected

        return lambda number: function(refflow.randn(3, 3), int(number in (6, 8)))

    with pytest.raises((RuntimeError, IndexError)) as caught:
        FAILURES[failure](refflow.ones(3, 3), 1)
    expected = str(caught.value)
    assert_agrees(make, 10)


def test_writes_before_an_error_are_made():
    @refflow.compile
    def function(x):
        x += 1
        raise KeyError

    x = refflow.zeros(1)
    for _ in range(5):
        with pytest.raises(KeyError):
            function(x)
    assert x.item() == 5


def test_a_training_step_with_indices_and_draws_is_one_segment():
    def make(wrap):
        model = nn.Sequential(nn.Embedding(5, 4), nn.Dropout(), nn.Linear(4, 5))
        optimizer = refflow.optim.AdamW(model.parameters())

        @wrap
        def step(ids):
            optimizer.zero_grad()
            F.cross_entropy(model(ids[:-1]), ids[1:].clone()).backward()
            optimizer.step()

        return lambda number: (step(refflow.randint(5, (7,))), model.state_dict())

    assert "adam_step" in names(assert_replays(make).graphs[0].nodes)


def test_hooks_and_checkpointing_work_as_they_do_eagerly():
    def make(wrap):
        model, seen = nn.Sequential(nn.Linear(3, 3), nn.Dropout(), nn.Tanh()), []
        model[0].register_full_backward_hook(lambda _, given, grads: seen.append(grads[0].sum()))
        model[0].bias.register_hook(lambda grad: grad / grad.norm().item())

        @wrap
        def step(x):
            checkpoint(model, x.requires_grad_(), use_reentrant=False).square().sum().backward()

        return lambda number: (step(refflow.randn(9, 3)), seen, model[0].bias.grad)

    assert_agrees(make)


def test_results_keep_the_gradient_between_them_and_go_backward_separately():
    layer, other = nn.Linear(2, 2), nn.Linear(2, 1)

    @refflow.compile
    def forward(x):
        features = layer(x)
        return features, (features * 3).sum(), other(x).sum()

    for _ in range(6):
        features, score, unrelated = forward(refflow.ones(2))
        features.retain_grad()
        (score + features.sum()).backward()
        unrelated.backward()
        assert features.grad.tolist() == [4, 4]


def test_a_growing_cache_leaves_a_few_graphs_that_recur():
    layer, keys = nn.Linear(4, 4).requires_grad_(False), [refflow.zeros(1, 4)]

    def decode(x):
        keys[0] = refflow.cat([keys[0], layer(x).tanh()])
        return layer((x @ keys[0].T).softmax(1) @ keys[0]).relu() + 1

    compiled = refflow.compile(decode)
    for x in refflow.randn(40, 1, 4):
        before, found = keys[0], compiled(x)
        keys[0] = before
        assert_close(found, decode(x))
    assert 1 <= len(compiled.graphs) <= 3


def test_slices_of_one_tensor_share_a_graph():
    data, compiled = refflow.randn(20, 3), refflow.compile(lambda x, y: (x - y).exp())
    for at in range(1, 19):
        assert_close(compiled(data[at], data[at - 1]), (data[at] - data[at - 1]).exp())
    assert len(compiled.graphs) == 1


def test_a_long_call_is_cut_into_segments(monkeypatch):
    def count(x):
        for _ in range(10):
            x = x + 1
        return x

    monkeypatch.setattr(queue, "MAX_CALLS", 4)
    compiled = refflow.compile(count, fullgraph=True)
    assert [compiled(refflow.zeros(1)).item() for _ in range(3)] == [10] * 3
    assert max(str(each).count("add") for each in compiled.graphs) == 4


def convolution_at(*batch_sizes):
    model = refflow.compile(nn.Conv2d(32, 32, 3).requires_grad_(False))
    for size in batch_sizes:
        for _ in range(4):
            x = refflow.randn(size, 32, 3, 3)
            assert_close(model(x), model._orig_mod(x), rtol=1e-4, atol=1e-5)
    return model


def test_graphs_for_new_shapes_share_the_packed_weights_and_free_them():
    gc.collect()
    before, weight_bytes = cache.nbytes, 32 * 32 * 9 * 4
    model = convolution_at(1, 2, 3)
    assert len(model.graphs) == 3
    assert weight_bytes < cache.nbytes - before < 2 * weight_bytes
    del model
    gc.collect()
    assert cache.nbytes == before


def test_the_cache_stays_within_its_bytes_and_can_be_reset(monkeypatch):
    monkeypatch.setattr(cache, "capacity", 10_000)
    model = convolution_at(*range(1, 6))
    assert cache.nbytes <= 10_000 and len(model.graphs) == 2
    graph.reset()
    assert cache.nbytes == 0 and not model.graphs


def test_a_disabled_function_runs_at_once():
    @graph.disable
    def inner(x):
        return x.cos()

    compiled = refflow.compile(lambda x: inner(x.sin()).exp())
    for x in refflow.randn(4, 2):
        assert_close(compiled(x), x.sin().cos().exp())
    assert [names(each.nodes) for each in compiled.graphs] == [["sin"], ["exp"]]
    with pytest.raises(CaptureError, match="graph break"):
        refflow.compile(compiled.__wrapped__, fullgraph=True)(x)


def test_fullgraph_allows_a_read_at_the_very_end():
    assert refflow.compile(lambda x: x.sum().item(), fullgraph=True)(refflow.ones(2)) == 2


def test_libraries_are_told_to_avoid_reading_values_only_under_fullgraph():
    answers = [refflow.compile(graph.is_compiling, fullgraph=each)() for each in (False, True)]
    assert answers == [False, True]


def test_the_profiler_sees_each_kernel():
    compiled, x = refflow.compile(lambda x: x.sin().cos()), refflow.ones(2)
    for _ in range(4):
        compiled(x)
    with refflow.profiler.profile() as profile:
        compiled(x)
    assert "cos" in str(profile.key_averages().table())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_finds_the_queued_values():
    @refflow.compile
    def function(x):
        y = x * 2
        if not (child := os.fork()):
            os._exit(int((y + 1).item()))
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert [function(refflow.ones(1)) for _ in range(4)] == [3] * 4


def test_only_calls_that_gain_from_the_queue_keep_it():
    is_queued = {}

    @refflow.compile
    def function(x):
        is_queued.setdefault(len(x), []).append(current_queue() is not None)
        return (x * 2 + 1).relu()

    for _ in range(cost_model.MAX_LOSSES + cost_model.SKIPPED_CALLS + 1):
        for size in (4, 1 << 15):
            assert function(refflow.ones(size)).eq(3).all()
    assert all(is_queued[1 << 15])
    assert is_queued[4].count(False) == cost_model.SKIPPED_CALLS and is_queued[4][-1]
