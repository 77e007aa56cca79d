"""Kernels that choose among scores, where ties make several answers right."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, Group, group, randn, wide


def largest(x, k, how):
    if how == "last tie wins":
        return x.argsort(dim=1, stable=True).flip(1)[:, :k]
    return x.topk(k).indices


@group("mixture of experts", BF16)
def experts(dtype):
    def kernel(x, logits, weights, how="reference"):
        chosen = largest(logits, 3 if how == "three experts" else 2, how)
        gates = wide(logits).gather(1, chosen).softmax(1)
        if how == "drops a token":
            gates = gates * (torch.arange(len(x)) != 200)[:, None]
        outputs = torch.einsum("td,edf->tef", wide(x), wide(weights))
        picked = outputs.gather(1, chosen[..., None].expand(-1, -1, 128))
        gates = gates.flip(1) if how == "gates swapped" else gates
        return (picked * gates[..., None]).sum(1).to(x.dtype)

    return Group(
        kernel,
        [randn(dtype, 512, 128), randn(dtype, 512, 32), randn(dtype, 32, 128, 128, std=0.1)],
        kernel,
        ["torch.topk", "last tie wins"],
        ["three experts", "drops a token", "gates swapped"],
    )


@group("router with computed scores", BF16)
def router(dtype):
    def kernel(x, gate, bias, how="reference"):
        logits = wide(x @ gate.T) if how == "stores the logits" else wide(x) @ wide(gate).T
        scores = logits.sigmoid()
        chosen = largest(scores + bias * (how != "ignores the bias"), 8, how)
        if how == "skips the eighth":
            chosen = largest(scores + bias, 9, how)[:, [0, 1, 2, 3, 4, 5, 6, 8]]
        weights = (scores + bias * (how == "biased weights")).gather(1, chosen)
        return (weights / weights.sum(1, keepdim=True)).to(x.dtype), chosen.int()

    return Group(
        kernel,
        [randn(dtype, 512, 1024), randn(dtype, 256, 1024, std=0.03), torch.randn(256) * 0.05],
        kernel,
        ["last tie wins", "stores the logits"],
        ["ignores the bias", "skips the eighth", "biased weights"],
    )


@group("top-k sampling filter", BF16)
def sampling(dtype):
    def kernel(logits, how="reference"):
        chosen = largest(logits, 49 if how == "keeps 49" else 50, how)
        is_kept = torch.zeros_like(logits, dtype=torch.bool).scatter(1, chosen, True)
        if how == "keeps every tie":
            is_kept = logits >= logits.gather(1, chosen[:, -1:])
        return wide(logits).masked_fill(~is_kept, -torch.inf).softmax(1)

    right, wrong = ["torch.topk", "last tie wins"], ["keeps 49", "keeps every tie"]
    return Group(kernel, [randn(dtype, 8, 32000, std=3)], kernel, right, wrong)


@group("greedy decoding", BF16)
def greedy(dtype):
    def kernel(logits, how):
        first, last = logits.argmax(1), largest(logits, 1, "last tie wins")[:, 0]
        if how == "skips the last block":
            return F.pad(logits[:, :-768], (0, 768), value=-9).argmax(1)
        return {"last tie wins": last, "midway between ties": (first + last) // 2}[how]

    wrong = ["midway between ties", "skips the last block"]
    return Group(
        lambda x: x.argmax(1), [randn(dtype, 128, 32000)], kernel, ["last tie wins"], wrong
    )
