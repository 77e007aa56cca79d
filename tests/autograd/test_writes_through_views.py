"""Cases of writes through views that have been wrong. `test_random_programs.py` has the rest."""

import pytest
from twins import as_in_torch, assert_close, counting


@pytest.mark.parametrize("name", ["relu_", "tanh_", "sigmoid_", "exp_", "sqrt_"])
def test_an_op_that_saves_its_result_is_part_of_the_gradient_of_the_view(name):
    def code(lib):
        x = lib.tensor([0.5, 2.0], dtype=lib.float64, requires_grad=True)
        view = (x * 2 - 1.5 * (name == "relu_")).view(-1)
        return lib.autograd.grad(getattr(view, name)().sum(), x)

    assert_close(code)


def test_an_in_place_relu_after_flatten_trains_as_in_torch():
    def code(lib):
        lib.manual_seed(0)
        layers = lib.nn.Conv2d(2, 3, 3), lib.nn.Flatten(), lib.nn.ReLU(True), lib.nn.Linear(12, 1)
        model = lib.nn.Sequential(*layers).double()
        model(counting(lib, 2, 2, 4, 4).cos()).square().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(code)


@as_in_torch
def test_a_function_that_saves_the_view_that_it_wrote_to_is_part_of_its_gradient(lib):
    class Double(lib.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x.mul_(2))
            ctx.save_for_backward(x)
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    x = counting(lib, 4, grad=True)
    return lib.autograd.grad(Double.apply((x * 1)[1:]).sum(), x)


@as_in_torch
def test_a_gradient_penalty_gives_zeros_to_a_bias_before_a_relu(lib):
    x, bias, weight = (counting(lib, 3, grad=True) for _ in range(3))
    (slope,) = lib.autograd.grad(((x + bias).relu() * weight).sum(), x, create_graph=True)
    slope.square().sum().backward()
    return bias.grad, weight.grad
