import pickle

import pytest
from twins import as_in_torch, counting

import refflow


def with_gradient(library, passes=1):
    weight = counting(library, 5, 2, grad=True)
    for _ in range(passes):
        rows = library.nn.functional.embedding(library.tensor([3, 0, 3, 1]), weight, 1, sparse=True)
        (rows * rows).sum().backward()
    return weight


@pytest.mark.parametrize("passes", [1, 2])
@as_in_torch
def test_the_gradient_holds_only_the_rows_that_were_used(library, passes):
    grad = with_gradient(library, passes).grad
    merged = grad.coalesce()
    facts = grad.is_sparse, grad.layout is library.sparse_coo, tuple(grad.shape)
    return facts, merged.indices(), merged.values(), grad.to_dense(), grad.mul_(2).to_dense()


@as_in_torch
def test_a_dense_gradient_of_the_same_weight_makes_the_sum_dense(library):
    weight = with_gradient(library)
    weight.sum().backward()
    return weight.grad.is_sparse, weight.grad, weight.detach().add(with_gradient(library).grad)


@as_in_torch
def test_bags_have_sparse_gradients_too(library):
    weight, bags = counting(library, 5, 2, grad=True), library.tensor([[0, 3], [3, 3]])
    library.nn.functional.embedding_bag(bags, weight, sparse=True).sum().backward()
    return weight.grad.is_sparse, weight.grad.to_dense()


def test_an_op_without_a_sparse_form_reads_and_writes_the_dense_matrix():
    grad = with_gradient(refflow).grad
    assert grad.mean().item() == 6.6 and (grad * 2).abs().sum(1).argmax().item() == 3
    assert grad.clamp_(max=1) is grad and grad.is_sparse and grad.sum().item() == 4


def test_a_write_that_would_be_lost_is_refused():
    with pytest.raises(RuntimeError, match="read-only"):
        with_gradient(refflow).grad[1:].clamp_(max=1)


def test_a_gradient_pickled_by_the_first_release_loads():
    rebuild = pickle.loads(b"crefflow.ops.sparse\nSparseRows\n.")
    grad = rebuild(refflow.tensor([2, 2]), refflow.ones(2, 1), 3, False)
    assert grad.is_sparse and grad.tolist() == [[0], [0], [2]]
