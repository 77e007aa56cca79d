"""Transforms that are nested, or that meet in-place ops, randomness and custom functions."""

import gc
import itertools
import weakref

import numpy as np
import pytest
import torch

import refflow
from refflow import func
from refflow.autograd import forward_ad

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def values(fw, *shape, seed=0):
    return fw.tensor(np.random.default_rng(seed).uniform(0.5, 1.5, shape))


def assert_as_in_torch(program):
    found, expected = (np.array(program(fw).tolist()) for fw in (refflow, torch))
    np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-12)


def smooth(fw, weight):
    return lambda x: (x @ weight).tanh() * x.flip(0) + x.detach() * x.sum()


def writing(fw, weight):
    def function(x):
        y = (x * weight[0]).clone()
        y[1:].mul_(x[:2].sin())
        filled = x.new_zeros(2, 3)
        filled[1] = y.exp_()
        filled.T[0] += x[:2]
        return filled.sum(0)

    return function


def custom(fw, weight):
    class Product(fw.autograd.Function):
        """Its derivatives are wrong on purpose, which shows that they are used."""

        generate_vmap_rule = True

        @staticmethod
        def forward(x, w):
            return x.sin() * w

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs, output)
            ctx.save_for_forward(*inputs, output)

        @staticmethod
        def backward(ctx, grad):
            x, w, output = ctx.saved_tensors
            return grad * output * w, grad * x * x

        @staticmethod
        def jvp(ctx, dx, dw):
            x, w, output = ctx.saved_tensors
            return dx * output * w + dw * x * x

    return lambda x: Product.apply(x, weight[0])


# Each maps a function of a vector of 3 to another one.
TRANSFORMS = {
    "vmap": lambda fw, f: lambda x: fw.vmap(f)(fw.stack([x, x * x])).sum(0),
    "grad": lambda fw, f: fw.func.grad(lambda x: f(x).square().sum()),
    "jvp": lambda fw, f: lambda x: fw.func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda fw, f: lambda x: fw.func.jacrev(f)(x) @ x,
    "jacfwd": lambda fw, f: lambda x: fw.func.jacfwd(f)(x) @ x,
}


@pytest.mark.parametrize("function", [smooth, writing, custom])
@pytest.mark.parametrize("outer", TRANSFORMS)
def test_nested_transforms_and_an_outer_gradient_agree_with_torch(function, outer):
    for inner in itertools.product(["vmap", "grad", "jvp"], repeat=2):
        names = [*inner, outer]
        # PyTorch does not differentiate the `jvp` of a custom function in forward mode.
        if function is custom and sum(name in ("jvp", "jacfwd") for name in names) > 1:
            continue

        def program(fw, names=names):
            weight = values(fw, 3, 3).requires_grad_()
            f = function(fw, weight)
            for name in names:
                f = TRANSFORMS[name](fw, f)
            result = f(values(fw, 3, seed=1))
            return fw.cat([result, fw.autograd.grad(result.sum(), weight)[0].flatten()])

        assert_as_in_torch(program)


def test_per_sample_gradients_of_a_network_equal_the_loop():
    refflow.manual_seed(0)
    nn = refflow.nn
    layers = nn.Conv2d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.ReLU(True), nn.MaxPool2d(2)
    model = nn.Sequential(*layers, nn.Flatten(), nn.LayerNorm(16), nn.Linear(16, 3)).double()
    images, labels = values(refflow, 5, 2, 4, 4), refflow.tensor([0, 2, 1, 1, 0])

    def loss(parameters, image, label):
        logits = func.functional_call(model, parameters, image[None])
        return nn.functional.cross_entropy(logits, label[None])

    parameters = dict(model.named_parameters())
    with refflow.profiler.profile() as profile:
        found = func.vmap(func.grad(loss), (None, 0, 0))(parameters, images, labels)
    assert "loop" not in profile.table()
    for at in range(5):
        expected = func.grad(loss)(parameters, images[at], labels[at])
        refflow.testing.assert_close({name: x[at] for name, x in found.items()}, expected)


def test_the_profiler_names_a_loop():
    rows = values(refflow, 2, 4).sort().values
    with refflow.profiler.profile() as profile:
        func.vmap(refflow.isin)(rows, rows)
    assert "vmap loop over isin" in profile.table()


