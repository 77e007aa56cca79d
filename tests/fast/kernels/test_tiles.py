"""Tiles with several planes, conjugated operands, padding, and the comparison of whole tensors."""

import itertools

import pytest
from fast.differential import (
    assert_close,
    assert_exact,
    on_kernels,
    random,
    small_integers,
    with_gradients,
)

import refflow
import refflow.nn.functional as F


def whole_complex(*shape, dtype=refflow.complex64, seed=0):
    parts = [small_integers(*shape, dtype=dtype.to_real(), seed=seed + at) for at in (0, 1)]
    return refflow.complex(*parts)


@pytest.mark.parametrize("dtype", [refflow.uint8, refflow.bfloat16, refflow.float64])
@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (8, 6), (11, 2), (3, 40), (1, 5), (31, 4)])
def test_small_planes_broadcast_and_transpose(isa, dtype, rows, columns):
    x = small_integers(1501, rows, columns, dtype=dtype, low=0)
    assert_exact(refflow.add, x[:, :1], x[7])
    assert_exact(refflow.mul, x[:, :, :1], x[:, :1])
    assert_exact(refflow.maximum, x[::2].mT, x[1:, :, :][::2].mT.contiguous()[:1])
    assert_exact(lambda: x.permute(1, 0, 2).clone(memory_format=refflow.contiguous_format))
    assert_exact(lambda: x.mT.clone(memory_format=refflow.contiguous_format))


def test_short_rows_of_every_length_are_copied(isa):
    x = small_integers(9, 150, dtype=refflow.uint8, low=0, high=255)
    for length in range(1, 150):
        assert_exact(x[:, -length:].clone)


@pytest.mark.parametrize("dtype", [refflow.complex64, refflow.complex128])
def test_conjugates_are_read_in_place(isa, dtype):
    x, y = whole_complex(203, 77, dtype=dtype), whole_complex(77, 203, dtype=dtype, seed=2)
    for other in x.conj(), y.mH, x[0].conj(), x[3, 4].conj():
        assert_exact(refflow.mul, x, other)
        assert_exact(other.resolve_conj)
    assert_exact(
        x.conj().to, refflow.complex128 if dtype is refflow.complex64 else refflow.complex64
    )


@pytest.mark.parametrize("dtype", [refflow.complex64, refflow.complex128])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(2, 2, 301), (2, 9001, 2), (1, 40, 33), (33, 40, 1), (1, 77, 1), (13, 299, 21), (40, 7, 300)],
)
def test_complex_products_take_any_layout_and_conjugate(isa, dtype, rows, depth, columns):
    def forms(*shape):
        plain = whole_complex(*shape, dtype=dtype)
        turned = whole_complex(*shape[::-1], dtype=dtype).mT
        return plain, plain.conj(), turned, turned.conj()

    for a, b in itertools.product(forms(rows, depth), forms(depth, columns)):
        assert_exact(refflow.matmul, a, b)
        assert_exact(F.linear, a, b.mT, whole_complex(columns, dtype=dtype).conj())


@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64, refflow.bfloat16])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(48, 1501, 50), (3, 20011, 97), (70, 4099, 1)]
)
def test_a_small_result_of_a_long_sum(isa, dtype, rows, depth, columns):
    x, weight = (
        small_integers(depth, rows, dtype=dtype),
        small_integers(depth, columns, dtype=dtype),
    )
    assert_exact(refflow.matmul, x.mT, weight)
    assert_exact(F.linear, x.mT.contiguous(), weight.mT, small_integers(columns, dtype=dtype))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(3, 0), (1, 2, 4, 1), (0, 4, 0, 0), (1, 1, 2, 2, 3, 1)])
def test_padding_from_the_edges(isa, mode, widths):
    shape = 2, 3, *(7, 5, 6)[: len(widths) // 2]
    for x in small_integers(*shape), small_integers(*shape[::-1]).permute(*range(len(shape))[::-1]):
        pad = with_gradients(lambda x: F.pad(x, widths, mode))
        found = on_kernels(pad, x.requires_grad_())
        with refflow.set_backend("reference"):
            expected = pad(x)
        assert all(a.equal(b) for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("dtype", [refflow.uint8, refflow.float32, refflow.complex128])
def test_equal_finds_a_difference_anywhere(isa, dtype):
    x = small_integers(300_007, low=0).to(dtype)
    assert on_kernels(refflow.equal, x, x.clone())
    for place in 0, 1023, 1024, 150_000, 300_006:
        y = x.clone()
        y[place] += 1
        assert not on_kernels(refflow.equal, x, y)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("dtype", [refflow.float32, refflow.float64, refflow.bfloat16])
@pytest.mark.parametrize("classes", [1, 10, 1003])
def test_cross_entropy_keeps_no_log_probabilities(isa, reduction, dtype, classes):
    targets = small_integers(211, dtype=refflow.int64, low=-1, high=classes - 1)
    weight = random(classes, dtype=dtype).abs()

    def loss(logits, weight):
        return F.cross_entropy(logits, targets, weight, ignore_index=-1, reduction=reduction)

    for logits in random(211, classes, dtype=dtype), random(classes, 211, dtype=dtype).mT:
        assert_close(with_gradients(loss), logits.requires_grad_(), weight)


@pytest.mark.parametrize("dtype", [refflow.complex64, refflow.complex128])
@pytest.mark.parametrize("dim", [0, 1])
def test_complex_sums_and_scans(isa, dtype, dim):
    assert_exact(refflow.sum, whole_complex(301, 277, dtype=dtype), dim)
    assert_close(refflow.logcumsumexp, random(131, 141, dtype=dtype) * (3 + 0j), dim, roundings=200)


@pytest.mark.parametrize("dtype", [refflow.uint8, refflow.int16, refflow.int64])
def test_integer_windows_are_exact(isa, dtype):
    x, weight = (
        small_integers(*s, dtype=dtype, low=0, high=99) for s in [(2, 5, 19, 23), (4, 5, 3, 3)]
    )
    assert_exact(F.conv2d, x, weight, weight[:, 0, 0, 0])
    assert_exact(F.max_pool2d, x, 3, 2, 1)


def test_integers_beyond_float64_are_left_to_the_reference():
    x = refflow.tensor([[[2**60 + 1, 2**60 + 3, 5, 2]]])
    assert F.max_pool2d(x, (1, 2)).tolist() == [[[2**60 + 3, 5]]]
    assert F.conv1d(x, refflow.tensor([[[1, -1]]])).tolist() == [[[-2, 2**60 - 2, 3]]]


@pytest.mark.parametrize(
    "dtype", [refflow.uint8, refflow.int16, refflow.float32, refflow.float64, refflow.complex128]
)
@pytest.mark.parametrize("shape", [(16, 64), (35, 301), (2, 97, 523)])
def test_strips_of_operands_in_different_layouts(isa, dtype, shape):
    x = small_integers(*shape, dtype=dtype, low=0)
    turned = small_integers(*shape[:-2], shape[-1], shape[-2], dtype=dtype, low=0, seed=1).mT
    assert_exact(refflow.mul, x, turned)
    assert_exact(refflow.where, turned != 0, x[..., :1], turned.mT.contiguous().mT)
    assert_exact(refflow.addcmul, x, turned, x[..., :1, :])
