"""The oracle on kernels with the slips that people make, and on sound ones that round otherwise.

test_judge.py has more of each, with their reproductions.
"""

import math
from functools import reduce

import numpy as np
import pytest

import refflow as rf
from refflow.nn import functional as F


def instead(op, kernel, dtype=rf.float32):
    """The op itself, but for the calls in `dtype` that `kernel` can take.

    So a kernel is never caught by an error, a shape or a dtype: only its numbers can betray it.
    """
    real = reduce(getattr, op.split("."), rf)

    def replaced(*args, **kwargs):
        expected = real(*args, **kwargs)
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, rf.Tensor)]
        if not isinstance(expected, rf.Tensor) or "out" in kwargs:
            return expected
        if any(x.dtype.is_inexact and x.dtype is not dtype for x in tensors):
            return expected
        try:
            found = kernel(*args, **kwargs)
        except Exception:
            return expected
        facts = [(y.shape, y.dtype, y.requires_grad) for y in (found, expected)]
        return found if facts[0] == facts[1] else expected

    return replaced


def backwards(forward, gradient):
    """`forward`, whose first operand gets `gradient(grad, *args)`."""

    def kernel(x, *args, **kwargs):
        class Planted(rf.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return forward(x, *args, **kwargs).clone()

            @staticmethod
            def backward(ctx, grad):
                return gradient(grad, x.detach(), *args, **kwargs)

        others = [y for y in (*args, *kwargs.values()) if getattr(y, "requires_grad", False)]
        return forward(x, *args, **kwargs) if others else Planted.apply(x)

    return kernel


def through(forward, other):
    """The values of `forward`, with the gradient of `other`."""

    def kernel(*args, **kwargs):
        class Swapped(rf.autograd.Function):
            @staticmethod
            def forward(ctx, stand_in):
                return forward(*args, **kwargs).clone()

            @staticmethod
            def backward(ctx, grad):
                return grad

        return Swapped.apply(other(*args, **kwargs))

    return kernel


def dense(x):
    """Its memory, read as if it were contiguous."""
    return x.as_strided(x.shape, rf.empty(x.shape).stride())


def serial(terms):
    return reduce(rf.add, terms)


def in_blocks(x, dim, width, keeps_tail=True):
    parts = [part for part in x.split(width, dim) if keeps_tail or part.shape[dim] == width]
    return serial(part.sum(dim) for part in parts)


def scan_by_blocks(x, dim, carries=True):
    parts = [part.cumsum(dim) for part in x.split(32, dim)]
    for at in range(1, len(parts)):
        earlier = parts[at - 1] if carries else x.split(32, dim)[at - 1].cumsum(dim)
        parts[at] = parts[at] + earlier.narrow(dim, -1, 1)
    return rf.cat(parts, dim)


def normalised(x, shape, weight=None, bias=None, eps=1e-5, *, variance, root=None):
    dims = tuple(range(-len(shape), 0))
    centred = x - x.mean(dims, keepdim=True)
    v = variance(x, centred, dims)
    y = centred / (root(v, eps) if root else (v + eps).sqrt())
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def two_pass(x, centred, dims):
    return (centred * centred).mean(dims, keepdim=True)


def one_pass(x, centred, dims):
    return (x * x).mean(dims, keepdim=True) - x.mean(dims, keepdim=True) ** 2


def layer_norm(**how):
    return lambda *args, **kwargs: normalised(*args, **kwargs, **how)


def changed(function, **changes):
    """`function`, with some keywords replaced by a function of their value."""
    return lambda *args, **kwargs: function(
        *args, **{name: changes.get(name, lambda v: v)(value) for name, value in kwargs.items()}
    )


def attention(q, k, v, scale=None, order=lambda q, k, scale: q @ k.mT * scale):
    return order(q, k, q.shape[-1] ** -0.5 if scale is None else scale).softmax(-1) @ v


def by_taps(x, w):
    height, width = (x.shape[d] - w.shape[d] + 1 for d in (2, 3))
    return serial(
        rf.einsum("nchw,fc->nfhw", x[..., i : i + height, j : j + width], w[..., i, j])
        for i, j in np.ndindex(*w.shape[2:])
    )


def last_wins(x, dim):
    return x.shape[dim] - 1 - x.flip(dim).argmax(dim)


N = "nn.functional."
HALF = rf.float16

WRONG = {
    # A dropped term.
    "a sum forgets its tail": ("sum", lambda x, dim: in_blocks(x, dim, 8, keeps_tail=False)),
    "a mean counts one more": ("mean", lambda x, d: x.sum(d) / (x.shape[d] + (x.shape[d] > 999))),
    "a scan carries one block": ("cumsum", lambda x, dim: scan_by_blocks(x, dim, carries=False)),
    "amax skips the last": ("amax", lambda x, d: x.narrow(d, 0, x.shape[d] // 4 * 4).amax(d)),
    "linear drops its bias": (N + "linear", lambda x, w, b: F.linear(x, w, b * 0)),
    "addmm ignores beta": ("addmm", changed(rf.addmm, beta=lambda beta: 1)),
    "bmm drops the odd term": (
        "bmm",
        lambda a, b: a[..., : b.shape[1] & ~1] @ b[:, : b.shape[1] & ~1],
    ),
    "a short series for exp": ("exp", lambda x: (1 + x + x * x / 2).where(x.abs() < 0.05, x.exp())),
    "eps outside the root": (
        N + "layer_norm",
        layer_norm(variance=two_pass, root=lambda v, eps: v.sqrt() + eps),
    ),
    "var without its correction": ("var", lambda x, dim: x.var(dim, correction=0)),
    "smoothing ignored": (
        N + "cross_entropy",
        changed(F.cross_entropy, label_smoothing=lambda s: 0),
    ),
    # A narrow accumulator.
    "dot in float16": ("dot", lambda a, b: serial((a * b).unbind()), HALF),
    "a scan in float16": (
        "cumsum",
        lambda x, dim: rf.tensor(np.cumsum(x.numpy(), dim, dtype="float16")),
        HALF,
    ),
    "a mean overflows float16": ("mean", lambda x, dim: x.sum(dim) / x.shape[dim], HALF),
    "float64 through float32": (
        "matmul",
        lambda a, b: (a.float() @ b.float()).double(),
        rf.float64,
    ),
    "a float32 constant": ("deg2rad", lambda x: x * float(np.float32(math.pi / 180)), rf.float64),
    "conv in float16": ("conv2d", lambda x, w, *rest: F.conv2d(x.half().float(), w, *rest)),
    # An ignored stride.
    "add reads densely": ("add", lambda x, y: x + dense(y)),
    "sum reads densely": ("sum", lambda x, dim: dense(x).sum(dim)),
    "mm ignores a transpose": ("mm", lambda a, b: a @ dense(b)),
    "softmax ignores an offset": (
        "softmax",
        lambda x, d: x.as_strided(x.shape, x.stride(), 0).softmax(d),
    ),
    "pooling ignores channels_last": (N + "max_pool2d", lambda x, *a: F.max_pool2d(dense(x), *a)),
    "gather reads densely": ("gather", lambda x, dim, index: dense(x).gather(dim, index)),
    "mul ignores the conj bit": (
        "mul",
        lambda x, y: (x.conj() if x.is_conj() else x) * y,
        rf.complex64,
    ),
    # An unstable formula.
    "log1p by addition": ("log1p", lambda x: (1 + x).log()),
    "tanh from exp": ("tanh", lambda x: 1 - 2 / ((2 * x).exp() + 1)),
    "sigmoid that overflows": ("sigmoid", lambda x: x.exp() / (1 + x.exp())),
    "asinh from log": ("asinh", lambda x: (x + (x * x + 1).sqrt()).log()),
    "hypot by squares": ("hypot", lambda x, y: (x * x + y * y).sqrt()),
    "erfc from erf": ("erfc", lambda x: 1 - x.erf()),
    "logsigmoid by parts": (N + "logsigmoid", lambda x: x.sigmoid().log()),
    "logsumexp without its shift": ("logsumexp", lambda x, dim: x.exp().sum(dim).log()),
    "log_softmax by parts": ("log_softmax", lambda x, dim: x.softmax(dim).log()),
    "layer_norm in one pass": (N + "layer_norm", layer_norm(variance=one_pass)),
    "inv by normal equations": ("linalg.inv", lambda a: rf.linalg.solve(a.mT @ a, a.mT)),
    "attention without its shift": (
        N + "scaled_dot_product_attention",
        lambda q, k, v: F.normalize((q @ k.mT / q.shape[-1] ** 0.5).exp(), 1, -1, 0) @ v,
    ),
    # Another convention.
    "round half up": ("round", lambda x: (x + 0.5).floor()),
    "remainder as fmod": ("remainder", rf.fmod),
    "maximum loses NaN": ("maximum", rf.fmax),
    "argmax takes the last": ("argmax", last_wins),
    "gelu by tanh": (N + "gelu", lambda x: F.gelu(x, approximate="tanh")),
    "a flipped kernel": ("conv1d", lambda x, w, *rest: F.conv1d(x, w.flip(2), *rest)),
    "padding not counted": (
        N + "avg_pool2d",
        lambda *a, **k: F.avg_pool2d(*a[:5], **k | {"count_include_pad": False}),
    ),
    "corners aligned": (
        N + "interpolate",
        lambda *a, **k: F.interpolate(*a, **k | {"align_corners": True}),
    ),
    "repeats overwrite": ("index_add", lambda x, d, i, y: x + rf.zeros_like(x).index_copy(d, i, y)),
    "the upper median": ("median", lambda x: -(-x).median()),
    # A wrong gradient.
    "abs slopes at 0": ("abs", backwards(rf.abs, lambda g, x: g.where(x >= 0, -g))),
    "prod divides by 0": (
        "prod",
        backwards(rf.prod, lambda g, x, d: (g * x.prod(d)).unsqueeze(d) / x),
    ),
    "amax does not share": ("amax", through(rf.amax, lambda x, dim: x.max(dim).values)),
    "softmax's diagonal alone": (
        "softmax",
        backwards(rf.softmax, lambda g, x, dim: g * x.softmax(dim) * (1 - x.softmax(dim))),
    ),
    "a scan's gradient not reversed": ("cumsum", backwards(rf.cumsum, lambda g, x, d: g.cumsum(d))),
    "statistics taken as constant": (
        N + "layer_norm",
        through(F.layer_norm, layer_norm(variance=lambda *a: two_pass(*a).detach())),
    ),
    "gelu's slope by tanh": (N + "gelu", through(F.gelu, lambda x: F.gelu(x, approximate="tanh"))),
    "no conjugate": ("exp", backwards(rf.exp, lambda g, x: g * x.exp()), rf.complex64),
    "repeats overwrite going back": (
        "index_select",
        backwards(rf.index_select, lambda g, x, d, i: rf.zeros_like(x).index_copy(d, i, g)),
    ),
    "inv's gradient not transposed": (
        "linalg.inv",
        backwards(rf.linalg.inv, lambda g, a: -a.inverse() @ g @ a.inverse()),
    ),
}

SOUND = {
    "a sum in blocks": ("sum", lambda x, dim: in_blocks(x, dim, 64)),
    "a mean by the reciprocal": ("mean", lambda x, dim: x.sum(dim) * (1 / x.shape[dim])),
    "a scan in blocks": ("cumsum", scan_by_blocks),
    "a product backwards": ("prod", lambda x, dim: x.flip(dim).prod(dim)),
    "division by the reciprocal": ("div", lambda x, y: (x.double() * (1 / y.double())).float()),
    "rsqrt in two steps": ("rsqrt", lambda x: 1 / x.sqrt()),
    "log10 through log2": ("log10", lambda x: x.log2() * math.log10(2)),
    "silu as a product": (N + "silu", lambda x: x * x.sigmoid()),
    "gelu through erfc": (N + "gelu", lambda x: x * ((x * -math.sqrt(0.5)).erfc() / 2)),
    "layer_norm in two passes": (N + "layer_norm", layer_norm(variance=two_pass)),
    "matmul split along k": ("mm", lambda a, b: a[:, ::2] @ b[::2] + a[:, 1::2] @ b[1::2]),
    "the bias added last": (N + "linear", lambda x, w, b: x @ w.T + b),
    "conv a tap at a time": ("conv2d", by_taps),
    "attention that scales q first": (
        N + "scaled_dot_product_attention",
        lambda q, k, v: attention(q, k, v, order=lambda q, k, scale: (q * scale) @ k.mT),
    ),
    "float16 softmax in float32": ("softmax", lambda x, dim: x.float().softmax(dim).half(), HALF),
    "inv by solving": ("linalg.inv", lambda a: rf.linalg.solve(a.mT, rf.eye(a.shape[-1])).mT),
}


def judged(planted, op, kernel, dtype=rf.float32):
    ran = []

    def counted(*args, **kwargs):
        result = kernel(*args, **kwargs)
        ran.append(True)
        return result

    def is_for_it(case):
        return dtype.name in case.dtypes and case.rule != "large"

    report = planted(op, instead(op, counted, dtype), keep=is_for_it)
    assert ran, "the kernel took no case"
    return report.findings


@pytest.mark.parametrize("name", WRONG)
def test_a_subtly_wrong_kernel_is_caught_by_its_numbers(planted, name):
    verdicts = {each.verdict for each in judged(planted, *WRONG[name])}
    assert verdicts & {"wrong value", "inaccurate", "wrong gradient"}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_kernel_is_not_blamed(planted, name):
    findings = judged(planted, *SOUND[name])
    assert not findings, "\n".join(map(str, findings))
