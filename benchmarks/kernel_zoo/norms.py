"""Normalization and gated activations, forward and backward."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, Group, group, narrow_sum, randn, through, wide


@group("layer norm backward", BF16, F32)
def layer_norm_backward(dtype):
    def kernel(grad, x, weight, bias, how):
        grad, x, weight = wide(grad, x, weight)
        centered = x - x.mean(1, keepdim=True)
        rstd = (centered.square().mean(1, keepdim=True) + 1e-5).rsqrt()
        normed, scaled = centered * rstd, grad * weight
        normed = through(normed, dtype) if how == "saves the normed input" else normed
        mean = 0 if how == "lacks the mean's term" else scaled.mean(1, keepdim=True)
        dx = (scaled - mean - normed * (scaled * normed).mean(1, keepdim=True)) * rstd
        terms = (grad * normed)[: -1 if how == "skips the last row" else None]
        dw = narrow_sum(terms, BF16 if how == "narrow accumulator" else F32)
        return dx.to(dtype), dw.to(dtype), grad.sum(0).to(dtype)

    return Group(
        lambda x, weight, bias: F.layer_norm(x, (2048,), weight, bias),
        [randn(dtype, 512, 2048), randn(dtype, 512, 2048, mean=0.5)]
        + [randn(dtype, 2048, std=0.1, mean=mean) for mean in (1, 0)],
        kernel,
        ["fused", "saves the normed input"],
        ["lacks the mean's term", "skips the last row", "narrow accumulator"],
        is_backward=True,
    )


@group("residual and RMS norm with outlier channels", BF16, F16)
def residual_norm(dtype):
    def kernel(x, residual, weight, how="reference"):
        total = wide(x) + wide(residual)
        stream = through(total, dtype) if how == "norms the stored sum" else total
        squares = stream.square()[:, : -64 if how == "skips a tile" else None]
        normed = stream * (squares.sum(1, keepdim=True) / 4096 + 1e-6).rsqrt()
        gain = 1 + wide(weight).roll(1 if how == "weight shifted" else 0)
        if how == "casts before the weight":
            normed, gain = through(normed, dtype), through(gain, dtype)
        output = normed * gain * (1.01 if how == "1% large" else 1)
        if how == "one row 3% large":
            output[77] *= 1.03
        return output.to(x.dtype), total.to(x.dtype)

    residual = randn(F32, 256, 4096)
    residual[:, [5, 4090]] *= 40
    return Group(
        kernel,
        [randn(dtype, 256, 4096), residual.to(dtype), randn(dtype, 4096, std=0.1)],
        kernel,
        ["norms the stored sum", "casts before the weight"],
        ["skips a tile", "weight shifted", "1% large", "one row 3% large"],
    )


@group("group norm far from zero", F32)
def group_norm(dtype):
    def kernel(x, how):
        if how == "PyTorch":
            return F.group_norm(x, 8)
        rows = x.reshape(len(x), 8, -1)
        mean = rows.mean(2, keepdim=True)
        var = rows.var(2, correction=int(how == "unbiased"), keepdim=True)
        if how == "one pass":
            var = rows.square().mean(2, keepdim=True) - mean**2
        spread = var.sqrt() + 1e-3 if how == "eps outside the root" else (var + 1e-5).sqrt()
        return ((rows - mean) / spread).view_as(x)

    return Group(
        lambda x: F.group_norm(x, 8),
        [randn(dtype, 16, 64, 16, 16, mean=100)],
        kernel,
        ["PyTorch", "two passes"],
        ["one pass", "unbiased", "eps outside the root"],
    )


@group("SwiGLU backward", BF16)
def swiglu_backward(dtype):
    def kernel(grad, gate, up, how):
        if how == "eager":
            leaves = [x.clone().requires_grad_() for x in (gate, up)]
            return torch.autograd.grad(F.silu(leaves[0]) * leaves[1], leaves, grad)
        grad, gate, up = wide(grad, gate, up)
        s = (gate.clamp(-3, 3) if how == "clamps the gate" else gate).sigmoid()
        slope = s if how == "lacks a term" else s * (1 + gate * (1 - s))
        dgate, dup = grad * up * slope, grad * gate * s
        if how == "one element is stale":
            dup[-1, -1] = dup[-1, -2] + 0.5
        return dgate.to(dtype), dup.to(dtype)

    return Group(
        lambda gate, up: (F.silu(wide(gate)) * wide(up)).to(gate.dtype),
        [randn(dtype, 128, 5632, std=std) for std in (1, 1.5, 1)],
        kernel,
        ["fused", "eager"],
        ["clamps the gate", "lacks a term", "one element is stale"],
        is_backward=True,
    )


@group("AdamW step", F32)
def adamw(dtype):
    def kernel(p, grad, m, v, how="reference"):
        m = m.lerp(grad, 0.1) if how == "lerp" else 0.9 * m + 0.1 * grad
        v = 0.999 * v + 0.001 * grad * grad
        m = through(m, BF16) if how == "moment in bfloat16" else m
        step = 99 if how == "step off by one" else 100
        root = (v / (1 - 0.999**step) + 1e-8 * (how == "eps inside the root")).sqrt() + 1e-8
        decayed = p if how == "no decay" else p * (1 - 1e-3 * 0.01)
        return decayed - 1e-3 / (1 - 0.9**step) * m / root, m, v

    p, grad, m, v = (randn(dtype, 1 << 20, std=std) for std in (0.02, 1e-3, 1e-3, 1e-3))
    wrong = ["moment in bfloat16", "step off by one", "eps inside the root", "no decay"]
    return Group(kernel, [p, grad, m, v * v], kernel, ["lerp"], wrong)
