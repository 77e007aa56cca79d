"""`gradcheck` itself, and with it the first and second derivatives of one op of each kind."""

import pytest

import refflow
from refflow.autograd import Function, GradcheckError, gradcheck, gradgradcheck
from refflow.nn import functional as F


def drawn(shapes, dtype):
    generator = refflow.Generator().manual_seed(0)
    return [refflow.randn(s, dtype=dtype, generator=generator, requires_grad=True) for s in shapes]


class Square(Function):
    """Its gradient is multiplied by `slip`, and does not itself depend on `x` unless `exact`."""

    @staticmethod
    def forward(ctx, x, slip, exact):
        ctx.save_for_backward(x)
        ctx.slip, ctx.exact = slip, exact
        return x * x

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return ctx.slip * 2 * grad * (x if ctx.exact else x.detach()), None, None


def test_a_wrong_gradient_is_caught_and_the_input_put_back():
    (x,) = drawn([(3,)], refflow.float64)
    before = x.tolist()
    assert gradcheck(Square.apply, (x, 1, True))
    assert not gradcheck(Square.apply, (x, 1.01, True), raise_exception=False)
    with pytest.raises(GradcheckError, match="output 0 with respect to input 0"):
        gradcheck(lambda x: x.detach() * 2, x)
    assert (x.tolist(), x.grad) == (before, None)


def test_a_wrong_second_derivative_and_a_missing_conjugate_are_caught():
    (x,), (z,) = drawn([(3,)], refflow.float64), drawn([(3,)], refflow.complex128)
    assert gradgradcheck(Square.apply, (x, 1, True))
    assert not gradgradcheck(Square.apply, (x, 1, False), raise_exception=False)
    assert not gradcheck(Square.apply, (z, 1, True), raise_exception=False)


@pytest.mark.parametrize("dtype", [refflow.float64, refflow.complex128], ids=str)
def test_fast_mode_finds_one_wrong_element_in_a_few_calls(dtype):
    (x,), calls = drawn([(2000,)], dtype), []

    def cubed(x, slip):
        calls.append(1)
        return x**3 + slip * (x - x.data)

    slip = refflow.zeros(2000, dtype=refflow.float64)
    assert gradcheck(cubed, (x, slip), fast_mode=True) and len(calls) < 10
    slip[7] = 3
    assert not gradcheck(cubed, (x, slip), fast_mode=True, raise_exception=False)


def doubling(backward):
    class Double(Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return 2 * x

    Double.backward = staticmethod(lambda ctx, grad: backward(grad))
    return Double.apply


def test_a_backward_that_mishandles_its_argument_is_caught():
    (x,) = drawn([()], refflow.float64)
    assert gradcheck(doubling(lambda grad: 2 * grad), x, check_undefined_grad=False)
    with pytest.raises(GradcheckError, match="undefined gradient"):
        gradcheck(doubling(lambda grad: 2 * grad), x)
    with pytest.raises(GradcheckError, match="not multiplied"):
        gradcheck(doubling(lambda grad: refflow.full_like(x, 2)), x)


def test_gradgradcheck_gives_gradients_with_gaps_when_asked():
    (x,), strides = drawn([(2, 2)], refflow.float64), set()
    noting = doubling(lambda grad: strides.add(grad.stride()) or 2 * grad)
    assert gradgradcheck(noting, x, gen_non_contig_grad_outputs=True, check_undefined_grad=False)
    assert strides == {(4, 2)}


@pytest.mark.parametrize("fast_mode", [False, True])
def test_a_wrong_forward_rule_is_caught(fast_mode):
    class Doubling(refflow.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: 2 * grad)
        jvp = staticmethod(lambda ctx, tangent: 3 * tangent)

    (x,) = drawn([(2,)], refflow.float64)
    forward = {"check_forward_ad": True, "check_batched_forward_grad": True, "fast_mode": fast_mode}
    assert gradcheck(refflow.exp, x, check_batched_grad=True, **forward)
    assert gradcheck(Doubling.apply, x)
    with pytest.raises(refflow.autograd.GradcheckError, match="forward mode"):
        gradcheck(Doubling.apply, x, **forward)
    assert gradgradcheck(refflow.exp, x, check_fwd_over_rev=True)


def written_through_views(x, y):
    base = x * 1
    early = base.diagonal()
    base[:, 1].mul_(y).sin_()
    base.t()[0] = y * y
    return base, early


def written_through_parts(z, w):
    base = z * 1
    base.conj().imag.mul_(w.real)
    refflow.view_as_real(base)[0].exp_()
    return base.conj()[1:]


INDEX = refflow.tensor([[0, 2, 2], [1, 1, 0]])
ANY_DTYPE = {
    "arithmetic": (lambda x, y: (x * y - x / y).add(y, alpha=2) ** 3, (2, 3), (3,)),
    "pow": (lambda x, y: (x * x + 3) ** y, (3,), (3,)),
    "elementary": (lambda x: (x.exp().log1p().sin().tanh() + 2).rsqrt().sigmoid().abs(), (3,)),
    "reductions": (
        lambda x: (x.sum(0), x.mean(), x.prod(1), x.var(0), x.std(), x.logsumexp(1)),
        (2, 3),
    ),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(1), (x * (INDEX > 0)).cumprod(1)), (2, 3)),
    "joining": (lambda x, y: refflow.cat([x, y.repeat(2, 1)]).flip(0).unbind(1), (2, 3), (3,)),
    "overlapping": (lambda x: x.expand(2, 5).as_strided((3, 3), (1, 1)) ** 2, (5,)),
    "gather": (lambda x: x.gather(1, INDEX).scatter_add(1, INDEX, x * x)[:, [0, 0]], (2, 3)),
    "matmul": (lambda a, b, c: F.linear(a @ b, b, c), (2, 2, 3), (3, 2), (3,)),
    "inv": (refflow.linalg.inv, (2, 2, 2)),
    "conv": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), 1, groups=2),
        (1, 2, 3, 2),
        (2, 1, 2, 2),
        (2,),
    ),
    "in place": (written_through_views, (3, 3), (3,)),
}
REAL = {
    "special": (lambda x: (x.erf().erfinv(), F.gelu(x), F.gelu(x, approximate="tanh")), (3,)),
    "order": (lambda x: (x.sort().values ** 2, x.amax(0), x.max(1).values, x.relu()), (2, 3)),
    "pooling": (lambda x: (F.max_pool2d(x, 2, 1) ** 2, F.adaptive_avg_pool2d(x, 2)), (1, 3, 3)),
    "batch norm": (lambda x, w, b: F.batch_norm(x, None, None, w, b, True), (3, 2, 2), (2,), (2,)),
    "losses": (
        lambda x: (x.softmax(0), F.cross_entropy(x, INDEX[:, 0], label_smoothing=0.1)),
        (2, 3),
    ),
}
COMPLEX = {"parts": (written_through_parts, (3,), (3,))}
CASES = [
    pytest.param(case, dtype, id=f"{name}-{dtype.name}")
    for dtype, own in ((refflow.float64, REAL), (refflow.complex128, COMPLEX))
    for name, case in (ANY_DTYPE | own).items()
]


@pytest.mark.parametrize("case, dtype", CASES)
def test_first_and_second_derivatives_match_finite_differences(case, dtype):
    function, *shapes = case
    inputs = drawn(shapes, dtype)
    assert gradcheck(function, inputs)
    assert gradgradcheck(function, inputs)
    assert gradcheck(function, inputs, fast_mode=True, check_grad_dtypes=True)
