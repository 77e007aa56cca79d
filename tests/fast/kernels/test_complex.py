import numpy as np
import pytest
from fast.differential import (
    assert_close,
    assert_exact,
    on_fast,
    on_kernels,
    on_reference,
    random,
    tensor_of,
    values,
    widened,
    with_gradients,
)

import refflow
from refflow.nn import functional as F

pytestmark = [
    pytest.mark.usefixtures("isa"),
    pytest.mark.parametrize("dtype", [refflow.complex64, refflow.complex128], ids=str),
]
FUNCTIONS = """exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid sinh cosh tanh sin
    cos tan asin acos atan asinh acosh atanh abs angle sgn""".split()  # noqa: SIM905


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_at_any_scale_and_on_the_branch_cuts(name, dtype):
    parts = np.array([0.0, 1e-20, 1e-5, 0.3, 0.8, 0.9999, 1.5, 7, 50])
    parts = np.concatenate([parts, -parts])
    z = np.empty((18, 18), complex)
    z.real, z.imag = parts[:, None], parts
    x, function = tensor_of(z[z != 0], dtype), getattr(refflow, name)
    found, truth = values(on_kernels(function, x)), values(on_reference(function, widened(x)))
    sensitivity = 1 + np.abs(values(x)) * (name == "exp2")
    limit = 8 * refflow.finfo(dtype).eps * np.abs(truth) * sensitivity + refflow.finfo(dtype).tiny
    assert (np.abs(found - truth) <= limit).all()


def test_arithmetic_takes_any_strides_and_lazy_conjugates(dtype):
    x, y = random(301, 130, dtype=dtype), random(130, 301, dtype=dtype).t()
    assert_exact(lambda: (x + y, x - y[0], -y, x == x[0], x.where(x.real > 0, y), y.clone()))
    assert_close(lambda x, y: (x * y, x / y, x.add(y, alpha=2j), x.lerp(y, 0.3), x**3), x, y)
    assert_close(
        lambda x, y: (x * y.conj(), x.conj().imag + 1, y.conj().clone()), x, y, run=on_fast
    )


def test_a_number_times_its_conjugate_is_real(dtype):
    x = random(100, dtype=dtype)
    assert not on_fast(lambda: x * x.conj()).imag.any()


def test_casts_go_part_by_part(dtype):
    x, real = random(70, 33, dtype=dtype).t(), random(70, dtype=refflow.bfloat16)
    with pytest.warns(UserWarning, match="imaginary"):
        assert_exact(lambda: (x.half(), x.to(refflow.int32), x.bool(), real.to(dtype)))
    assert_exact(lambda: x.chalf().to(dtype))


def test_reductions_and_scans(dtype):
    x = random(150, 260, dtype=dtype)
    assert_close(lambda x: (x.sum(), x.sum(0), x.mean(1), x[:9].prod(0), x.norm(dim=1)), x)
    assert_close(lambda x: (x.cumsum(0), x.cumsum(1), x[:9].cumprod(0)), x)


@pytest.mark.parametrize(
    "shape", [(1, 9000, 1), (70, 33, 1), (1, 33, 70), (37, 300, 41), (5, 1, 4)]
)
def test_matrix_products(shape, dtype):
    rows, depth, columns = shape
    a, b = random(2, depth, rows, dtype=dtype).mT, random(depth, columns, dtype=dtype)
    bias = random(columns, dtype=dtype)
    assert_close(lambda a, b, bias: (a @ b, F.linear(a, b.t(), bias)), a, b, bias, roundings=16)


def test_a_convolution_is_made_of_real_ones(dtype):
    shapes = (2, 4, 9, 8), (6, 2, 3, 3), (6,)
    operands = [random(*shape, dtype=dtype).requires_grad_() for shape in shapes]
    convolve = with_gradients(lambda x, w, b: F.conv2d(x, w, b, 2, 1, groups=2))
    assert_close(convolve, *operands, run=on_fast)


@pytest.mark.parametrize("norm", [None, "ortho", "forward"])
def test_fourier_transforms_keep_their_scale_and_their_input(norm, dtype):
    x, fft = random(6, 50, 12, dtype=dtype).transpose(0, 1), refflow.fft
    before = values(x).copy()
    assert_close(lambda x: (fft.fft(x, dim=0, norm=norm), fft.ifft2(x, norm=norm)), x)
    assert_close(lambda x: (fft.rfft2(x.real, norm=norm), fft.irfft(x, 23, 1, norm=norm)), x)
    assert_close(lambda x: fft.ifft(x.imag, norm=norm), x)
    np.testing.assert_array_equal(values(x), before)
