"""Fused layers of language and vision models."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, FP8, Group, group, narrow_sum, randn, through, wide


@group("attention with sinks and a window", BF16, F16)
def sinks(dtype):
    def visible(window):
        distance = torch.arange(512)[:, None] - torch.arange(512)
        return (distance >= 0) & (distance < window)

    def reference(q, k, v, sink):
        (q, k, v, sink), stored = wide(q, k, v, sink), q.dtype
        scores = (q @ k.mT / 8).masked_fill(~visible(128), -torch.inf)
        scores = torch.cat([scores, sink[:, None, None].expand(-1, 512, 1)], -1)
        return (scores.softmax(-1)[..., :-1] @ v).to(stored)

    def kernel(q, k, v, sink, how):
        q, k, v, sink = wide(q, k, v, sink)
        q = through(q / 8, dtype) if how == "scaled queries" else q / 8
        mask = visible(129 if how == "window too long" else 128)
        sink = sink.roll(1) if how == "another head's sink" else sink
        top, result = sink[:, None, None].expand(-1, 512, 1), torch.zeros_like(v)
        total = torch.full_like(top, how != "no sink")
        for at in range(0, 512, 64):
            keys = slice(at, at + 64)
            scores = (q @ k[:, keys].mT).masked_fill(~mask[:, keys], -torch.inf)
            new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
            weights, fade = (scores - new_top).exp(), (top - new_top).exp()
            total, top = total * fade + weights.sum(-1, keepdim=True), new_top
            result = result * fade + through(weights, dtype) @ v[:, keys]
        return (result / total).to(dtype)

    inputs = [*randn(dtype, 3, 4, 512, 64), randn(dtype, 4, mean=1)]
    wrong = ["window too long", "another head's sink", "no sink"]
    return Group(reference, inputs, kernel, ["online", "scaled queries"], wrong)


@group("adaptive layer norm", BF16, F32)
def adaptive_norm(dtype):
    def reference(x, scale, shift):
        (x, scale, shift), stored = wide(x, scale, shift), x.dtype
        return (F.layer_norm(x, [1152], eps=1e-6) * (1 + scale) + shift).to(stored)

    def kernel(x, scale, shift, how):
        x, scale, shift = wide(x, scale, shift)
        width = 2048 if how == "mean over the padding" else 1152
        mean = x.sum(-1, keepdim=True) / width
        variance = (x - mean).square().mean(-1, keepdim=True)
        if how == "mean of squares":
            variance = x.square().mean(-1, keepdim=True) - mean**2
        if how == "last block left out":
            variance = (x - mean)[..., :1024].square().mean(-1, keepdim=True)
        shift = shift[:1] if how == "first sample's shift" else shift
        return ((x - mean) * (variance + 1e-6).rsqrt() * (1 + scale) + shift).to(dtype)

    inputs = [randn(dtype, 2, 256, 1152, mean=0.3), *randn(dtype, 2, 2, 1, 1152, std=0.3)]
    wrong = ["mean over the padding", "last block left out", "first sample's shift"]
    return Group(reference, inputs, kernel, ["two passes", "mean of squares"], wrong)


@group("GeGLU backward", BF16, F16)
def geglu_backward(dtype):
    def reference(gate, up):
        return (F.gelu(wide(gate), approximate="tanh") * wide(up)).to(gate.dtype)

    def kernel(grad, gate, up, how):
        grad, x, up = wide(grad, gate, up)
        tanh = (0.7978845608 * (x + 0.044715 * x**3)).tanh()
        cubic = 0.044715 * (1 if how == "cube's factor lost" else 3)
        slope = 0.5 * (1 + tanh) + 0.5 * x * (1 - tanh**2) * 0.7978845608 * (1 + cubic * x**2)
        value = 0.5 * x * (1 + tanh)
        value = through(value, dtype) if how == "saved activation" else value
        value = x * (1.702 * x).sigmoid() if how == "sigmoid approximation" else value
        return (grad * up * slope).to(dtype), (grad * value).to(dtype)

    right, wrong = ["fused", "saved activation"], ["cube's factor lost", "sigmoid approximation"]
    return Group(reference, list(randn(dtype, 3, 128, 4096)), kernel, right, wrong, True)


@group("low-rank adapter", BF16, F16)
def low_rank(dtype):
    def reference(x, weight, down, up):
        (x, weight, down, up), stored = wide(x, weight, down, up), x.dtype
        return (x @ weight.T + 2 * (x @ down.T @ up.T)).to(stored)

    def kernel(x, weight, down, up, how):
        if how == "PyTorch":
            return x @ weight.T + 2 * (x @ down.T @ up.T)
        x, weight, down, up = wide(x, weight, down, up)
        rank = 15 if how == "last rank lost" else 16
        inner = through(x @ down[:rank].T, FP8 if how == "float8 between" else dtype)
        base = x @ weight.T
        if how == "narrow accumulator":
            pairs = zip(x.split(16, 1), weight.split(16, 1), strict=True)
            base = narrow_sum([a @ b.T for a, b in pairs], dtype)
        return (base + 2 * inner @ up[:, :rank].T).to(dtype)

    weights = [randn(dtype, *shape, std=0.03) for shape in [(256, 4096), (16, 4096)]]
    inputs = [randn(dtype, 64, 4096), *weights, randn(dtype, 256, 16, std=0.1)]
    wrong = ["last rank lost", "float8 between", "narrow accumulator"]
    return Group(reference, inputs, kernel, ["fused", "PyTorch"], wrong)


@group("merging partial attention", BF16, F32)
def merging(dtype):
    def reference(parts, lse):
        return (lse.softmax(0)[..., None] * wide(parts)).sum(0).to(parts.dtype), lse.logsumexp(0)

    def kernel(parts, lse, how):
        lse = through(lse, BF16) if how == "statistics in bfloat16" else lse
        if how == "in pairs":
            result, total = parts[0].float(), lse[0]
            for part, other in zip(parts[1:], lse[1:], strict=True):
                result = result - (other - total).sigmoid()[:, None] * (result - part)
                total = total - F.logsigmoid(total - other)
            return result.to(dtype), total
        top = lse.amax(0)
        weights = (lse - top).exp2() if how == "wrong base" else (lse - top).exp()
        result = (weights[..., None] * parts).sum(0) / weights.sum(0)[:, None]
        return result.to(dtype), top + weights.sum(0).log()

    inputs = [randn(dtype, 8, 512, 128), randn(F32, 8, 512, mean=8)]
    wrong = ["statistics in bfloat16", "wrong base"]
    return Group(reference, inputs, kernel, ["at once", "in pairs"], wrong)


@group("ternary weights", BF16, F16)
def ternary(dtype):
    def reference(x, packed, scale):
        weight = torch.stack([(packed >> bit) & 3 for bit in (0, 2, 4, 6)], -1).flatten(1)
        return (wide(x) @ (weight.to(wide(x).dtype) - 1).T * scale).to(x.dtype)

    def kernel(x, packed, scale, how):
        bits = (0, 2, 6, 4) if how == "fields swapped" else (0, 2, 4, 6)
        weight = torch.stack([(packed >> bit) & 3 for bit in bits], -1).flatten(1).float()
        total = x.float() @ (weight - 1).T
        if how in ("offset afterwards", "offset misses a term"):
            row_sums = x[:, int(how == "offset misses a term") :].float().sum(1, keepdim=True)
            total = x.float() @ weight.T - row_sums
        return (total * scale * (128 / 126 if how == "wrong range" else 1)).to(dtype)

    fields = torch.randint(3, (512, 1024, 4)) << torch.arange(0, 8, 2)
    inputs = [randn(dtype, 16, 4096), fields.sum(-1).byte(), torch.rand(512) / 50 + 0.01]
    wrong = ["fields swapped", "offset misses a term", "wrong range"]
    return Group(reference, inputs, kernel, ["unpacked", "offset afterwards"], wrong)


@group("preference loss", BF16, F32)
def preference(dtype):
    def reference(logits, tokens, baseline):
        chosen = wide(logits).log_softmax(-1).gather(-1, tokens[..., None]).sum((-1, -2))
        return -F.logsigmoid(0.1 * (chosen[0] - chosen[1] - baseline))

    def kernel(logits, tokens, baseline, how):
        logits = logits.float()
        lse = logits[..., : 3968 if how == "tail of the vocabulary lost" else None].logsumexp(-1)
        each = logits.gather(-1, tokens[..., None])[..., 0] - lse
        each = through(each, BF16) if how == "log-probabilities in bfloat16" else each
        chosen = each[..., :-1].sum(-1) if how == "last token lost" else each.sum(-1)
        margin = (each[0] - each[1]).sum(-1) if how == "differences" else chosen[0] - chosen[1]
        return F.softplus(0.1 * (baseline - margin))

    inputs = [randn(dtype, 2, 8, 32, 4000, std=2), torch.randint(4000, (2, 8, 32)), torch.randn(8)]
    wrong = ["tail of the vocabulary lost", "log-probabilities in bfloat16", "last token lost"]
    return Group(reference, inputs, kernel, ["fused", "differences"], wrong)


@group("gated linear recurrence backward", BF16, F32)
def recurrence_backward(dtype):
    def states(gate, x):
        found = [torch.zeros_like(x[0])]
        for a, b in zip(gate, x, strict=True):
            found.append(a * found[-1] + b)
        return torch.stack(found)

    def reference(gate, x):
        return states(*wide(gate, x))[1:].to(x.dtype)

    def kernel(grad, gate, x, how):
        grad, gate, x = wide(grad, gate, x)
        history = states(gate, x)
        history = through(history, dtype) if how == "saved states" else history
        carry, grads = 0, []
        for t in reversed(range(len(x))):
            grads.insert(0, grad[t] + carry)
            carry = grads[0] * gate[t - (how == "gate of the wrong step")]
            carry = 0 if how == "carry lost between chunks" and t == 128 else carry
        grads = torch.stack(grads)
        before = history[1:] if how == "state of the wrong step" else history[:-1]
        return (grads * before).to(dtype), grads.to(dtype)

    gate = randn(F32, 256, 256, mean=3).sigmoid().to(dtype)
    inputs = [randn(dtype, 256, 256), gate, randn(dtype, 256, 256)]
    wrong = ["gate of the wrong step", "carry lost between chunks", "state of the wrong step"]
    return Group(reference, inputs, kernel, ["recomputed", "saved states"], wrong, True)


@group("depthwise convolution backward", BF16, F32)
def depthwise_backward(dtype):
    def reference(x, weight):
        return F.conv2d(*wide(x, weight), padding=3, groups=32).to(x.dtype)

    def kernel(grad, x, weight, how):
        grad, x, weight = wide(grad, x, weight)
        flipped = weight.flip(2) if how == "flipped along one dim" else weight.flip(2, 3)
        padded = F.pad(x, [3] * 4, "replicate" if how == "clamped at the border" else "constant")
        windows = padded.unfold(2, 28, 1).unfold(3, 28, 1)
        each = torch.einsum("ncijhw,nchw->ncij", windows, grad)
        each = through(each, dtype) if how == "partial sums stored" else each
        total = each[: 7 if how == "last image lost" else 8].sum(0)
        return F.conv2d(grad, flipped, padding=3, groups=32).to(dtype), total[:, None].to(dtype)

    inputs = [*randn(dtype, 2, 8, 32, 28, 28), randn(dtype, 32, 1, 7, 7, std=0.1)]
    wrong = ["flipped along one dim", "clamped at the border", "last image lost"]
    return Group(reference, inputs, kernel, ["direct", "partial sums stored"], wrong, True)


@group("contrastive loss backward", BF16, F32)
def contrastive_backward(dtype):
    def reference(images, texts):
        scores, labels = 14 * wide(images) @ wide(texts).T, torch.arange(len(images))
        return F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)

    def kernel(grad, images, texts, how):
        images, texts = wide(images, texts)
        scores = 14 * (images @ texts.T)
        columns = scores.softmax(1).T if how == "rows for columns" else scores.softmax(0)
        count = 504 if how == "wrong count" else 512
        slope = (scores.softmax(1) + columns - 2 * torch.eye(512)) * (14 * grad / count)
        slope = through(slope, dtype) if how == "tensor cores" else slope
        return (slope @ texts).to(dtype), (slope.T @ images).to(dtype)

    images = F.normalize(torch.randn(512, 256))
    texts = F.normalize(images + torch.randn(512, 256) / 8)
    inputs = [torch.tensor(1.0), images.to(dtype), texts.to(dtype)]
    right, wrong = ["float32", "tensor cores"], ["rows for columns", "wrong count"]
    return Group(reference, inputs, kernel, right, wrong, True)


@group("normalized queries with a rotation", BF16, F16)
def query_norm(dtype):
    def rotated(x, angles):
        a, b = x.chunk(2, -1)
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def reference(q, weight, angles):
        return rotated(F.rms_norm(wide(q), [128], wide(weight), 1e-6), angles).to(q.dtype)

    def kernel(q, weight, angles, how):
        q, weight = wide(q, weight)
        dims = (-1, -2) if how == "norm across heads" else -1
        q = q * (q.square().mean(dims, keepdim=True) + 1e-6).rsqrt()
        angles = through(angles, F16) if how == "angles in float16" else angles
        if how == "weight after the rotation":
            return (rotated(q, angles) * weight).to(dtype)
        q = through(q * weight, dtype) if how == "two kernels" else q * weight
        return rotated(q, angles).to(dtype)

    angles = torch.arange(512)[:, None] * 1e6 ** (-torch.arange(64) / 64)
    inputs = [randn(dtype, 512, 8, 128), randn(dtype, 128, std=0.05, mean=1), angles]
    wrong = ["norm across heads", "angles in float16", "weight after the rotation"]
    return Group(reference, inputs, kernel, ["fused", "two kernels"], wrong)
