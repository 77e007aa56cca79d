"""Attention's variants, and its backward pass."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, FP8, Group, group, narrow_sum, randn, through, wide


def causal(n):
    return torch.ones(n, n, dtype=torch.bool).tril()


@group("attention backward", BF16, F16, F32)
def backward(dtype):
    def kernel(grad, q, k, v, how):
        if how == "PyTorch":
            leaves = [x.clone().requires_grad_() for x in (q, k, v)]
            output = F.scaled_dot_product_attention(*leaves, is_causal=True)
            return torch.autograd.grad(output, leaves, grad)
        grad, q, k, v = wide(grad, q, k, v)
        scale = q.shape[-1] ** -0.5
        scores = (q @ k.mT * scale).masked_fill(~causal(q.shape[-2]), -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True)
        output = through(through((scores - lse).exp(), dtype) @ v, dtype)
        p = (scores - (through(lse, BF16) if how == "lse in bfloat16" else lse)).exp()
        delta = (grad * output).sum(-1, keepdim=True)
        if how == "last rows lack delta":
            delta[..., -16:, :] = 0
        ds = through(p * (grad @ v.mT - delta), dtype)
        dq, dk, dv = ds @ k * scale, ds.mT @ q * scale, through(p, dtype).mT @ grad
        if how == "dk skips the last query":
            dk = ds[..., :-1, :].mT @ q[..., :-1, :] * scale
        return tuple(x.to(dtype) for x in (dq * (1.01 if how == "dq 1% large" else 1), dk, dv))

    return Group(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [randn(dtype, 1, 2, 512, 64) for _ in range(4)],
        kernel,
        ["flash", "PyTorch"],
        ["lse in bfloat16", "last rows lack delta", "dk skips the last query", "dq 1% large"],
        is_backward=True,
    )


@group("capped attention with ALiBi", BF16, F16)
def capped(dtype):
    def attend(q, k, v, how="reference"):
        q, k, v = wide(q, k, v)
        n, scale = q.shape[1], q.shape[-1] ** -0.5
        scores = through(q * scale, dtype) @ k.mT if how == "scales q" else q @ k.mT * scale
        cap = 50 if how == "cap of 50" else 30
        behind = torch.arange(n)[:, None] - torch.arange(n)
        slopes = 2.0 ** -(torch.arange(len(q)) + (4 if how == "wrong slopes" else 3))
        scores = cap * (scores / cap).tanh() - slopes[:, None, None] * behind / 16
        window = 257 if how == "window too wide" else 256
        p = scores.masked_fill((behind < 0) | (behind >= window), -torch.inf).softmax(-1)
        output = (p if how == "reference" else through(p, dtype)) @ v
        return (output * (1.01 if how == "1% large" else 1)).to(
            dtype if how != "reference" else v.dtype
        )

    return Group(
        lambda q, k, v: attend(q, k, v).to(q.dtype),
        [randn(dtype, 2, 768, 128, std=std) for std in (3, 1, 1)],
        attend,
        ["rounds P", "scales q"],
        ["cap of 50", "wrong slopes", "window too wide", "1% large"],
    )


@group("split decoding with its logsumexp", BF16)
def decoding(dtype):
    def reference(q, k, v):
        scores = wide(q) @ wide(k).mT * 128**-0.5
        return (scores.softmax(-1) @ wide(v)).to(q.dtype), scores.logsumexp(-1)

    def kernel(q, k, v, how):
        if how == "eager":
            scores = q @ k.mT * 128**-0.5
            return scores.softmax(-1) @ v, scores.float().logsumexp(-1)
        k = through(k, FP8) if how == "keys in float8" else k.float()
        scores = torch.stack((q.float() @ k.mT * 128**-0.5).chunk(128, -1))
        lse = scores.logsumexp(-1, keepdim=True)
        parts = through((scores - lse).exp(), dtype) @ torch.stack(v.float().chunk(128, 1))
        parts = through(parts, dtype) if how == "stores partial outputs" else parts
        weights = (through(lse, BF16) if how == "lse in bfloat16" else lse).softmax(0)
        terms = parts / 128 if how == "unweighted" else parts * weights
        output = narrow_sum(terms, BF16 if how == "narrow accumulator" else F32)
        total = lse.logsumexp(0)[..., 0] * (1.4427 if how == "lse in base 2" else 1)
        return output.to(dtype), total

    return Group(
        reference,
        [randn(dtype, 2, n, 128) for n in (8, 8192, 8192)],
        kernel,
        ["split", "stores partial outputs", "eager"],
        ["keys in float8", "lse in bfloat16", "unweighted", "narrow accumulator", "lse in base 2"],
    )
