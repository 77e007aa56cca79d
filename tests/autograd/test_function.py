import pytest
from twins import as_in_torch, assert_both_raise, counting


def function(lib, **methods):
    statics = {name: staticmethod(method) for name, method in methods.items()}
    return type("Custom", (lib.autograd.Function,), statics).apply


def cube(lib, wrap=lambda backward: backward):
    def forward(ctx, x, scale):
        y = scale * x**3
        ctx.save_for_backward(x, y)
        ctx.scale = scale
        return y

    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * 3 * y / x, None

    return function(lib, forward=forward, backward=wrap(backward))


@as_in_torch
def test_a_function_differentiates_twice_through_its_saved_input_and_output(lib):
    x = lib.tensor([1.0, 2.0, 4.0], requires_grad=True)
    y = cube(lib)(x, 2)
    (first,) = lib.autograd.grad(y.sum(), x, create_graph=True)
    return y, y.grad_fn.name(), y.grad_fn.scale, first, lib.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("materialize", [True, False])
@as_in_torch
def test_unused_and_non_differentiable_outputs(lib, materialize):
    seen = []

    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(materialize)
        seen.append((ctx.needs_input_grad, inputs[2]))

    def backward(ctx, *grads):
        seen.append(grads)
        return grads[0], None, None

    def forward(x, y, label="default"):
        return x + y, x * 2, x * 3, x.long(), label

    apply = function(lib, forward=forward, setup_context=setup_context, backward=backward)
    x = counting(lib, 1, grad=True)
    outputs = apply(x, counting(lib, 3))
    outputs[0].sum().backward()
    return outputs, seen, x.grad


@as_in_torch
def test_a_returned_input_keeps_its_own_history(lib):
    x = counting(lib, 2, grad=True)
    y = function(lib, forward=lambda ctx, x: x, backward=lambda ctx, grad: -grad)(x)
    y.sum().backward()
    return y is x, x.is_leaf, x.grad


@as_in_torch
def test_a_dirty_view_passes_its_gradient_to_its_base(lib):
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    x = counting(lib, 4, grad=True)
    base = x * 1
    view = base[1::2]
    same = function(lib, forward=forward, backward=lambda ctx, grad: grad * 2)(view) is view
    (base * base).sum().backward()
    return same, base, x.grad


def overwriting(lib):
    x = counting(lib, 2, grad=True) * 1
    y = cube(lib)(x, 1)
    x.add_(1)
    y.sum().backward()


def differentiating_twice(lib):
    x = counting(lib, 2, grad=True)
    y = cube(lib, lib.autograd.function.once_differentiable)(x, 1)
    lib.autograd.grad((y * y).sum(), x, create_graph=True)[0].sum().backward()


def returning(lib, backward):
    function(lib, forward=lambda ctx, x, n: x * n, backward=backward)(
        counting(lib, 2, grad=True), 2
    ).sum().backward()


@pytest.mark.parametrize(
    "code",
    [
        overwriting,
        differentiating_twice,
        lambda lib: returning(lib, lambda ctx, grad: grad),
        lambda lib: returning(lib, lambda ctx, grad: (grad, grad)),
        lambda lib: returning(lib, lambda ctx, grad: (grad.new_ones(3), None)),
        lambda lib: function(lib, forward=lambda ctx, x: x * 2)(
            counting(lib, 1, grad=True)
        ).backward(),
        lambda lib: function(lib, forward=lambda ctx, x: x[:])(
            counting(lib, 1, grad=True) * 1
        ).add_(1),
    ],
)
def test_misuse_raises_what_torch_raises(code):
    assert_both_raise(code)
