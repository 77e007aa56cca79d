"""Seeded programs of views, writes, layers and draws, which no pass was written with in mind."""

import os
import random

import pytest
from replays import assert_replays

import refflow
from refflow import nn
from refflow.nn import functional as F

PROGRAMS = int(os.environ.get("REFFLOW_PROGRAMS", 60))
SIDE = 4  # of every dim, so that any two tensors fit together

PURE = [
    lambda a, b, m: a + b,
    lambda a, b, m: a * b.sigmoid(),
    lambda a, b, m: a.tanh() - 0.5,
    lambda a, b, m: a.relu(),
    lambda a, b, m: F.hardtanh(a),
    lambda a, b, m: refflow.where(a > 0, a, a * b.cos()),
    lambda a, b, m: a - b.mean(2, keepdim=True),
    lambda a, b, m: a.softmax(1),
    lambda a, b, m: a @ b.tanh() / 4,
    lambda a, b, m: a.transpose(1, 3),
    lambda a, b, m: a.contiguous(),
    lambda a, b, m: a.clone(),
    lambda a, b, m: refflow.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b, m: F.dropout(a, 0.25),
    lambda a, b, m: F.max_pool2d(a, 3, 1, 1),
    lambda a, b, m: refflow.ones(SIDE, SIDE, SIDE, SIDE).tril(),
    lambda a, b, m: m["conv"].weight.sum((2, 3)).sin() * a,
    lambda a, b, m: m["conv"](a),
    lambda a, b, m: m["norm"](m["conv"](a)),
    lambda a, b, m: m["conv"](a) + b,
    lambda a, b, m: m["linear"](a).relu(),
]
WRITING = [
    lambda a, b, m: a.add_(b.sin()),
    lambda a, b, m: a.relu_(),
    lambda a, b, m: a.mul_(0.5),
    lambda a, b, m: (a[1].copy_(b[2].cos()), a)[1],
    lambda a, b, m: (a[..., ::2].zero_(), a)[1],
    lambda a, b, m: (m["norm"].running_mean.add_(b.mean((0, 2, 3)) / 9), a)[1],
]


def program(seed, mode):
    choose = random.Random(seed)
    kinds = PURE + WRITING * (mode == "writes")
    steps = [
        (choose.choice(kinds), choose.choice([-1, -1, at]), choose.randrange(at + 2))
        for at in range(choose.randrange(3, 16))
    ]
    returned = [-1, choose.randrange(len(steps) + 2)]

    def make(wrap):
        modules = nn.ModuleDict(
            {
                "conv": nn.Conv2d(SIDE, SIDE, 3, padding=1),
                "norm": nn.BatchNorm2d(SIDE).train(mode == "trains"),
                "linear": nn.Linear(SIDE, SIDE),
            }
        )
        optimizer = refflow.optim.SGD(modules.parameters(), 0.01)

        @wrap
        def run(*values):
            values = list(values)
            for step, first, second in steps:
                values.append(step(values[first], values[second], modules))
            if mode == "trains":
                (values[-1] * values[0]).mean().backward()
                optimizer.step(), optimizer.zero_grad()
            return [values[at].detach() if mode == "trains" else values[at] for at in returned]

        def call(number):
            inputs = [refflow.randn([SIDE] * 4, requires_grad=mode != "writes") for _ in range(2)]
            with refflow.set_grad_enabled(mode != "writes"):
                results = run(*inputs)
            if mode == "differentiates":
                (results[0] * inputs[0] + results[1]).mean().backward()
            grads = [x.grad for x in [*inputs, *modules.parameters()]]
            return results, inputs, grads, modules.state_dict()

        return call

    return make


@pytest.mark.parametrize("mode", ["writes", "differentiates", "trains"])
def test_on_the_c_kernels(mode):
    for seed in range(PROGRAMS):
        print(seed)
        assert_replays(program(seed, mode), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mode", ["writes", "differentiates", "trains"])
def test_on_the_gpu(cuda, mode):
    for seed in range(max(PROGRAMS // 30, 1)):
        print(seed)
        assert_replays(program(seed, mode), 8, rtol=1e-4, atol=1e-4)
