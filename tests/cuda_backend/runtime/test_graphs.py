"""Replays as CUDA Graphs, and the memory that a recording depends on."""

from collections import Counter

import pytest
from replays import assert_replays

import refflow
from refflow import nn
from refflow._cuda.runtime import memory
from refflow.testing import assert_close

ROUNDING = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(params=[True, False], ids=["caching", "not caching"])
def calls(request, gpu, monkeypatch):
    """Counts the calls of the driver."""
    counts, call = Counter(), gpu.call
    monkeypatch.setattr(memory, "caching", request.param)
    monkeypatch.setattr(gpu, "call", lambda name, *rest: counts.update([name]) or call(name, *rest))
    yield counts
    refflow.cuda.empty_cache()


def scanned(x, y):
    return ((x.cumsum(0) * y).cumsum(0) + 1).sum(0)


def test_a_warm_replay_is_one_launch(device, calls, traffic):
    compiled, (x, y) = refflow.compile(scanned), refflow.randn(2, 8, 4).to(device)
    for _ in range(8):
        compiled(x, y)
    calls.clear(), traffic.clear()
    result = compiled(x, y)
    assert (calls["cuGraphLaunch"], calls["cuStreamBeginCapture"], traffic["launches"]) == (1, 0, 0)
    assert_close(result, scanned(x, y), **ROUNDING)


def test_inputs_that_move_and_results_that_are_kept_stay_right(device, calls):
    compiled = refflow.compile(scanned)
    inputs = [(refflow.randn(8, 4).to(device), refflow.randn(()).to(device)) for _ in range(9)]
    results = [compiled(*each) for each in inputs]
    assert calls["cuGraphLaunch"] == 6 and calls["cuStreamBeginCapture"] == 2
    assert_close(results, [scanned(*each) for each in inputs], **ROUNDING)


def test_a_training_step_follows_its_rate_and_the_hosts_writes(device, calls):
    def make(wrap):
        model = nn.Linear(4, 4).to(device)
        optimizer = refflow.optim.Adam(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x).tanh().sum().backward()
            optimizer.step()

        def call(number):
            optimizer.param_groups[0]["lr"] *= 0.8
            model.bias.data.copy_(refflow.randn(4)) if number == 7 else None
            step(refflow.randn(8, 4).to(device))
            return [model.weight.cpu(), model.weight.grad.cpu(), model.bias.cpu()]

        return call

    assert_replays(make, 10, **ROUNDING)
    assert calls["cuGraphLaunch"]


def test_scratch_memory_belongs_to_the_recording(device, calls):
    def long_sums(x):
        return x.sum() + x.amax() + x.cumsum(0)[-1]

    compiled, x = refflow.compile(long_sums), refflow.ones(1 << 16).to(device)
    for _ in range(6):
        refflow.cuda.empty_cache()
        others = [refflow.zeros(16, device=device) for _ in range(4)]
        assert compiled(x).item() == (1 << 17) + 1
        assert not any(each.any() for each in others)
    assert calls["cuGraphLaunch"]


def test_a_bad_index_is_reported_after_a_graph_launch(gpu, calls):
    compiled = refflow.compile(lambda x, at: x[at].cumsum(0).sum(0))
    x, at = refflow.ones(4, 4, device="cuda"), refflow.tensor([1, 2], device="cuda")
    for _ in range(6):
        compiled(x, at).tolist()
    at += 7
    calls.clear()
    with pytest.raises(IndexError, match="out of"):
        compiled(x, at).tolist()
    assert calls["cuGraphLaunch"] == 1


def test_a_tensor_that_numpy_shares_is_read_and_written(cuda_backend, calls):
    compiled, x = refflow.compile(lambda x, y: y.add_(scanned(x, x))), refflow.ones(2, 4)
    shared, y = x.numpy(), refflow.zeros(4)
    for _ in range(6):
        shared += 1
        before = y.clone()
        assert_close(compiled(x, y), before + scanned(x, x), **ROUNDING)
    assert calls["cuGraphLaunch"]
    totals, expected = y.numpy(), y + scanned(x, x)
    compiled(x, y)
    assert_close(refflow.tensor(totals), expected, **ROUNDING)
