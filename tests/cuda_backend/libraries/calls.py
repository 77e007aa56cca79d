"""Calls for each library to take, which the mocks and the real libraries must both get right."""

import numpy as np
from cuda_backend.exact import values_of, whole

import refflow
from refflow import fft, linalg
from refflow.nn import functional as F


def well_posed(*batch, rows=6, columns=6, dtype=refflow.float32):
    """If it is square, it is positive-definite."""
    x = whole(*batch, 9, 9, dtype=dtype) / 8
    return (x + x.mT + refflow.arange(4, 40, 4).diag_embed())[..., :rows, :columns].clone()


def product_of(factors):
    u, values, vh = factors
    return u[..., : values.shape[-1]] * values.unsqueeze(-2) @ vh[..., : values.shape[-1], :]


SOLVERS = {
    "cholesky": lambda a: linalg.cholesky(a.triu(), upper=True),
    "cholesky_inverse": lambda a: refflow.cholesky_inverse(a),
    "lu_factor": lambda a: linalg.lu_factor(a.flip(1)[..., :4])[0],
    "solve": lambda a: linalg.solve(a[0].flip(0), a[..., :3]),
    "lower unit": lambda a: linalg.solve_triangular(a, a[0], upper=False, unitriangular=True),
    "upper right": lambda a: linalg.solve_triangular(a, a[:, :2], upper=True, left=False),
    "det": lambda a: linalg.det(a.flip(1)),
    "slogdet": lambda a: refflow.stack(linalg.slogdet(a.flip(1))),
    "eigh": lambda a: linalg.eigh(a.triu(), "U")[1].abs(),
    "svd of wide": lambda a: product_of(linalg.svd(a[:, :4])),
    "svdvals": lambda a: linalg.svdvals(a[..., :4]),
    "qr of tall": lambda a: refflow.cat(linalg.qr(a[..., :4], "complete"), -1).abs(),
    "qr of wide": lambda a: refflow.cat(linalg.qr(a[:, :4]), -1).abs(),
}
TRANSFORMS = {
    "fft": lambda x: fft.fft(refflow.complex(x, x.flip(0)).conj(), dim=1, norm="ortho"),
    "ifft2": lambda x: fft.ifft2(refflow.complex(x, x.flip(0))),
    "rfftn": lambda x: fft.rfftn(x[1:], dim=(2, 1)),
    "irfft": lambda x: fft.irfft(refflow.complex(x, x.flip(0)), dim=1),
    "odd irfft": lambda x: fft.irfft(refflow.complex(x, x.flip(0)), 7),
}


def attention(query, key, value):
    leaves = [x.transpose(1, 2).requires_grad_() for x in (query, key, value)]
    y = F.scaled_dot_product_attention(*leaves, is_causal=True, enable_gqa=True)
    return refflow.cat([y, *refflow.autograd.grad(y, leaves, leaves[0].detach())], 1)


def heads():
    return [
        whole(1, 64, n, 64, dtype=refflow.bfloat16, seed=at) / 4 for at, n in enumerate([2, 1, 1])
    ]


def assert_near_reference(function, *inputs, roundings=100):
    with refflow.set_backend("reference"):
        expected = values_of(function(*(x.clone() for x in inputs)))
    found = function(*(x.cuda() for x in inputs))
    allowed = roundings * refflow.finfo(found.dtype).eps * np.abs(expected).max()
    np.testing.assert_allclose(values_of(found), expected, rtol=0, atol=allowed)
