"""Fusion in training steps and in 16 bits. On the CPU, chains give exactly eager's bits."""

import os
import random

import pytest
from replays import assert_replays, graph_of, names

import refflow
from refflow import nn
from refflow.nn import functional as F

PROGRAMS = int(os.environ.get("REFFLOW_PROGRAMS", 60))
DTYPES = [refflow.float32, refflow.bfloat16, refflow.float16]


def step_graph(function, *shapes, dtype):
    """Returns the graph of a function and of its backward pass."""

    def make(wrap):
        @wrap
        def step(*inputs):
            y = function(*inputs)
            return y.detach(), refflow.autograd.grad(y, inputs[0], inputs[-1].detach())

        def call(number):
            return step(*(refflow.randn(each).to(dtype).requires_grad_() for each in shapes))

        return call

    # A GPU may contract a product and a sum, which then round once.
    tolerance = {"rtol": 1e-2, "atol": 1e-2} if refflow.get_backend() == "cuda" else {}
    return assert_replays(make, **tolerance).graphs[-1]


def rotated(x, cos, sin, *unused):
    half = x.shape[-1] // 2
    return x * cos + refflow.cat([-x[..., half:], x[..., :half]], -1) * sin


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rotary_embedding_is_a_chain_for_each_half_in_each_pass(kernels, dtype):
    shapes = (2, 5, 3, 8), (5, 8), (5, 8), (2, 3, 5, 8)
    graph = step_graph(lambda x, *rest: rotated(x.transpose(1, 2), *rest), *shapes, dtype=dtype)
    assert names(graph.nodes) == ["chain"] * 4


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_bias_activation_dropout_and_residual_are_fused_in_both_passes(dtype):
    def block(x, bias, residual):
        return residual + F.dropout(F.gelu(x + bias), 0.25)

    graph = step_graph(block, (7, 300), (300,), (7, 300), dtype=dtype)
    assert names(graph.nodes) == ["chain", "chain"]


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_on_a_gpu_batch_norm_is_fused_with_its_residual_and_activation(cuda, dtype):
    weight, bias = refflow.randn(2, 5).to(dtype)

    def block(x, residual):
        return (F.batch_norm(x, None, None, weight, bias, training=True) + residual).relu()

    graph = step_graph(block, (3, 5, 5, 5), (3, 5, 5, 5), dtype=dtype)
    assert names(graph.nodes) == [
        *("batch_statistics", "chain", "relu_backward", "batch_norm_backward")
    ]


def test_on_a_gpu_a_gate_is_computed_again_and_not_stored(cuda):
    def gated(x, y, unused):
        return F.silu(y) * x

    assert names(step_graph(gated, *[(7, 30)] * 3, dtype=refflow.float32).nodes) == ["chain"] * 2


def test_an_rms_norm_that_is_written_out_is_one_kernel():
    weight = refflow.randn(40)

    def norm(x):
        return weight * (x * refflow.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))

    assert names(graph_of(norm, (3, 40), rtol=1e-5, atol=0).nodes) == ["rms_norm"]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_optimizer_that_is_written_out_writes_each_tensor_once(dtype):
    def make(wrap):
        p, mean, square = (refflow.rand(9, 40).to(dtype) for _ in range(3))

        @wrap
        def step(grad):
            mean.mul_(0.9).add_(grad, alpha=0.1)
            square.mul_(0.99).addcmul_(grad, grad, value=0.01)
            p.mul_(0.999).addcdiv_(mean, square.sqrt().add_(1e-3), value=-0.1)

        return lambda number: (step(refflow.randn(9, 40).to(dtype)), p, mean, square)

    assert names(assert_replays(make).graphs[-1].nodes) == ["chain"] * 3


def test_a_repeated_cast_is_made_once():
    layers = nn.Linear(8, 8), nn.Linear(8, 8)

    @refflow.autocast("cpu", refflow.bfloat16)
    def both(x):
        return [layer(x) for layer in layers]

    assert names(graph_of(both, (3, 8)).nodes).count("copy") == 1


def random_op(choose, seen):
    """Applies an elementwise op, a view, a join or a write to tensors that were computed before."""
    x = choose.choice(seen[-3:])
    y = choose.choice([each for each in seen if each.shape == x.shape])
    dim, other = choose.randrange(x.ndim), choose.randrange(x.ndim)
    cut = choose.randrange(x.shape[dim])
    head, tail = x.narrow(dim, 0, cut + 1), x.narrow(dim, cut, x.shape[dim] - cut)
    return choose.choice(
        [
            lambda: x * y,
            lambda: x - y.narrow(dim, 0, 1),
            lambda: (x / 3 + 1).tanh(),
            lambda: refflow.where(x > y, x, 0.5),
            lambda: x.to(choose.choice([*DTYPES, refflow.float64])),
            lambda: x.transpose(dim, other),
            lambda: x.contiguous(),
            lambda: x.flatten(min(dim, other), max(dim, other)),
            lambda: x.unflatten(dim, (2, -1)) if x.shape[dim] % 2 == 0 else x.unsqueeze(dim),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]) + 1,
            lambda: x[(slice(None),) * dim + (slice(cut, None, 2),)],
            lambda: refflow.cat([-tail, head], dim),
            lambda: refflow.stack([x, y * 2], dim),
            lambda: x if x.requires_grad else x.mul_(0.75).add_(y.clone()),
            lambda: x if x.requires_grad else (tail.sub_(0.25), x)[1],
        ]
    )()


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_random_views_casts_and_joins_give_eager_bits(seed):
    def program(x):
        choose, seen = random.Random(seed), [x]
        for _ in range(12):
            seen.append(random_op(choose, seen))
        total = seen[-1].sum() + choose.choice(seen).sum()
        return seen[-1].detach(), refflow.autograd.grad(total, x) if x.requires_grad else x

    def make(wrap):
        wrapped, dtype = wrap(program), DTYPES[seed % 3]
        return lambda number: wrapped(refflow.randn(3, 4, 6).to(dtype).requires_grad_(seed % 2 > 0))

    assert_replays(make)
