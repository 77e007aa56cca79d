"""Quantization, and matrix products with it or with an epilogue."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, FP8, Group, group, narrow_sum, randn, through, wide


@group("product with 4-bit weights", BF16, F16)
def int4(dtype):
    def kernel(x, codes, zeros, scales, how="reference"):
        zeros = zeros + (how == "zero points off by one")
        if how == "one scale is stale":
            scales = torch.cat([scales[:, :-1], scales[:, -2:-1]], 1)
        weight = ((codes - zeros[..., None]).to(wide(x).dtype) * wide(scales)[..., None]).flatten(1)
        if how in ("reference", "zero points off by one", "one scale is stale"):
            return (wide(x) @ weight.T).to(x.dtype)
        weight = weight if how == "scales each group" else through(weight, dtype)
        parts = [a @ b.T for a, b in zip(x.float().split(32, 1), weight.split(32, 1), strict=True)]
        total = narrow_sum(parts, dtype if how == "narrow accumulator" else F32)
        return (total * (0.99 if how == "1% small" else 1)).to(dtype)

    codes, zeros = (
        torch.randint(16, shape, dtype=torch.int8) for shape in ((256, 32, 128), (256, 32))
    )
    return Group(
        kernel,
        [randn(dtype, 16, 4096), codes, zeros, (torch.rand(256, 32) / 100 + 0.01).to(dtype)],
        kernel,
        ["dequantizes to 16 bits", "scales each group"],
        ["zero points off by one", "one scale is stale", "narrow accumulator", "1% small"],
    )


@group("quantization to int8 by token", BF16, F32)
def int8(dtype):
    def kernel(x, how="reference"):
        x = wide(x)
        top = (x if how == "forgets abs" else x.abs()).amax(1, keepdim=True)
        scale = top / (128 if how == "divides by 128" else 127)
        scaled = x * (127 / top) if how == "reciprocal" else x / scale
        if how == "rounds halves away":
            scaled = (scaled.abs() + 0.5).floor() * scaled.sign()
        codes = scaled.trunc() if how == "truncates" else scaled.round()
        return codes.clamp(-128, 127).to(torch.int8), scale

    right, wrong = (
        ["reciprocal", "rounds halves away"],
        ["forgets abs", "divides by 128", "truncates"],
    )
    return Group(kernel, [randn(dtype, 256, 4096)], kernel, right, wrong)


@group("quantization to float8 by block", BF16)
def float8(dtype):
    def kernel(x, how="reference"):
        blocks = wide(x).unflatten(1, (-1, 128))
        scale = blocks.abs().amax(2, keepdim=True) / 448
        scaled = blocks * (1 / scale) if how == "reciprocal" else blocks / scale
        if how == "truncates":
            scaled = (scaled.view(torch.int32) & -(1 << 20)).view(F32)
        if how == "has two bits":
            scaled = through(scaled, torch.float8_e5m2)
        limit = 240 if how == "saturates early" else 448
        return scaled.clamp(-limit, limit).flatten(1).to(FP8), scale

    wrong = ["truncates", "has two bits", "saturates early"]
    return Group(kernel, [randn(dtype, 128, 4096)], kernel, ["reciprocal"], wrong)


@group("product of float8 with row scales", BF16, F32)
def scaled(dtype):
    def reference(a, b, rows, columns):
        return ((a.to(rows.dtype) * rows) @ (b.to(rows.dtype) * columns)).to(dtype)

    def kernel(a, b, rows, columns, how):
        total = torch.zeros(len(a), b.shape[1])
        for x, y in zip(a.float().split(32, 1), b.float().split(32), strict=True):
            total += x @ y
            if how == "14-bit accumulator":
                total = (total.view(torch.int32) & -(1 << 10)).view(F32)
        columns = columns.roll(1) if how == "scales shifted" else columns
        return (total * rows * columns).to(dtype)

    a, b = (randn(F32, *shape, std=50).abs().to(FP8) for shape in ((128, 8192), (8192, 128)))
    scales = [(torch.rand(shape) + 1) / 500 for shape in ((128, 1), (1, 128))]
    wrong = ["14-bit accumulator", "scales shifted"]
    return Group(reference, [a, b, *scales], kernel, ["scales last"], wrong)


@group("MLP with GELU", BF16, F32)
def mlp(dtype):
    def kernel(x, up, bias, down, how="reference"):
        if how == "eager":
            return F.linear(F.gelu(F.linear(x, up, bias)), down)
        x, up, bias, down, stored = *wide(x, up, bias, down), x.dtype
        if how == "last bias dropped":
            bias = F.pad(bias[:-8], (0, 8))
        hidden = x @ up.T + bias
        hidden = hidden * (1.702 * hidden).sigmoid() if how == "quick GELU" else F.gelu(hidden)
        if how != "reference":
            hidden = through(hidden, FP8 if how == "hidden in float8" else dtype)
        return (hidden @ down.T).to(stored)

    shapes = {(128, 512): 1, (2048, 512): 0.04, (2048,): 0.5, (512, 2048): 0.02}
    inputs = [randn(dtype, *shape, std=std) for shape, std in shapes.items()]
    wrong = ["last bias dropped", "quick GELU", "hidden in float8"]
    return Group(kernel, inputs, kernel, ["eager", "fused"], wrong)


@group("convolution of positive data", BF16, F32)
def convolution(dtype):
    def kernel(x, weight, how):
        if how == "PyTorch":
            return F.conv2d(x, weight, padding=1)
        padded = F.pad(x.float(), (1, 1, 1, 1))
        if how == "one corner is not padded":
            padded[..., -1, -1] = padded[..., -2, -2]
        if how == "input in float8":
            padded = through(padded, FP8)
        return (weight.float().flatten(1) @ F.unfold(padded, 3)).unflatten(2, (28, 28)).to(dtype)

    return Group(
        lambda x, weight: F.conv2d(x, weight, padding=1),
        [torch.rand(2, 64, 28, 28).to(dtype), randn(dtype, 64, 64, 3, 3, std=0.04)],
        kernel,
        ["PyTorch", "im2col"],
        ["one corner is not padded", "input in float8"],
    )
