"""What hooks on tensors, on nodes and on saved tensors are given."""

import importlib

import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


@as_in_torch
def test_a_prehook_can_replace_the_gradient_of_every_output_of_var_mean(lib):
    x = counting(lib, 2, grad=True)
    var, mean = lib.var_mean(x)
    mean.grad_fn.register_prehook(lambda grads: tuple(grad * 0 for grad in grads))
    (var + mean).backward()
    return x.grad


@pytest.mark.parametrize("through", ["backward", "grad"])
@as_in_torch
def test_the_hooks_of_the_node_at_which_a_pass_stops_run_only_in_backward(lib, through):
    y, calls = counting(lib, 1, grad=True) * 2, []
    y.grad_fn.register_prehook(lambda grads: calls.append("before"))
    y.grad_fn.register_hook(lambda inputs, outputs: calls.append("after"))
    getattr(lib.autograd, through)(y * 3, inputs=[y])
    return calls


@as_in_torch
def test_a_hook_on_an_unused_output_is_given_none(lib):
    (used, unused), calls = counting(lib, 2, grad=True).unbind(), []
    unused.register_hook(calls.append)
    used.backward()
    return calls


@pytest.mark.parametrize("number", [1e5, 3])
@as_in_torch
def test_python_numbers_do_not_reach_saved_tensor_hooks(lib, number):
    x, packed = counting(lib, 2, grad=True), []
    with lib.autograd.graph.saved_tensors_hooks(lambda t: packed.append(t) or t, lambda t: t):
        for step in range(8):  # so many different numbers that none can be a constant of the op
            y = x * (number + step) / 2
    y.sum().backward()
    return x.grad, len(packed)


def test_a_mask_that_a_composite_saves_survives_hooks_that_cast():
    x = refflow.tensor([0.25, 2.0], requires_grad=True)
    with refflow.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t.float()):
        y = refflow.nn.functional.hardshrink(x)
    y.sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_a_pack_hook_may_not_write_to_its_input():
    def code(lib):
        with lib.autograd.graph.saved_tensors_hooks(lambda t: t.add_(5), lambda t: t):
            counting(lib, 2, grad=True).exp()

    assert_both_raise(code)


@pytest.mark.parametrize("checkpointed", [False, True])
@as_in_torch
def test_a_function_gets_back_the_very_tensor_that_it_saved(lib, checkpointed):
    checkpoint = importlib.import_module(f"{lib.__name__}.utils.checkpoint").checkpoint
    mask, seen = lib.ones(()), []

    class Masked(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x, mask):
            ctx.save_for_backward(mask)
            return x * mask

        @staticmethod
        def backward(ctx, grad):
            seen.append(ctx.saved_tensors[0] is mask)
            return grad, None

    x = counting(lib, 1, grad=True)
    y = checkpoint(Masked.apply, x, mask, use_reentrant=False) if checkpointed else None
    (Masked.apply(x, mask) if y is None else y).backward()
    return seen


@as_in_torch
def test_a_function_that_returns_one_tensor_twice_keeps_it_one(lib):
    class Twice(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return (x + 1,) * 2

        @staticmethod
        def backward(ctx, first, second):
            return first + second

    x = counting(lib, 1, grad=True)
    first, second = Twice.apply(x)
    (first * 2 + second).backward()
    return first is second, x.grad


def test_grad_through_a_reentrant_checkpoint_raises_and_leaves_parameters_alone():
    x, weight = (counting(refflow, 2, grad=True) for _ in range(2))
    y = refflow.utils.checkpoint.checkpoint(lambda t: t * weight, x, use_reentrant=True)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        refflow.autograd.grad(y.sum(), x)
    assert weight.grad is None


@as_in_torch
def test_a_custom_function_that_is_sent_no_gradient_gets_zeros(lib):
    class Blocks(lib.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: None)

    class Shifts(Blocks):
        backward = staticmethod(lambda ctx, grad: grad + 1)

    x, y = lib.ones(2, requires_grad=True), lib.ones(2, requires_grad=True)
    Blocks.apply(Shifts.apply(x).exp() * y.sin()).sum().backward()
    return x.grad, y.grad is None


@pytest.mark.parametrize("reshape", [lambda x: x.t_(), lambda x: x.unsqueeze_(0)])
def test_a_view_keeps_its_hooks_when_it_is_reshaped_in_place(reshape):
    x, seen = refflow.ones(2, 3, 4, requires_grad=True), []
    view = (x * 1)[:, -1]
    view.register_hook(lambda grad: seen.append(grad.shape) or 2 * grad)
    reshape(view).sum().backward()
    assert seen == [(2, 4)] and x.grad.sum() == 16
