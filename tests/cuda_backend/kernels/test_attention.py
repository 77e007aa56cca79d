"""Fused attention at sizes that cross its tiles, within the oracle's bounds."""

import math

import numpy as np
import pytest

import refflow
from refflow import oracle
from refflow.nn import functional as F

pytestmark = pytest.mark.usefixtures("gpu")


def normal(*shape, dtype=refflow.float32, seed=0):
    with refflow.set_backend("reference"):
        return refflow.tensor(np.random.default_rng([seed, *shape]).normal(size=shape)).to(dtype)


def assert_attends_as_reference(query, key, value, mask=None, **options):
    def with_gradients(query, key, value, grad, mask):
        with refflow.enable_grad():
            leaves = [each.detach().requires_grad_() for each in (query, key, value)]
            y = F.scaled_dot_product_attention(*leaves, mask, **options)
            return y.detach(), *refflow.autograd.grad(y, leaves, grad)

    grad = normal(*query.shape[:-1], value.shape[-1], dtype=query.dtype, seed=3)
    inputs = query, key, value, grad, mask
    found = with_gradients(*(each if each is None else each.cuda() for each in inputs))
    oracle.assert_matches(tuple(each.cpu() for each in found), with_gradients, *inputs)


def operands(batch, queries, keys, features, value_features, dtype=refflow.float32):
    shapes = (queries, features), (keys, features), (keys, value_features)
    return [normal(*batch, *shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)]


@pytest.mark.parametrize(("queries", "keys"), [(70, 37), (33, 131)])
@pytest.mark.parametrize("is_causal", [False, True])
def test_attention_and_its_gradients_are_right_across_tiles(queries, keys, is_causal):
    assert_attends_as_reference(*operands((2,), queries, keys, 12, 9), is_causal=is_causal)


def test_features_may_be_more_than_a_block_takes():
    assert_attends_as_reference(*operands((), 9, 35, 40, 70, refflow.float64))


def test_16_bit_scores_come_from_tensor_cores():
    assert_attends_as_reference(*operands((1, 2), 66, 40, 24, 24, refflow.bfloat16), is_causal=True)


@pytest.mark.parametrize("is_additive", [False, True])
def test_a_mask_may_hide_whole_tiles_and_whole_rows(is_additive):
    with refflow.set_backend("reference"):
        mask = normal(3, 1, 10, 70) > -0.5
        mask[0, 0, :, :40] = mask[1, 0, 4] = False
        if is_additive:
            mask = normal(*mask.shape).masked_fill(~mask, -math.inf)
    query, key, value = operands((3, 2), 10, 70, 8, 8)
    assert_attends_as_reference(query, key[:, :1], value[0], mask)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float16], ids=str)
def test_heads_share_their_keys_without_a_copy(dtype, traffic):
    query, key, value = operands((2, 4), 20, 35, 16, 16, dtype)
    assert_attends_as_reference(query, key[:, :2], value[:, :2], is_causal=True, enable_gqa=True)
    assert traffic["launches"] <= 3 + 2  # The two slices are packed for their upload.


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16], ids=str)
def test_the_keys_of_a_single_query_are_split_among_blocks(dtype, gpu, monkeypatch):
    grids, launch = [], gpu.launch_kernel
    monkeypatch.setattr(gpu, "launch_kernel", lambda *x: grids.append(x[1:4]) or launch(*x))
    query, key, value = operands((1, 2), 1, 600, 16, 16, dtype)
    shared = key[:, :1].clone(), value[:, :1].clone()
    assert_attends_as_reference(query, *shared, normal(600) > -1, enable_gqa=True)
    assert grids[0] == (1, 2, 1)


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.bfloat16], ids=str)
def test_dropout_is_fused_and_the_gradients_see_the_same_mask(dtype, traffic):
    """Since the values are the identity, the result shows which weights were dropped."""
    query, key, grad = operands((2, 2), 40, 40, 8, 40, dtype)
    inputs = query, key, refflow.eye(40, dtype=dtype).repeat(2, 2, 1, 1)
    with refflow.set_backend("cuda", exact_rng=False):
        leaves = [x.cuda().requires_grad_() for x in inputs]
        y = F.scaled_dot_product_attention(*leaves, dropout_p=0.25)
        found = y.detach(), *refflow.autograd.grad(y, leaves, grad.cuda())
    assert traffic["launches"] == 3
    found = tuple(x.cpu() for x in found)
    is_kept = found[0] != 0
    assert 0.72 < is_kept.double().mean() < 0.78 and not is_kept[0, 0].equal(is_kept[1, 1])

    def formula(*inputs):
        with refflow.enable_grad():
            q, k, v = leaves = [x.detach().float().requires_grad_() for x in inputs]
            y = (q @ k.mT / 8**0.5).softmax(-1) * is_kept / 0.75 @ v
            gradients = refflow.autograd.grad(y, leaves, grad.float())
            return tuple(x.to(dtype) for x in (y.detach(), *gradients))

    oracle.assert_matches(found, formula, *inputs)
