import tracemalloc

import pytest
import torch.utils.checkpoint  # noqa: F401
from twins import as_in_torch, counting

import refflow
from refflow.utils.checkpoint import CheckpointError, checkpoint

both_ways = pytest.mark.parametrize("reentrant", [False, True])


@both_ways
@as_in_torch
def test_the_second_run_draws_the_same_dropout_mask(library, reentrant):
    library.manual_seed(0)
    x, w, calls = counting(library, 4, 4, grad=True), counting(library, 4, grad=True), []

    def block(x, power):
        calls.append(power)
        return library.nn.functional.dropout(x * w).relu_() ** power

    y = library.utils.checkpoint.checkpoint(block, x, 2, use_reentrant=reentrant)
    between = library.rand(2)
    y.sum().backward()
    return y, x.grad, w.grad, calls, between, library.rand(2)


@both_ways
@as_in_torch
def test_a_sequence_is_cut_into_segments(library, reentrant):
    x = counting(library, 3, grad=True)
    steps = [lambda x: x * x, lambda x: x + 1, lambda x: x * x, lambda x: -x, lambda x: x * x]
    library.utils.checkpoint.checkpoint_sequential(steps, 2, x, reentrant).sum().backward()
    return x.grad


@both_ways
def test_what_the_function_saved_is_freed(reentrant):
    def deep(x):
        for _ in range(20):
            x = x.sin()
        return x

    x = refflow.ones(100_000, requires_grad=True)
    with refflow.set_backend("reference"):
        tracemalloc.start()
        y = checkpoint(deep, x, use_reentrant=reentrant)
        held, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert y.requires_grad and held < 3 * x.nbytes


@as_in_torch
def test_it_nests_and_differentiates_twice(library):
    def wrapped(function):
        return lambda x: library.utils.checkpoint.checkpoint(function, x, use_reentrant=False)

    x = counting(library, 3, grad=True)
    y = wrapped(lambda x: wrapped(lambda x: x * x)(x * x) * x)(x)
    (slope,) = library.autograd.grad(y.sum(), x, create_graph=True)
    return slope, library.autograd.grad(slope.sum(), x)


def test_a_function_that_changes_its_mind_is_an_error():
    lengths = iter([3, 2])
    x = refflow.ones(3, requires_grad=True)
    y = checkpoint(lambda x: x[: next(lengths)].sin(), x, use_reentrant=False)
    with pytest.raises(CheckpointError, match="other tensors"):
        y.sum().backward()


@as_in_torch
def test_saved_tensors_pass_through_the_hooks(library):
    x, packed = counting(library, 3, grad=True), []

    def pack(tensor):
        packed.append(tensor.tolist())
        return len(packed) - 1

    with library.autograd.graph.saved_tensors_hooks(pack, lambda n: x.new_tensor(packed[n])):
        y = (x * x - 2).relu_()
    y.sum().backward()
    return packed, x.grad
