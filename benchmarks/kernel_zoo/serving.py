"""Attention and position embeddings as inference servers compute them."""

import torch
from torch.nn import functional as F

from kernel_zoo.kit import BF16, F16, Group, group, randn, through, wide


@group("paged decoding with sinks", BF16, F16)
def paged(dtype):
    def reference(q, keys, values, table, sinks):
        k, v = (wide(x[table]).flatten(0, 1)[:3000].transpose(0, 1) for x in (keys, values))
        scores = wide(q).view(4, 4, 64) @ k.mT / 8
        p = torch.cat([scores, wide(sinks).view(4, 4, 1)], 2).softmax(2)[..., :-1]
        return (p @ v).flatten(0, 1).to(q.dtype)

    def kernel(q, keys, values, table, sinks, how):
        q, top = q.float().view(4, 4, 64), sinks.float().view(4, 4, 1)
        total = torch.full_like(top, float(how != "no sink"))
        output, length = torch.zeros(4, 4, 64), 3001 if how == "one key too many" else 3000
        for number, page in enumerate(table):
            page = table[0] if how == "one page is stale" and number == 20 else page
            k, v = (x[page, : length - 64 * number].float().transpose(0, 1) for x in (keys, values))
            scores = q @ k.mT / 8
            new = torch.maximum(top, scores.amax(2, keepdim=True))
            if how == "rescales lazily":
                new = torch.where(new - top > 5, new, top)
            p, shrink, top = (scores - new).exp(), (top - new).exp(), new
            total = total * shrink + p.sum(2, keepdim=True)
            output = output * shrink + through(p, dtype) @ v
        return (output / total * (0.99 if how == "1% small" else 1)).flatten(0, 1).to(dtype)

    caches = [randn(dtype, 64, 64, 4, 64) for _ in "kv"]
    inputs = [randn(dtype, 16, 64), *caches, torch.randperm(64)[:47], randn(dtype, 16, mean=5)]
    wrong = ["no sink", "one key too many", "one page is stale", "1% small"]
    return Group(reference, inputs, kernel, ["online", "rescales lazily"], wrong)


@group("attention over packed documents", BF16)
def packed(dtype):
    def mask_of(documents):
        return (documents[:, None] == documents).tril()

    def kernel(q, k, v, documents, how):
        if how == "PyTorch":
            return F.scaled_dot_product_attention(q, k, v, mask_of(documents))
        if how == "a boundary is late":
            documents = documents.clone()
            documents[700] = documents[699]
        mask = mask_of(documents)
        if how == "one tile is skipped":
            mask[960:1024, 704:768] = False
        scores = (q.float() @ k.float().mT / 8).masked_fill(~mask, -torch.inf)
        p = through((scores - scores.amax(-1, keepdim=True)).exp(), dtype)
        total = p.sum(-1, keepdim=True) + (0.05 if how == "epsilon in the divisor" else 0)
        return (p @ v.float() / total).to(dtype)

    documents = torch.arange(4).repeat_interleave(torch.tensor([37, 400, 263, 324]))
    return Group(
        lambda q, k, v, documents: F.scaled_dot_product_attention(q, k, v, mask_of(documents)),
        [*(randn(dtype, 1, 2, 1024, 64) for _ in "qkv"), documents],
        kernel,
        ["PyTorch", "sums the rounded weights"],
        ["a boundary is late", "one tile is skipped", "epsilon in the divisor"],
    )


@group("latent attention", BF16)
def latent(dtype):
    def reference(q, cache, up):
        keys = wide(cache) @ wide(up)
        p = (wide(q) @ keys.mT / 128**0.5).softmax(-1)
        return (p @ wide(cache)).to(q.dtype)

    def kernel(q, cache, up, how):
        q, cache, up = wide(q, cache, up)
        absorbed = q @ up.mT if how == "float32 queries" else through(q @ up.mT, dtype)
        width = 448 if how == "skips the last channels" else 512
        scale = (144 if how == "scale of another width" else 128) ** -0.5
        p = (absorbed[..., :width] @ cache[:, :width].T * scale).softmax(-1)
        return (through(p, dtype) @ cache).to(dtype)

    return Group(
        reference,
        [randn(dtype, 8, 4, 128), randn(dtype, 2048, 512), randn(dtype, 8, 512, 128, std=0.045)],
        kernel,
        ["absorbed", "float32 queries"],
        ["skips the last channels", "scale of another width"],
    )


@group("attention on an int8 cache", F16)
def int8_cache(dtype):
    def reference(q, k, v, k_scales, v_scales):
        scores = wide(q) @ (k * wide(k_scales)).mT / 128**0.5
        return (scores.softmax(-1) @ (v * wide(v_scales))).to(q.dtype)

    def kernel(q, k, v, k_scales, v_scales, how):
        k_scales, v_scales = wide(k_scales, v_scales)
        if how == "last scale is stale":
            v_scales = torch.cat([v_scales[:, :-1], v_scales[:, :1] * 2], 1)
        k = k.clamp(-100, 100) if how == "clips the keys" else k
        if how == "dequantizes first":
            scores = q.float() @ through(k * k_scales, dtype).mT
            p = through((scores / 128**0.5).softmax(-1), dtype)
            return (p @ through(v * v_scales, dtype)).to(dtype)
        p = (q.float() @ k.float().mT * k_scales.mT / 128**0.5).softmax(-1)
        return (p * v_scales.mT @ v.float()).to(dtype)

    codes = [(torch.randn(4, 2048, 128) * 35).clamp(-127, 127).to(torch.int8) for _ in "kv"]
    scales = [((torch.rand(4, 2048, 1) + 1) / 50).to(dtype) for _ in "kv"]
    right, wrong = ["dequantizes first", "scales last"], ["last scale is stale", "clips the keys"]
    return Group(reference, [randn(dtype, 4, 8, 128), *codes, *scales], kernel, right, wrong)


@group("QK norm and partial RoPE", BF16, F16)
def rotary(dtype):
    def kernel(x, weight, positions, how="reference"):
        y = wide(x) * (wide(x).square().mean(-1, keepdim=True) + 1e-6).rsqrt() * wide(weight)
        y = through(y, dtype) if how == "stores the normed input" else y
        width = 128 if how == "frequencies of the whole head" else 64
        frequencies = 1e6 ** -(torch.arange(0, 64, 2, dtype=y.dtype) / width)
        if how == "frequencies in 16 bits":
            frequencies = through(frequencies, dtype)
        angles = positions[:, None, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        if how == "16-bit tables":
            cos, sin = through(cos, dtype), through(sin, dtype)
        if how == "last pair is not rotated":
            sin = F.pad(sin[..., :-1], (0, 1))
        a, b = y[..., 0:64:2], y[..., 1:64:2]
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
        return torch.cat([turned, y[..., 64:]], -1).to(x.dtype)

    weight = randn(dtype, 128, std=0.2, mean=1)
    return Group(
        kernel,
        [randn(dtype, 512, 4, 128), weight, torch.arange(30000, 30512)],
        kernel,
        ["stores the normed input", "16-bit tables"],
        ["frequencies of the whole head", "frequencies in 16 bits", "last pair is not rotated"],
    )
