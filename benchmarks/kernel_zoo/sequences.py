"""More scans, and convolutions along a sequence."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, Group, group, randn, through, wide


@group("gated linear recurrence", BF16, F32)
def gated(dtype):
    def reference(x, log_decay):
        a, state, outputs = wide(log_decay).exp(), 0, []
        b = (-(2 * wide(log_decay)).expm1()).sqrt() * wide(x)
        for t in range(len(x)):
            state = a[t] * state + b[t]
            outputs.append(state)
        return torch.stack(outputs).to(x.dtype)

    def kernel(x, log_decay, how):
        carry, outputs = torch.zeros(x.shape[1]), []
        for number, (u, g) in enumerate(zip(x.split(32), log_decay.float().split(32), strict=True)):
            total = g.cumsum(0)
            total = through(total, BF16) if how == "decays add up in bfloat16" else total
            carry = carry * (how != "one carry is lost" or number != 9)
            b = (-(2 * g).expm1()).sqrt() * u
            outputs.append(total.exp() * (carry + (b * (-total).exp()).cumsum(0)))
            carry = outputs[-1][-2 if how == "carry is a step old" else -1]
        return torch.cat(outputs).to(dtype)

    inputs = [randn(dtype, 384, 512), (-torch.rand(384, 512) * 0.4).to(dtype)]
    wrong = ["decays add up in bfloat16", "one carry is lost", "carry is a step old"]
    return Group(reference, inputs, kernel, ["chunked"], wrong)


@group("state space duality", BF16)
def duality(dtype):
    def reference(x, log_decay, B, C):
        total = log_decay.cumsum(1)
        gaps = total[:, :, None] - total[:, None]
        decay = gaps.masked_fill(~torch.ones(512, 512, dtype=torch.bool).tril(), -torch.inf).exp()
        return ((wide(C) @ wide(B).T * decay) @ wide(x)).to(x.dtype)

    def kernel(x, log_decay, B, C, how):
        def fed(y):
            return y if how == "float32" else through(y, dtype)

        state, outputs = torch.zeros(4, 128, 64), []
        for at in (slice(start, start + 64) for start in range(0, 512, 64)):
            u, b, c, g = x[:, at].float(), B[at].float(), C[at].float(), log_decay[:, at, None]
            total = g.cumsum(1)
            inner = fed((c @ b.T * (total - total.mT).exp()).tril())
            outputs.append(inner @ u + c @ fed(state) * total.exp())
            last = total[:, -2:-1] if how == "state misses a decay" else total[:, -1:]
            state = state * last.exp() + fed(b * (total[:, -1:] - total).exp()).mT @ u
            state = state[[0, 1, 2, 2]] if how == "two heads share a state" else state
        return torch.cat(outputs, 1).to(dtype)

    B, C = (randn(dtype, 512, 128, std=0.3) for _ in "BC")
    inputs = [randn(dtype, 4, 512, 64), -torch.rand(4, 512) * 0.04, B, C]
    wrong = ["state misses a decay", "two heads share a state"]
    return Group(reference, inputs, kernel, ["float32", "tensor cores"], wrong)


@group("causal convolution with SiLU", BF16, F16)
def causal_convolution(dtype):
    def reference(x, weight, bias):
        return F.silu(F.conv1d(x, weight, bias, padding=3, groups=256)[..., :-3])

    def kernel(x, weight, bias, how):
        if how == "PyTorch":
            return reference(x, weight, bias)
        padded = F.pad(x.float(), (3, 0), "circular" if how == "wraps around" else "constant")
        terms = padded.unfold(2, 4, 1) * weight
        if how == "loses a tap at a chunk's start":
            terms[:, :, 1024, 0] = 0
        y = terms.sum(3) + bias[:, None]
        return (F.hardswish(y) if how == "hard swish" else y / (1 + (-y).exp())).to(dtype)

    inputs = [randn(dtype, 2, 256, 2048), randn(dtype, 256, 1, 4, std=0.5), randn(dtype, 256)]
    wrong = ["wraps around", "loses a tap at a chunk's start", "hard swish"]
    return Group(reference, inputs, kernel, ["PyTorch", "fused"], wrong)


@group("long convolution", F32)
def long_convolution(dtype):
    def kernel(x, taps, how):
        size = {"too little padding": 2040, "another length": 2560}.get(how, 2048)
        spectrum = torch.fft.rfft(x, size) * torch.fft.rfft(taps[:, 0].flip(1), size)
        if how == "drops the Nyquist term":
            spectrum[..., -1] = 0
        return torch.fft.irfft(spectrum, size)[..., :1024]

    return Group(
        lambda x, taps: F.conv1d(F.pad(x, (1023, 0)), taps, groups=8),
        [randn(dtype, 2, 8, 1024), randn(dtype, 8, 1, 1024, std=0.03)],
        kernel,
        ["by FFT", "another length"],
        ["too little padding", "drops the Nyquist term"],
    )


@group("advantage estimation", F32)
def advantages(dtype):
    def reference(deltas, is_last):
        running, outputs = 0, []
        for t in reversed(range(deltas.shape[1])):
            running = deltas[:, t] + 0.95 * running * ~is_last[:, t]
            outputs.append(running)
        return torch.stack(outputs[::-1], 1)

    def kernel(deltas, is_last, how):
        a, b = 0.95 * ~(is_last.roll(1, 1) if how == "resets a step late" else is_last), deltas
        a = through(a, F16) if how == "discount in float16" else a
        for span in (1 << level for level in range(7 if how == "too few levels" else 9)):
            b = b + a * F.pad(b[:, span:], (0, span))
            a = a * F.pad(a[:, span:], (0, span))
        return b

    inputs = [randn(dtype, 256, 512), torch.rand(256, 512) < 0.005]
    wrong = ["resets a step late", "discount in float16", "too few levels"]
    return Group(reference, inputs, kernel, ["parallel"], wrong)


@group("cumulative logsumexp", BF16, F32)
def cumulative_logsumexp(dtype):
    def kernel(x, how):
        if how == "shifts by the maximum":
            top = x.float().amax(1, keepdim=True)
            return ((x - top).exp().cumsum(1).log() + top).to(dtype)
        carry, outputs = torch.full((len(x), 1), -torch.inf), []
        for block in x.float().split(32, 1):
            join = torch.maximum if how == "joins by the maximum" else torch.logaddexp
            outputs.append(join(carry, block.logcumsumexp(1)))
            carry = outputs[-1][:, -1:]
            carry = through(carry, BF16) if how == "carry in bfloat16" else carry
        return torch.cat(outputs, 1).to(dtype)

    right, wrong = (
        ["blocks", "shifts by the maximum"],
        ["joins by the maximum", "carry in bfloat16"],
    )
    return Group(lambda x: x.logcumsumexp(1), [randn(dtype, 32, 8192)], kernel, right, wrong)
