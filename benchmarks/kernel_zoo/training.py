"""More backward passes, losses and optimizers from the training of large models."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, F32, Group, group, narrow_sum, randn, through, wide


def by_autograd(function, grad, *inputs):
    leaves = [x.clone().requires_grad_() for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


@group("RMS norm backward", BF16, F16)
def rms_norm_backward(dtype):
    def reference(x, weight):
        normed = wide(x) * (wide(x).square().mean(1, keepdim=True) + 1e-6).rsqrt()
        return (normed * wide(weight)).to(x.dtype)

    def kernel(grad, x, weight, how):
        if how == "autograd":
            return by_autograd(reference, grad, x, weight)
        scaled = (grad * weight).float() if how == "multiplies in 16 bits" else grad * wide(weight)
        grad, x = wide(grad, x)
        rstd = (x.square().mean(1, keepdim=True) + 1e-6).rsqrt()
        dot = (scaled * x).mean(1, keepdim=True) * (how != "lacks the projection")
        dx = rstd * (scaled - x * rstd**2 * dot)
        blocks = (grad * x * rstd).view(64, -1, 3072).sum(1)
        dw = blocks[: -1 if how == "loses a block of rows" else None].sum(0)
        return dx.to(dtype), (dw * (1.01 if how == "dw 1% large" else 1)).to(dtype)

    return Group(
        reference,
        [randn(dtype, 256, 3072), randn(dtype, 256, 3072), randn(dtype, 3072, std=0.1, mean=1)],
        kernel,
        ["fused", "autograd", "multiplies in 16 bits"],
        ["lacks the projection", "loses a block of rows", "dw 1% large"],
        is_backward=True,
    )


@group("softmax backward", BF16, F32)
def softmax_backward(dtype):
    def kernel(grad, x, how):
        if how == "PyTorch":
            return by_autograd(lambda x: x.softmax(1), grad, x)
        y, grad = through(x.float().softmax(1), dtype), grad.float()
        dot = (y * grad)[:, : 4096 if how == "dot skips the tail" else None].sum(1, keepdim=True)
        dot = dot.roll(1, 0) if how == "dot of another row" else dot
        return (y * (grad - dot)).to(dtype)

    return Group(
        lambda x: x.softmax(1),
        [randn(dtype, 128, 4500), randn(dtype, 128, 4500, std=2)],
        kernel,
        ["PyTorch", "from the saved output"],
        ["dot skips the tail", "dot of another row"],
        is_backward=True,
    )


@group("batch norm in training", BF16, F32)
def batch_norm(dtype):
    def reference(x, weight):
        var, mean = torch.var_mean(wide(x), (0, 2, 3), correction=0, keepdim=True)
        return ((wide(x) - mean) * (var + 1e-5).rsqrt() * weight).to(x.dtype), var.flatten()

    def kernel(x, weight, how):
        seen = x.float()[: -1 if how == "skips the last image" else None]
        variances, means = torch.var_mean(seen, (2, 3), correction=0, keepdim=True)
        mean, var = means.mean(0), variances.mean(0)
        if how != "lacks the variance of the means":
            var = var + (means - mean).square().mean(0)
        scale = (var + 1e-5).rsqrt() * weight
        y = x * scale - mean * scale if how == "folds the mean" else (x - mean) * scale
        return y.to(dtype), var.flatten()

    return Group(
        reference,
        [randn(dtype, 32, 32, 28, 28, mean=0.5), randn(F32, 32, 1, 1, std=0.2, mean=1)],
        kernel,
        ["merges partial moments", "folds the mean"],
        ["skips the last image", "lacks the variance of the means"],
    )


@group("capped cross entropy with z-loss, backward", BF16, F32)
def z_loss(dtype):
    def reference(logits, target):
        x = 30 * (wide(logits) / 30).tanh()
        return F.cross_entropy(x, target) + 1e-3 * x.logsumexp(1).square().mean()

    def kernel(grad, logits, target, how):
        t = (logits.float() / 30).tanh()
        if how == "tanh from a sigmoid":
            t = 2 * (logits.float() / 15).sigmoid() - 1
        lse = (30 * t).logsumexp(1, keepdim=True)
        p = (30 * t - lse).exp() * (1 + (1e-3 if how == "z-loss halved" else 2e-3) * lse)
        p[torch.arange(len(p)), target] -= 1
        slope = 1 if how == "lacks the cap's slope" else 1 - t * t
        return (p * slope * grad / len(p)).to(dtype)

    return Group(
        reference,
        [torch.tensor(1.0), randn(dtype, 32, 50257, std=3), torch.randint(50257, (32,))],
        kernel,
        ["fused", "tanh from a sigmoid"],
        ["z-loss halved", "lacks the cap's slope"],
        is_backward=True,
    )


@group("clipped policy loss", BF16)
def policy(dtype):
    def kernel(logits, tokens, old, advantages, how="reference"):
        x = wide(logits) / (1 if how == "ignores the temperature" else 0.9)
        if how == "reference":
            logp = x.log_softmax(1).gather(1, tokens)
        else:
            parts = torch.stack([part.logsumexp(1) for part in x.split(4096, 1)], 1)
            logp = x.gather(1, tokens) - parts.logsumexp(1, keepdim=True)
        logp = through(logp, BF16) if how == "log-probabilities in bfloat16" else logp
        ratio = (logp - old).exp()
        clipped = ratio.clamp(0.8, 1.2 if how == "symmetric clip" else 1.28)
        return -torch.minimum(ratio * advantages, clipped * advantages)

    logits, tokens = randn(dtype, 96, 32000, std=2), torch.randint(32000, (96, 1))
    old = (logits.float() / 0.9).log_softmax(1).gather(1, tokens) + randn(F32, 96, 1, std=0.2)
    wrong = ["ignores the temperature", "log-probabilities in bfloat16", "symmetric clip"]
    return Group(kernel, [logits, tokens, old, randn(F32, 96, 1)], kernel, ["chunked"], wrong)


@group("focal loss", F16, F32)
def focal(dtype):
    def reference(logits, target):
        x = wide(logits)
        miss = torch.where(target, (-x).sigmoid(), x.sigmoid())
        losses = F.binary_cross_entropy_with_logits(x, target.to(x.dtype), reduction="none")
        return (miss.square() * losses).sum(1)

    def kernel(logits, target, how):
        z = torch.where(target, -logits.float(), logits.float())
        z = z.clamp(max=4) if how == "clamps the logits" else z
        terms = z.sigmoid() ** (1.98 if how == "exponent off" else 2) * F.softplus(z)
        blocks = terms.view(len(z), -1, 32).sum(2).T
        return narrow_sum(blocks, F16 if how == "narrow accumulator" else F32)

    inputs = [randn(dtype, 64, 8192, std=2), torch.rand(64, 8192) < 0.05]
    wrong = ["clamps the logits", "exponent off", "narrow accumulator"]
    return Group(reference, inputs, kernel, ["blocks"], wrong)


@group("embedding backward", BF16)
def embedding(dtype):
    def kernel(grad, table, tokens, how):
        total = torch.zeros(table.shape, dtype=dtype if how == "16-bit atomics" else F32)
        if how == "duplicates overwrite":
            total[tokens] = grad.float()
        else:
            for row, token in zip(grad, tokens.tolist(), strict=True):
                total[token] += row
        if how != "padding gets a gradient":
            total[0] = 0
        return total.to(dtype)

    tokens = (torch.rand(4096) ** 4 * 1000).long()
    return Group(
        lambda table, tokens: F.embedding(tokens, table, padding_idx=0),
        [randn(dtype, 4096, 256), randn(dtype, 1000, 256), tokens],
        kernel,
        ["float32 atomics"],
        ["16-bit atomics", "duplicates overwrite", "padding gets a gradient"],
        is_backward=True,
    )


@group("Newton-Schulz step", BF16)
def newton_schulz(dtype):
    def kernel(x, how="reference"):
        def fed(y):
            return y if how in ("reference", "float32") else through(y, dtype)

        y = wide(x)
        gram = fed(y @ y.T)
        gram = gram.tril() + gram.tril().T if how == "mirrors the diagonal too" else gram
        polynomial = fed(-4.775 * gram + (2 if how == "rounded constant" else 2.0315) * gram @ gram)
        return ((3.4 if how == "leading constant off" else 3.4445) * y + polynomial @ y).to(x.dtype)

    wrong = ["mirrors the diagonal too", "leading constant off"]
    x = randn(dtype, 256, 1024, std=0.02)
    return Group(kernel, [x], kernel, ["float32", "tensor cores"], wrong)
