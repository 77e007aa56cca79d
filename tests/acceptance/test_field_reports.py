"""Small inputs on which some tensor framework has been reported to go wrong.

Each test restates one public bug report against the PyTorch API.
"""

import math

import pytest

INF = math.inf
NAN = math.nan


@pytest.fixture
def fw(framework):
    return framework


def flat(tensor):
    return tensor.detach().reshape(-1).tolist()


def near(expected, rel=1e-6, atol=0.0):
    return pytest.approx(expected, rel=rel, abs=atol, nan_ok=True)


def test_retain_grad_on_a_leaf_counts_the_gradient_once(fw):
    w = fw.tensor([3.0, -1.0], requires_grad=True)
    w.retain_grad()
    hidden = w * w
    hidden.retain_grad()
    (hidden * 4 + w).sum().backward()
    assert flat(w.grad) == [25.0, -7.0]
    assert flat(hidden.grad) == [4.0, 4.0]


def test_assignment_through_a_stepped_slice_keeps_the_step(fw):
    row = fw.arange(10, 17)
    row[1::3] = row[1::3]
    assert row.tolist() == [10, 11, 12, 13, 14, 15, 16]
    row[1::3] = fw.tensor([-1, -2])
    assert row.tolist() == [10, -1, 12, 13, -2, 15, 16]


def test_norm_over_all_dims_with_keepdim_keeps_the_rank(fw):
    block = fw.tensor([1.0, 2.0, 4.0, 10.0]).reshape(2, 1, 2)
    result = fw.linalg.norm(block, keepdim=True)
    assert tuple(result.shape) == (1, 1, 1)
    assert flat(result) == near([11.0])


def test_log_softmax_has_no_floor(fw):
    logits = fw.tensor([2.0, -148.0, -INF])
    assert flat(fw.nn.functional.log_softmax(logits, dim=0)) == near([0.0, -150.0, -INF])


def test_integer_times_float_nan_is_float_nan(fw):
    product = fw.tensor([0, 4, 3], dtype=fw.int32) * fw.tensor([NAN, NAN, 0.5])
    assert product.dtype == fw.float32
    assert flat(product) == near([NAN, NAN, 1.5])


def test_running_extrema_carry_nan_forward(fw):
    series = fw.tensor([-2.0, 6.0, NAN, 9.0, -7.0])
    high, high_at = fw.cummax(series, 0)
    low, low_at = fw.cummin(series, 0)
    assert flat(high) == near([-2.0, 6.0, NAN, NAN, NAN])
    assert flat(low) == near([-2.0, -2.0, NAN, NAN, NAN])
    assert high_at.tolist() == [0, 1, 2, 2, 2]
    assert low_at.tolist() == [0, 0, 2, 2, 2]


def test_matmul_broadcasts_a_matrix_over_a_batch_on_the_right(fw):
    matrix = fw.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 2.0]])
    batch = fw.tensor([1.0, 2.0, 3.0, 4.0]).reshape(1, 2, 2, 1)
    result = matrix @ batch
    assert tuple(result.shape) == (1, 2, 3, 1)
    assert flat(result) == [1.0, 3.0, 4.0, 3.0, 7.0, 8.0]


def test_cumprod_gradient_is_finite_at_zeros(fw):
    factors = fw.tensor([[5.0, 0.0, 2.0, 3.0], [3.0, 0.0, 7.0, 0.0]], requires_grad=True)
    fw.cumprod(factors, dim=1).sum().backward()
    assert factors.grad.tolist() == [[1.0, 45.0, 0.0, 0.0], [1.0, 24.0, 0.0, 0.0]]


def test_conv2d_gradients_with_a_transposed_weight(fw):
    image = fw.tensor([[[[1.0, 2.0, 3.0]], [[-1.0, 0.0, 4.0]]]], requires_grad=True)
    stored = fw.arange(8.0).reshape(2, 2, 1, 2).clone().requires_grad_()
    weight = stored.transpose(0, 1)
    assert not weight.is_contiguous()
    result = fw.nn.functional.conv2d(image, weight)
    assert flat(result) == [-2.0, 23.0, 2.0, 41.0]
    result.backward(fw.tensor([[[[1.0, 0.0]], [[0.0, 10.0]]]]))
    assert flat(image.grad) == [0.0, 21.0, 30.0, 4.0, 65.0, 70.0]
    assert flat(stored.grad) == [1.0, 2.0, 20.0, 30.0, -1.0, 0.0, 0.0, 40.0]


def test_mean_of_no_elements_is_nan(fw):
    nothing = fw.zeros(0, 2)
    assert tuple(fw.mean(nothing).shape) == ()
    assert math.isnan(fw.mean(nothing).item())
    assert flat(fw.mean(nothing, dim=0)) == near([NAN, NAN])
    assert tuple(fw.mean(nothing, dim=1).shape) == (0,)


# PyTorch 2.13 gets this wrong. The expected value is the mathematical one.
def test_fmod_with_a_huge_quotient_does_not_depend_on_length(fw):
    # 2**120 mod (3 * 2**-20) is 2**-20, because 2**140 mod 3 is 1.
    for length in (1, 64):
        dividend = fw.full((length,), 2.0**120)
        divisor = fw.full((length,), 3 * 2.0**-20)
        assert flat(fw.fmod(dividend, divisor)) == [2.0**-20] * length
        assert flat(fw.remainder(dividend, divisor)) == [2.0**-20] * length


# PyTorch 2.13 gets this wrong. The expected value is the mathematical one.
def test_normal_cdf_keeps_its_lower_tail(fw):
    points = fw.tensor([-8.5, -11.0, -25.0], dtype=fw.float64)
    expected = [9.479534822203318e-18, 1.9106595744986757e-28, 3.056696706382561e-138]
    assert flat(fw.special.ndtr(points)) == near(expected, rel=1e-12)