def test_writes_reach_a_mapped_input_and_a_tensor_made_inside():
    def function(x):
        x[0] = 7
        return refflow.zeros(2, 3, dtype=x.dtype).index_add_(0, refflow.tensor([1]), x[None])

    x = values(refflow, 3, 4)
    assert refflow.equal(func.vmap(function, 1)(x)[:, 1], x.T) and x[0].tolist() == [7] * 4


def test_a_write_to_a_shared_tensor_and_reading_a_value_are_refused():
    total, x = refflow.zeros(3), refflow.ones(2, 3)
    with pytest.raises(RuntimeError, match="all samples share"):
        func.vmap(total.add_)(x)
    with pytest.raises(RuntimeError, match="cannot read the values"):
        func.vmap(lambda x: x if x.sum() > 0 else -x)(x)
    assert total.tolist() == [0, 0, 0]


@pytest.mark.parametrize("chunk_size", [None, 2])
@pytest.mark.parametrize(
    "draw",
    [
        lambda x: refflow.rand(64),
        lambda x: refflow.randperm(64),
        lambda x: refflow.nn.functional.dropout(x),
        lambda x: x.clone().normal_(),
        lambda x: refflow.bernoulli(x / 2),
    ],
)
def test_samples_draw_the_same_or_different_numbers_as_asked(draw, chunk_size):
    x = refflow.ones(3, 64)
    same = func.vmap(draw, randomness="same", chunk_size=chunk_size)(x)
    different = func.vmap(draw, randomness="different", chunk_size=chunk_size)(x)
    assert (len(same.unique(dim=0)), len(different.unique(dim=0))) == (1, 3)


def test_a_function_with_its_own_vmap_rule_may_leave_refflow():
    class Cube(refflow.autograd.Function):
        forward = staticmethod(lambda x: refflow.from_numpy(x.numpy() ** 3))
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(*inputs))
        backward = staticmethod(lambda ctx, grad: 3 * grad * ctx.saved_tensors[0] ** 2)
        vmap = staticmethod(lambda info, in_dims, x: (Cube.apply(x), in_dims[0]))

    x = values(refflow, 2, 3)
    found = func.vmap(func.grad(lambda x: Cube.apply(x).sum()))(x)
    refflow.testing.assert_close(found, 3 * x**2)
    refflow.testing.assert_close(func.jvp(Cube.apply, (x,), (x,))[1], 3 * x**3)


def test_forward_mode_refuses_a_backward_that_it_cannot_transpose():
    class Opaque(refflow.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: refflow.from_numpy(2 * grad.numpy(force=True)))

    with pytest.raises(NotImplementedError, match="define jvp"):
        func.jvp(Opaque.apply, (refflow.ones(2),), (refflow.ones(2),))


def test_dual_tensors_agree_with_torch_through_writes_and_backward():
    def program(fw):
        x, dual = values(fw, 3).requires_grad_(), fw.autograd.forward_ad
        with dual.dual_level():
            y = dual.make_dual(x, values(fw, 3, seed=1))
            plain = fw.zeros(2, 3, dtype=x.dtype)
            row = plain[1]
            plain[:, 1:] = y[:2].exp()
            (slope,) = fw.autograd.grad((plain * y).sum(), x, create_graph=True)
            assert dual.unpack_dual(x).tangent is dual.unpack_dual(y.detach()).tangent is None
            tangents = [dual.unpack_dual(each).tangent for each in (row, slope)]
        assert dual.unpack_dual(y).tangent is None
        return fw.cat([*tangents, *fw.autograd.grad(tangents[1].sum(), x)])

    assert_as_in_torch(program)


def test_a_write_through_the_primal_of_a_dual_is_noticed_by_backward():
    x = refflow.ones(2, requires_grad=True).clone()
    with forward_ad.dual_level():
        y = forward_ad.make_dual(x, refflow.ones(2)).sin()
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_linearize_does_not_call_the_function_again():
    calls, x = [], values(refflow, 3)
    result, times = func.linearize(lambda x: calls.append(1) or x.exp(), x)
    refflow.testing.assert_close([times(x), times(2 * x)], [result * x, 2 * result * x])
    assert calls == [1]


def test_transforms_leave_no_reference_cycles():
    seen = []

    def function(x):
        y = x.exp()
        seen.append(weakref.ref(y._storage))
        return y.sum()

    gc.disable()
    try:
        func.vmap(func.hessian(function))(values(refflow, 2, 3))
        assert [each() for each in seen] == [None]
    finally:
        gc.enable()
