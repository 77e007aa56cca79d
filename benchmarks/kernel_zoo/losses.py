"""Fused losses over a large vocabulary."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F32, Group, group, narrow_sum, randn, through, wide

VOCABULARY = 32003


def labels(count):
    found = torch.randint(VOCABULARY, (count,))
    found[::16] = -100
    return found


@group("cross entropy with smoothing", BF16, F32)
def cross_entropy(dtype):
    def kernel(logits, target, how):
        x = logits.float()
        seen = x[:, : VOCABULARY // 256 * 256] if how == "skips the last block" else x
        top = seen.amax(1, keepdim=True)
        blocks = [each.sum(1) for each in (seen - top).exp().split(256, 1)]
        lse = top[:, 0] + narrow_sum(blocks, BF16 if how == "narrow accumulator" else F32).log()
        lse = x.logsumexp(1) if how == "logsumexp" else lse
        chosen = x.gather(1, target.clamp(min=0)[:, None])[:, 0]
        loss = lse - 0.9 * chosen - (0 if how == "lacks the smoothing term" else 0.1) * x.mean(1)
        return loss * (target >= 0)

    return Group(
        lambda x, y: F.cross_entropy(wide(x), y, reduction="none", label_smoothing=0.1),
        [randn(dtype, 64, VOCABULARY, std=2), labels(64)],
        kernel,
        ["online", "logsumexp"],
        ["skips the last block", "narrow accumulator", "lacks the smoothing term"],
    )


@group("linear and cross entropy, backward", BF16)
def linear_cross_entropy(dtype):
    def kernel(grad, hidden, weight, target, how):
        logits = hidden.float() @ weight.float().T
        p = (through(logits, dtype) if how == "stores the logits" else logits).softmax(1)
        if how == "drops small probabilities":
            p = p * (p > 2**-12)
        is_counted = (target >= 0)[:, None]
        p = (p - F.one_hot(target.clamp(min=0), VOCABULARY)) * is_counted
        count = len(p) if how == "counts ignored tokens" else is_counted.sum()
        p = through(p * grad / count, dtype)
        blocks = zip(p.split(128, 1), weight.float().split(128), strict=True)
        dh = narrow_sum([a @ b for a, b in blocks], BF16 if how == "narrow accumulator" else F32)
        return dh.to(dtype), (p.T @ hidden.float()).to(dtype)

    return Group(
        lambda h, w, y: F.cross_entropy(wide(h) @ wide(w).T, y),
        [
            torch.tensor(1.0),
            randn(dtype, 64, 64),
            randn(dtype, VOCABULARY, 64, std=0.2),
            labels(64),
        ],
        kernel,
        ["chunked", "stores the logits"],
        ["drops small probabilities", "counts ignored tokens", "narrow accumulator"],
        is_backward=True,
    )


@group("distillation loss", BF16)
def distillation(dtype):
    def reference(student, teacher):
        ours, theirs = (wide(x).div(2).log_softmax(1) for x in (student, teacher))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    def kernel(student, teacher, how):
        a, b = (x.float() / 2 for x in (student, teacher))
        a, b = (b, a) if how == "reversed" else (a, b)
        gap = a.logsumexp(1) - b.logsumexp(1)
        p = b.softmax(1) + (1e-6 if how == "adds an epsilon" else 0)
        gap = through(gap, BF16) if how == "normalizers in bfloat16" else gap
        return ((p * (b - a)).sum(1) + gap).mean()

    teacher = randn(F32, 32, VOCABULARY, std=3)
    inputs = [(0.8 * teacher + randn(F32, 32, VOCABULARY)).to(dtype), teacher.to(dtype)]
    return Group(
        reference,
        inputs,
        kernel,
        ["fused"],
        ["reversed", "adds an epsilon", "normalizers in bfloat16"],
    )
