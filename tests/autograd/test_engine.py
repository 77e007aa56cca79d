import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


def leaf(lib, *shape):
    return counting(lib, *shape, grad=True)


def test_a_chain_of_100000_ops_differentiates_and_is_freed():
    assert sys.getrecursionlimit() < 100_000
    x = leaf(refflow, 1)
    for differentiate in (True, False):  # the second graph is freed with its saved tensors
        y = x * 1
        oldest = weakref.ref(y.grad_fn)
        for _ in range(50_000):
            y = y.relu() + x
        if differentiate:
            y.backward()
        del y
        assert oldest() is None
    assert x.grad.item() == 50_001


def test_graphs_leave_no_reference_cycles():
    def work():
        x = leaf(refflow, 3)
        y = (x * 2).exp()
        z = y.clone()
        z[1:].mul_(y[1:]).sigmoid_()
        z.add_(z * x).register_hook(lambda grad: grad)
        z.retain_grad()
        return [weakref.ref(each) for each in (x, y, z, y.grad_fn, z.grad_fn)]

    gc.disable()
    try:
        assert [alive() for alive in work()] == [None] * 5
    finally:
        gc.enable()


def test_saved_tensors_are_freed_by_the_pass():
    x = leaf(refflow, 3)
    factor = leaf(refflow, 3)
    y, saved = (x * factor).sum(), weakref.ref(factor)
    del factor
    assert saved() is not None
    y.backward()
    assert saved() is None


@as_in_torch
def test_gradients_accumulate_and_undo_broadcasting_and_promotion(lib):
    a, b = leaf(lib, 2, 1), counting(lib, 3, dtype="float32", grad=True)
    for _ in range(2):
        (a * b + a).sum().backward()
    return a.grad, b.grad


@as_in_torch
def test_a_gradient_has_memory_of_its_own_and_the_strides_of_its_leaf(lib):
    a, b, c = leaf(lib, 2, 3), leaf(lib, 2, 3), counting(lib, 3, 2).t().requires_grad_()
    seed = counting(lib, 2, 3)
    ((a + b + c) * 1).backward(seed)
    (a + b).backward(seed)
    a.grad.mul_(3)
    return a.grad, b.grad, c.grad.stride(), seed


@as_in_torch
def test_grad_returns_only_what_was_asked_for(lib):
    a, b, unused = leaf(lib, 2), leaf(lib, 2), leaf(lib, 2)
    middle = a * b
    total = (middle * middle).sum()
    some = lib.autograd.grad(total, [middle, a, unused], retain_graph=True, allow_unused=True)
    zeros = lib.autograd.grad(total, unused, retain_graph=True, materialize_grads=True)
    total.backward(inputs=[b, middle])
    return some, zeros, a.grad, b.grad, middle.grad


@as_in_torch
def test_create_graph_gives_derivatives_of_any_order(lib):
    x = leaf(lib, 3)
    y, orders = x.clone(), []
    y[1:] *= x[:-1] ** 3
    for _ in range(3):
        (y,) = lib.autograd.grad(y.sum(), x, create_graph=True)
        orders.append(y)
    (x * x).sum().backward(create_graph=True)
    return orders, x.grad


@as_in_torch
def test_hooks_see_and_replace_gradients_in_order(lib):
    x, calls = leaf(lib, 2), []
    y = x * 3
    y.register_hook(lambda grad: grad * 2)
    y.register_hook(lambda grad: calls.append(grad.clone()))
    y.register_hook(lambda grad: grad * 100).remove()
    y.retain_grad()
    y.grad_fn.register_prehook(lambda grads: (grads[0] + 1,))
    y.grad_fn.register_hook(lambda inputs, outputs: calls.append([inputs[0], outputs]))
    x.register_hook(lambda grad: grad + 0.5)
    x.register_post_accumulate_grad_hook(lambda done: calls.append(done.grad.clone()))
    y.mul_(5)
    y.sum().backward()
    return calls, x.grad, y.grad


@as_in_torch
def test_grad_modes_nest_decorate_and_belong_to_a_thread(lib):
    def probe():
        return lib.is_grad_enabled(), (leaf(lib, 1) * 2).requires_grad

    def generate():
        yield probe()
        yield probe()

    seen = [lib.no_grad(probe)(), lib.no_grad()(probe)(), lib.set_grad_enabled(False)(probe)()]
    seen += [(inside, probe()) for inside in lib.no_grad()(generate)()]
    with lib.no_grad(), ThreadPoolExecutor(1) as pool:
        seen += [lib.enable_grad()(probe)(), pool.submit(probe).result()]
    with lib.inference_mode():
        seen += [probe(), lib.is_inference_mode_enabled()]
    with lib.set_grad_enabled(False):
        seen.append(probe())
    return seen, probe()


def test_an_overwritten_tensor_is_reported_with_its_node_and_versions():
    y = leaf(refflow, 3).exp()
    y[0] = 0
    with pytest.raises(RuntimeError, match=r"ExpBackward0.*modified by an inplace.*1.*0"):
        y.sum().backward()


@as_in_torch
def test_a_write_is_noticed_only_if_a_needed_gradient_saved_that_tensor(lib):
    x, constant = leaf(lib, 2), counting(lib, 2)
    y = x * 1
    total = (y * constant).sum()
    y.add_(1)
    constant.data.mul_(2)
    total.backward()
    return x.grad


def twice(lib):
    total = leaf(lib, 2).exp().sum()
    total.backward()
    total.backward()


def hooked(lib, hook):
    x = leaf(lib, 2)
    x.register_hook(hook)
    x.sum().backward()


@pytest.mark.parametrize(
    "code",
    [
        twice,
        lambda lib: hooked(lib, lambda grad: grad[:1]),
        lambda lib: hooked(lib, lambda grad: grad.float()),
        lambda lib: counting(lib, 1).backward(),
        lambda lib: leaf(lib, 2).backward(),
        lambda lib: (leaf(lib, 1) * 1j).backward(),
        lambda lib: leaf(lib, 2).backward(counting(lib, 3)),
        lambda lib: lib.autograd.grad(leaf(lib, 1) * 2, leaf(lib, 1)),
        lambda lib: lib.autograd.grad(leaf(lib, 1) * 2, counting(lib, 1)),
        lambda lib: leaf(lib, 2).add_(1),
        lambda lib: leaf(lib, 2)[0].zero_(),
        lambda lib: leaf(lib, 2, 2).t_(),
        lambda lib: (leaf(lib, 2) * 2).requires_grad_(False),
        lambda lib: counting(lib, 2).register_hook(print),
        lambda lib: setattr(leaf(lib, 2), "grad", counting(lib, 3)),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(code)
