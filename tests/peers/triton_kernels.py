"""Judges right Triton kernels under Triton's interpreter. Run it with TRITON_INTERPRET=1.

The interpreter cannot compute in bfloat16, so the kernels widen their operands before a product.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional as F

from refflow import oracle


@triton.jit
def matmul_kernel(a, b, out, M, N, K, TILE: tl.constexpr):
    m, n = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None], tl.arange(0, TILE)[None, :]
    n += tl.program_id(1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        k = start + tl.arange(0, TILE)
        x = tl.load(a + m * K + k[None, :], (m < M) & (k[None, :] < K), 0.0)
        y = tl.load(b + k[:, None] * N + n, (k[:, None] < K) & (n < N), 0.0)
        total += tl.dot(x.to(tl.float32), y.to(tl.float32), input_precision="ieee")
    tl.store(out + m * N + n, total, (m < M) & (n < N))


@triton.jit
def softmax_kernel(x, out, N, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * N + at, at < N, 0.0).to(tl.float32)
    row = tl.where(at < N, row, float("-inf"))
    weights = tl.exp(row - tl.max(row, 0))
    tl.store(out + tl.program_id(0) * N + at, weights / tl.sum(weights, 0), at < N)


@triton.jit
def layer_norm_kernel(x, weight, out, N, WIDTH: tl.constexpr):
    at = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0) * N + at, at < N, 0.0).to(tl.float32)
    centered = tl.where(at < N, row - tl.sum(row, 0) / N, 0.0)
    normed = centered * tl.rsqrt(tl.sum(centered * centered, 0) / N + 1e-5)
    gain = tl.load(weight + at, at < N, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0) * N + at, normed * gain, at < N)


@triton.jit
def swiglu_kernel(gate, up, out, N, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    g, u = tl.load(gate + at, at < N).to(tl.float32), tl.load(up + at, at < N).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * u, at < N)


@triton.jit
def cumsum_kernel(x, out, N, WIDTH: tl.constexpr):
    carry = 0.0
    for start in range(0, N, WIDTH):
        at = start + tl.arange(0, WIDTH)
        block = tl.load(x + tl.program_id(0) * N + at, at < N, 0.0).to(tl.float32)
        tl.store(out + tl.program_id(0) * N + at, carry + tl.cumsum(block, 0), at < N)
        carry += tl.sum(block, 0)


@triton.jit
def attention_kernel(q, k, v, out, N, D: tl.constexpr, TILE: tl.constexpr):
    m, d = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None], tl.arange(0, D)[None, :]
    queries = tl.load(q + m * D + d, m < N, 0.0).to(tl.float32)
    top, total = tl.full((TILE, 1), -1e30, tl.float32), tl.zeros((TILE, 1), tl.float32)
    output = tl.zeros((TILE, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        n = (start + tl.arange(0, TILE))[:, None]
        keys = tl.load(k + n * D + d, n < N, 0.0).to(tl.float32)
        values = tl.load(v + n * D + d, n < N, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * (1.44269504 / D**0.5)
        scores = tl.where(m >= tl.trans(n), scores, float("-inf"))
        new = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        p, shrink = tl.exp2(scores - new), tl.exp2(top - new)
        total, top = total * shrink + tl.sum(p, 1, keep_dims=True), new
        p = p.to(values.dtype).to(tl.float32)
        output = output * shrink + tl.dot(p, values.to(tl.float32), input_precision="ieee")
    tl.store(out + m * D + d, output / total, m < N)


def matmul(a, b):
    (m, k), n = a.shape, b.shape[1]
    out = a.new_empty(m, n)
    matmul_kernel[triton.cdiv(m, 64), triton.cdiv(n, 64)](a, b, out, m, n, k, 64)
    return out


def by_rows(kernel, width=None):
    def launch(x, *others):
        out, length = torch.empty_like(x), x.shape[1]
        kernel[(len(x),)](x, *others, out, length, width or triton.next_power_of_2(length))
        return out

    return launch


def swiglu(gate, up):
    out = torch.empty_like(gate)
    swiglu_kernel[(triton.cdiv(gate.numel(), 4096),)](gate, up, out, gate.numel(), 4096)
    return out


def attention(q, k, v):
    out = torch.empty_like(q)
    attention_kernel[(triton.cdiv(len(q), 64),)](q, k, v, out, len(q), q.shape[1], 64)
    return out


KERNELS = {
    "matmul": (matmul, torch.matmul, [(100, 4100), (4100, 70)]),
    "softmax": (by_rows(softmax_kernel), lambda x: x.softmax(1), [(24, 5000)]),
    "layer norm": (
        by_rows(layer_norm_kernel),
        lambda x, weight: F.layer_norm(x, x.shape[1:], weight),
        [(24, 4100), (4100,)],
    ),
    "SwiGLU": (swiglu, lambda gate, up: F.silu(gate) * up, [(24, 5632)] * 2),
    "cumsum": (by_rows(cumsum_kernel, 1024), lambda x: x.cumsum(1), [(8, 10000)]),
    "attention": (
        attention,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        [(700, 128)] * 3,
    ),
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (kernel, reference, shapes) in KERNELS.items():
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            inputs = [torch.randn(shape).to(dtype) for shape in shapes]
            used = oracle.assert_matches(kernel(*inputs), reference, *inputs)
            print(f"{name}, {dtype}: uses {used:.0%} of its bound", flush=True)
    example = torch.randn(8, 300).bfloat16()
    report = oracle.check_kernel(*KERNELS["softmax"][:2], example, strides=False)
    print(f"softmax passes {len(report.passed)} generated cases")
