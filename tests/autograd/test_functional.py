import pytest
from twins import as_in_torch, assert_both_raise, counting


def pair(library, grad=False):
    return counting(library, 2, grad=grad), counting(library, 2, 2, grad=grad)


def several(x, y):
    return x * x * y, x.sum()


def scalar(x, y):
    return (x * x * y).sum()


@pytest.mark.parametrize("create_graph", [False, True])
@as_in_torch
def test_each_derivative_is_nested_as_its_function_is(library, create_graph):
    F, (x, y) = library.autograd.functional, pair(library, create_graph)
    found = [
        F.jacobian(several, (x, y), create_graph),
        F.jacobian(lambda x: x * x, x, create_graph),
        F.hessian(scalar, (x, y), create_graph),
        F.hessian(lambda x: (x**3).sum(), x, create_graph),
        F.vjp(several, (x, y), (y, x[0]), create_graph),
        F.vjp(scalar, (x, y), None, create_graph),
        F.jvp(several, (x, y), (x, y), create_graph),
        F.vhp(scalar, (x, y), (x, y), create_graph),
        F.hvp(scalar, (x, y), (x, y), create_graph),
    ]

    def values(each):
        return [*map(values, each)] if isinstance(each, tuple | list) else each.detach()

    return values(found), found[1].requires_grad, found[7][1][0].requires_grad, x.grad


@pytest.mark.parametrize(
    "call",
    [
        lambda F, x, y: F.jacobian(several, (x, y), strict=True),
        lambda F, x, y: F.hessian(several, (x, y)),
        lambda F, x, y: F.vjp(several, (x, y)),
        lambda F, x, y: F.jvp(several, (x, y), (y, x)),
        lambda F, x, y: F.jacobian(lambda x: 1.0, x),
    ],
)
def test_a_call_that_makes_no_sense_is_refused(call):
    assert_both_raise(lambda library: call(library.autograd.functional, *pair(library)))


@as_in_torch
def test_batched_gradients_are_stacked(library):
    x, y = pair(library, True)
    return library.autograd.grad(x * x, x, y.detach(), is_grads_batched=True)
