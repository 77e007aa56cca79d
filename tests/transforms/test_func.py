import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


def cube(x):
    return (x**3).sum()


@as_in_torch
def test_grad_nests_and_leaves_no_history_of_its_own(torch):
    x, grad = counting(torch, 3), torch.func.grad
    return grad(cube)(x), grad(grad(lambda x: x**3))(x[1]), x.requires_grad


@as_in_torch
def test_grad_can_be_trained_through(torch):
    w = counting(torch, 3, grad=True)
    slope = torch.func.grad(lambda x: cube(x * w))(counting(torch, 3))
    slope.sum().backward()
    with torch.no_grad():
        unrecorded = torch.func.grad(cube)(w)
    return slope, w.grad, unrecorded, torch.func.grad(cube)(w)


@as_in_torch
def test_an_inner_grad_does_not_confuse_its_variable_with_the_outer(torch):
    grad = torch.func.grad
    return grad(lambda x: x * grad(lambda y: x * y + y)(x))(counting(torch, 2)[1])


@as_in_torch
def test_grad_takes_nested_arguments_and_passes_aux(torch):
    def loss(tree, scale, x, power=1):
        return (tree["a"] * x**power).sum() * scale, {"twice": x * 2}

    tree = {"a": counting(torch, 2), "unused": [counting(torch, 1)]}
    arguments = tree, 2, counting(torch, 2)
    return [
        transform(loss, (0, -1), has_aux=True)(*arguments, power=2)
        for transform in (torch.func.grad, torch.func.grad_and_value)
    ]


@as_in_torch
def test_products_with_the_jacobian(torch):
    def both(x, y):
        return x * y, {"square": x**2}

    x, y = counting(torch, 3), counting(torch, 3) + 1
    value, times = torch.func.vjp(both, x, y)
    again = [times((v, {"square": x})) for v in (x, y)]
    return value, again, torch.func.jvp(both, (x, y), (y, x))


@pytest.mark.parametrize("name", ["jacrev", "jacfwd"])
@as_in_torch
def test_jacobians_are_nested_by_result_and_then_by_argument(torch, name):
    jacobian = getattr(torch.func, name)
    a, x = counting(torch, 2, 3), counting(torch, 3)
    return jacobian(lambda a, x: (a @ x, x**2), (0, 1))(a, x), torch.func.hessian(cube)(x)


@pytest.mark.parametrize("in_dims, out_dims", [(0, 0), ((1, None), 1), ((-1, 0), (0, -1))])
@as_in_torch
def test_vmap_slices_and_stacks(torch, in_dims, out_dims):
    x = counting(torch, 3, 3)
    return torch.vmap(lambda a, b, *, by: (a * b * by, a + 1), in_dims, out_dims)(x, x + 1, by=2)


@as_in_torch
def test_vmap_nests_and_takes_an_empty_batch(torch):
    x = counting(torch, 3)
    outer = torch.vmap(torch.vmap(torch.mul, (None, 0)), (0, None))(x, x)
    by_key = torch.vmap(lambda d: d["a"] + d["b"], ({"a": 0, "b": None},))({"a": x, "b": 2})
    return outer, by_key, torch.vmap(lambda row: row * 2)(torch.ones(0, 3))


@as_in_torch
def test_gradients_of_each_sample_and_of_an_ensemble(torch):
    models = [torch.nn.Linear(2, 1).double() for _ in range(2)]
    for at, model in enumerate(models):
        for parameter in model.parameters():
            torch.nn.init.constant_(parameter, at + 1)

    def loss(parameters, x):
        return torch.func.functional_call(models[0], (parameters, {}), (x,)).square().sum()

    x, own = counting(torch, 4, 2), {n: p.detach() for n, p in models[0].named_parameters()}
    stacked, _ = torch.func.stack_module_state(models)
    each_sample = torch.vmap(torch.func.grad(loss), (None, 0))(own, x)
    return each_sample, torch.vmap(loss, (0, None))(stacked, x)


def test_vmap_draws_the_same_or_different_numbers():
    def noisy(randomness):
        return refflow.vmap(refflow.rand_like, randomness=randomness)(refflow.ones(2, 8))

    assert refflow.equal(*noisy("same"))
    assert not refflow.equal(*noisy("different"))


@pytest.mark.parametrize(
    "code",
    [
        lambda t: t.func.grad(t.sin)(t.ones(2)),
        lambda t: t.func.grad(t.sum, 1)(t.ones(2)),
        lambda t: t.func.grad(t.sum)(t.ones(2, dtype=t.int64)),
        lambda t: t.func.grad(t.sum, has_aux=True)(t.ones(2)),
        lambda t: t.func.vjp(t.sin, t.ones(2))[1](t.ones(3)),
        lambda t: t.vmap(t.add)(t.ones(2), t.ones(3)),
        lambda t: t.vmap(t.add)(t.ones(2), 1),
        lambda t: t.vmap(t.sin, 1)(t.ones(2)),
        lambda t: t.vmap(t.sin, (0, 0))(t.ones(2)),
        lambda t: t.vmap(t.sin, out_dims=None)(t.arange(2.0)),
        lambda t: t.vmap(lambda x: 1)(t.ones(2)),
        lambda t: t.vmap(lambda x: x + t.rand(()))(t.ones(2)),
        lambda t: t.func.functional_call(t.nn.ReLU(), [{"a": t.ones(1)}] * 2, t.ones(1)),
    ],
)
def test_misuse_raises(code):
    assert_both_raise(code)
