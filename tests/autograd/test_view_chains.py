"""Random programs of views, in-place writes and backward passes do what they do in PyTorch."""

import pytest
from hypothesis import given, seed, settings, strategies as st
from twins import assert_same, counting, describe

import refflow


def dim(x, n):
    return n % max(x.ndim, 1)


def fitted(y, x):
    """Something made of `y` that broadcasts to `x`."""
    return y if y.shape == x.shape else y.sum()


def assign(x, key, value):
    x[key] = value
    return x


def unrecorded(lib, action):
    with lib.no_grad():
        return action()


# Each takes the library, two of the tensors so far and a small number. All arithmetic is exact.
VIEWS = {
    "transpose": lambda lib, x, y, n: x.transpose(dim(x, n), -1),
    "select": lambda lib, x, y, n: x.select(dim(x, n), -1),
    "slice": lambda lib, x, y, n: x[n % 2 :: 1 + n // 2],
    "narrow": lambda lib, x, y, n: x.narrow(-1, n % 2, 1 + n // 2),
    "view": lambda lib, x, y, n: x.view(-1, 1 + n % 2),
    "reshape": lambda lib, x, y, n: x.reshape(-1),
    "unsqueeze": lambda lib, x, y, n: x.unsqueeze(dim(x, n)),
    "squeeze": lambda lib, x, y, n: x.squeeze(),
    "diagonal": lambda lib, x, y, n: x.diagonal(n - 1),
    "expand": lambda lib, x, y, n: x.expand(2, *x.shape),
    "unbind": lambda lib, x, y, n: x.unbind()[0],
    "chunk": lambda lib, x, y, n: x.chunk(2, -1)[-1],
    "detach": lambda lib, x, y, n: x.detach(),
    "view without grad": lambda lib, x, y, n: unrecorded(lib, lambda: x[...]),
}
COPIES = {
    "clone": lambda lib, x, y, n: x.clone(),
    "add": lambda lib, x, y, n: x + fitted(y, x),
    "mul": lambda lib, x, y, n: x * fitted(y, x).clamp(-2, 2),
    "relu": lambda lib, x, y, n: x.relu(),
}
WRITES = {
    "mul_ by a number": lambda lib, x, y, n: x.mul_(n - 1),
    "mul_": lambda lib, x, y, n: x.mul_(fitted(y, x).clamp(-2, 2)),
    "add_": lambda lib, x, y, n: x.add_(fitted(y, x).clone(), alpha=n),
    "sub_ itself": lambda lib, x, y, n: x.sub_(x, alpha=n),
    "copy_": lambda lib, x, y, n: x.copy_(fitted(y, x).clone()),
    "fill_": lambda lib, x, y, n: x.fill_(n),
    "relu_": lambda lib, x, y, n: x.relu_(),
    "assign a slice": lambda lib, x, y, n: assign(x, (..., 0), y.sum()),
    "assign by a list": lambda lib, x, y, n: assign(x, [0], y.sum()),
    "add_ without grad": lambda lib, x, y, n: unrecorded(lib, lambda: x.add_(1)),
}
STEPS = VIEWS | COPIES | WRITES

names = st.one_of(
    *(st.sampled_from(list(group)) for group in (VIEWS, WRITES, VIEWS, COPIES, WRITES))
)
recent = st.integers(1, 5)
programs = st.lists(
    st.tuples(names, recent, st.integers(1, 9), st.integers(0, 3)), min_size=3, max_size=10
)


def step(lib, name, x, y, number):
    # PyTorch takes an outdated view for a leaf, and refuses to write to it, until this is read.
    assert x.grad_fn is None or x.requires_grad
    return STEPS[name](lib, x, y, number)


def attempt(action, *args, **kwargs):
    try:
        return action(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        return type(error)


def run(lib, program):
    leaves = [counting(lib, 3, 4, grad=True), counting(lib, 4, grad=True)]
    tensors = [*leaves, counting(lib, 3, 4), leaves[0] - 5]
    seen = []
    for name, first, second, number in program:
        x, y = (tensors[-back % len(tensors)] for back in (first, second))
        if name in WRITES and 0 in x.stride():  # PyTorch leaves the result of that undefined
            continue
        result = attempt(step, lib, name, x, y, number)
        if isinstance(result, type):
            return [*seen, name, result]  # PyTorch may have written before it raised
        if result is not x:
            tensors.append(result)
        seen.append([name, describe(lib, result), result.stride(), result._version])
    for x in tensors:
        seen += [describe(lib, x), attempt(getattr, x, "grad_fn") is None]
        if x.requires_grad:
            weights = counting(lib, *x.shape)
            found = attempt(lib.autograd.grad, x, leaves, weights, True, allow_unused=True)
            if not isinstance(found, type):  # "no gradient" and "a gradient of 0" agree
                found = [
                    0 * leaf.detach() + 0 if g is None else g + 0
                    for g, leaf in zip(found, leaves, strict=True)
                ]
            seen.append(found)
    return seen


@pytest.mark.parametrize("backend", ["reference", "fast"])
@seed(20261225)
@settings(max_examples=600, deadline=None, database=None)
@given(program=programs)
def test_views_writes_and_gradients_agree_with_torch(backend, program):
    with refflow.set_backend(backend):
        assert_same(lambda lib: run(lib, program), may_raise=False)
