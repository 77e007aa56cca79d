"""Products and casts in more quantized formats."""

import torch

from kernel_zoo.kit import BF16, F16, F32, FP8, Group, group, randn, through, wide


@group("product of NVFP4", BF16)
def nvfp4(dtype):
    def decoded(codes, scales, largest=6.0):
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, largest])
        return (torch.cat([sizes, -sizes])[codes.long()] * scales.float()).flatten(1)

    def reference(a, a_scales, b, b_scales, alpha):
        x, y = (decoded(*pair).to(alpha.dtype) for pair in ((a, a_scales), (b, b_scales)))
        return (x @ y.T * alpha).to(dtype)

    def kernel(a, a_scales, b, b_scales, alpha, how):
        if how == "blocks of 32":
            b_scales = b_scales.float()[:, ::2].repeat_interleave(2, 1)
        x, y = decoded(a, a_scales, 5.5 if how == "wrong largest code" else 6), decoded(b, b_scales)
        if how == "scales an operand":
            return (through(x * alpha, dtype) @ y.T).to(dtype)
        parts = [p @ q.T for p, q in zip(x.split(64, 1), y.split(64, 1), strict=True)]
        return (sum(parts[how == "skips the first tile" :]) * alpha).to(dtype)

    def operand(rows):
        codes = torch.randint(16, (rows, 448, 16), dtype=torch.uint8)
        return codes, (torch.rand(rows, 448, 1) * 3 + 1).to(FP8)

    return Group(
        reference,
        [*operand(64), *operand(192), torch.tensor(0.0013)],
        kernel,
        ["tiles", "scales an operand"],
        ["blocks of 32", "wrong largest code", "skips the first tile"],
    )


@group("product with a codebook", BF16, F16)
def codebook(dtype):
    def kernel(x, codes, levels, scales, how="reference"):
        levels = through(levels, FP8) if how == "levels in float8" else levels
        if how == "last nibbles swapped":
            codes = torch.cat(
                [codes[:, :-1], codes[:, -1:].view(-1, 1, 32, 2).flip(3).flatten(2)], 1
            )
        weight = (levels[codes.long()] * scales).flatten(1).to(wide(x).dtype)
        if how == "dequantizes in 16 bits":
            weight = (levels.to(dtype)[codes.long()] * scales.to(dtype)).flatten(1).float()
        elif how != "reference":
            weight = through(weight, dtype)
        return (wide(x) @ weight.T).to(x.dtype)

    levels = torch.special.ndtri(torch.linspace(0.03, 0.97, 16))
    codes = torch.randint(16, (512, 64, 64), dtype=torch.uint8)
    return Group(
        kernel,
        [randn(dtype, 4, 4096), codes, levels / levels[-1], torch.rand(512, 64, 1) / 50 + 0.03],
        kernel,
        ["rounds the weights", "dequantizes in 16 bits"],
        ["levels in float8", "last nibbles swapped"],
    )


@group("product of int8 with zero points", BF16, F32)
def asymmetric(dtype):
    def reference(a, zeros, a_scales, b, b_scales, bias):
        x = (a.to(a_scales.dtype) - zeros) * a_scales
        return (x @ (b * b_scales) + bias).to(dtype)

    def kernel(a, zeros, a_scales, b, b_scales, bias, how):
        total = a.double() @ b.double()
        sums = b[: -16 if how == "column sums skip a tile" else None].sum(0)
        total = (total - zeros * sums).float()
        total = total.clamp(-32768, 32767) if how == "saturates at 16 bits" else total
        if how == "bias before the scales":
            return ((total + bias) * a_scales * b_scales).to(dtype)
        return (total * (a_scales * b_scales) + bias).to(dtype)

    a, b = (
        torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((96, 4096), (4096, 160))
    )
    a_scales, b_scales = ((torch.rand(shape) + 1) / 1000 for shape in ((96, 1), (160,)))
    zeros = torch.randint(-20, 20, (96, 1), dtype=torch.int32)
    wrong = ["column sums skip a tile", "saturates at 16 bits", "bias before the scales"]
    inputs = [a, zeros, a_scales, b, b_scales, randn(F32, 160, std=0.1)]
    return Group(reference, inputs, kernel, ["integer accumulator"], wrong)


@group("quantization to MXFP8", BF16)
def mxfp8(dtype):
    def kernel(x, how="reference"):
        blocks = wide(x).unflatten(1, (-1, 32))
        top = blocks[..., : 16 if how == "half of each block" else None].abs().amax(2, keepdim=True)
        exponent = top.log2().round() if how == "rounds the exponent" else top.log2().floor()
        if how == "reads the exponent's bits":
            exponent = (top.view(torch.int32) >> 23).float() - 127
        scaled = (blocks * (8 - exponent).exp2()).clamp(-448, 448)
        if how == "flushes small codes":
            scaled = scaled * (scaled.abs() >= 2)
        return scaled.flatten(1).to(FP8), (exponent + 119).to(torch.uint8)

    wrong = ["half of each block", "rounds the exponent", "flushes small codes"]
    return Group(kernel, [randn(dtype, 128, 4096)], kernel, ["reads the exponent's bits"], wrong)


@group("grouped product", BF16)
def grouped(dtype):
    sizes = [130, 0, 257, 1, 124]

    def reference(x, weights):
        return torch.cat([rows @ w for rows, w in zip(x.split(sizes), weights, strict=True)])

    def kernel(x, weights, how):
        owner = torch.arange(5).repeat_interleave(torch.tensor(sizes))
        if how == "the empty group takes a row":
            owner[130] = 1
        halves = [
            x[:, at].float() @ weights[:, at].float() for at in (slice(512), slice(512, None))
        ]
        if how == "16-bit partial results":
            halves = [through(each, dtype) for each in halves]
        output = sum(halves)[owner, torch.arange(512)]
        if how == "one tile is added 1.05 times":
            output[256:272, 64:80] *= 1.05
        return output.to(dtype)

    return Group(
        reference,
        [randn(dtype, 512, 1024), randn(dtype, 5, 1024, 256, std=0.03)],
        kernel,
        ["split-K", "16-bit partial results"],
        ["the empty group takes a row", "one tile is added 1.05 times"],
    )
