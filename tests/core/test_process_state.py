"""Threads, forks and interrupts leave the library's state as it should be."""

import contextlib
import os
import signal
import sys
import threading

import pytest

import refflow
from refflow import _compiled


def in_threads(work, count, meanwhile=lambda: None):
    threads = [threading.Thread(target=work) for _ in range(count)]
    for thread in threads:
        thread.start()
    while any(thread.is_alive() for thread in threads):
        meanwhile()
        threads[0].join(0.001)


def seen_by_another_thread():
    seen = []
    in_threads(lambda: seen.append(refflow.get_backend()), 1)
    return seen[0]


def test_backward_in_several_threads_loses_no_gradient():
    weight = refflow.zeros(200_000, requires_grad=True)

    def work():
        for _ in range(50):
            (weight * 1).sum().backward()

    in_threads(work, 4)
    assert weight.grad.min().item() == 200


def test_backward_passes_nest_deeply_and_keep_the_settings_of_the_thread():
    backends = set()

    class Nest(refflow.autograd.Function):
        @staticmethod
        def forward(ctx, x, depth):
            ctx.depth = depth
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            backends.add(refflow.get_backend())
            x = refflow.ones((), requires_grad=True)
            if not ctx.depth:
                return grad, None
            with refflow.enable_grad():
                Nest.apply(x, ctx.depth - 1).backward()
            return grad + x.grad, None

    x = refflow.ones((), requires_grad=True)
    with refflow.set_backend("reference"):
        Nest.apply(x, 500).backward()
    assert (x.grad.item(), backends) == (501, {"reference"})


def test_a_backend_for_a_block_never_reaches_another_thread():
    usual = refflow.get_backend()
    choice = refflow.set_backend("reference")
    assert seen_by_another_thread() == usual
    with choice:
        assert (refflow.get_backend(), seen_by_another_thread()) == ("reference", usual)
    del choice
    assert refflow.get_backend() == seen_by_another_thread() == usual


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_plain_choice_of_backend_reaches_every_thread(is_kept):
    usual = refflow.get_backend()
    try:
        kept = [refflow.set_backend("reference")][:is_kept]
        if kept:
            refflow.ones(1)
        assert seen_by_another_thread() == "reference"
    finally:
        refflow.set_backend(usual)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("backend", ["reference", "fast"])
def test_a_child_that_is_forked_during_a_draw_can_draw(backend):
    def draw():
        with refflow.set_backend(backend):
            for _ in range(30):
                refflow.rand(500_000)

    statuses = []

    def fork():
        if not (child := os.fork()):
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # ends a child that hangs
            os._exit(refflow.rand(3).numel() - 3)
        statuses.append(os.waitpid(child, 0)[1])

    in_threads(draw, 1, meanwhile=fork)
    assert set(statuses) == {0}


def forward_and_backward(size):
    x = refflow.ones(size, requires_grad=True)
    with refflow.no_grad():
        x.add_(1)
    (x.relu() * x).sum().backward()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_after_any_call_leaves_ops_and_grad_mode_working():
    """Python runs signal handlers when a call into C returns, so each such point is tried."""

    def is_interrupted(point):
        remaining = point

        def interrupt(frame, event, argument):
            nonlocal remaining
            remaining -= event == "c_return"
            if remaining < 0:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                forward_and_backward(point + 2)
            finally:
                sys.setprofile(None)
        return remaining < 0

    point = 0
    while is_interrupted(point):
        assert refflow.is_grad_enabled(), point
        assert (refflow.ones(2) + 1).tolist() == [2, 2], point
        point += 1 + point // 100
    assert point > (2 if _compiled.is_in_use() else 10)  # Compiled code has few such points.
