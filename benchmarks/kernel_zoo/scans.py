"""Recurrences that kernels compute in chunks."""

import torch

from kernel_zoo.kit import BF16, F32, Group, group, randn, through, wide


@group("selective scan", BF16, F32)
def selective(dtype):
    def loop(x, dt, A, B, C, how="reference"):
        (x, dt, B, C), stored = wide(x, dt, B, C), x.dtype
        state, outputs = torch.zeros_like(A), []
        for t in range(len(x)):
            decay = 1 + dt[t, :, None] * A if how == "Euler step" else (dt[t, :, None] * A).exp()
            decay = through(decay, BF16) if how == "decay in bfloat16" else decay
            state = state * decay + (dt[t] * x[t])[:, None] * B[t]
            state = through(state, BF16) if how == "state in bfloat16" else state
            outputs.append((state * C[t]).sum(1))
        return torch.stack(outputs).to(stored)

    def kernel(x, dt, A, B, C, how):
        if how != "parallel":
            return loop(x, dt, A, B, C, how)
        x, dt, B, C = wide(x, dt, B, C)
        a, b = (dt[..., None] * A).exp(), (dt * x)[..., None] * B[:, None]
        for span in (1 << level for level in range(9)):
            b = torch.cat([b[:span], b[span:] + a[span:] * b[:-span]])
            a = torch.cat([a[:span], a[span:] * a[:-span]])
        return (b * C[:, None]).sum(2).to(dtype)

    dt, A = (torch.rand(512, 64) * 0.02).to(dtype), -torch.rand(64, 16) * 4
    inputs = [randn(dtype, 512, 64), dt, A, randn(dtype, 512, 16), randn(dtype, 512, 16)]
    wrong = ["Euler step", "decay in bfloat16", "state in bfloat16"]
    return Group(loop, inputs, kernel, ["parallel"], wrong)


@group("delta rule", BF16)
def delta_rule(dtype):
    def reference(q, k, v, beta):
        (q, k, v, beta), stored = wide(q, k, v, beta), q.dtype
        state, outputs = q.new_zeros(64, 64), []
        for t in range(len(q)):
            state = state + k[t, :, None] * (beta[t] * (v[t] - k[t] @ state))
            outputs.append(q[t] @ state)
        return torch.stack(outputs).to(stored)

    def kernel(queries, keys, values, beta, how):
        def fed(x):
            return x if how == "float32 chunks" else through(x, dtype)

        state, outputs, eye = torch.zeros(64, 64), [], torch.eye(32)
        for q, k, v, b in zip(
            *(x.float().split(32) for x in (queries, keys, values, beta[:, None])), strict=True
        ):
            lower = (b * k @ k.T).tril(-1)
            inverse = fed(eye - lower if how == "first-order inverse" else (eye + lower).inverse())
            new = fed(inverse @ fed(b * v)) - fed(inverse @ fed(b * k)) @ fed(state)
            inner = (q @ k.T).tril(-(how == "diagonal left out"))
            outputs.append(q @ fed(state) + fed(inner) @ fed(new))
            state = state * (0.98 if how == "state leaks" else 1) + k.T @ fed(new)
        return torch.cat(outputs).to(dtype)

    q, k = (torch.nn.functional.normalize(torch.randn(256, 64)).to(dtype) for _ in "qk")
    return Group(
        reference,
        [q, k, randn(dtype, 256, 64), torch.rand(256).to(dtype)],
        kernel,
        ["float32 chunks", "tensor cores"],
        ["first-order inverse", "diagonal left out", "state leaks"],
    )


@group("cumulative sum", BF16, F32)
def cumulative_sum(dtype):
    def kernel(x, how):
        if how == "PyTorch":
            return x.cumsum(1)
        carry, outputs = torch.zeros(len(x), 1), []
        for block in x.float().split(64, 1):
            outputs.append(carry + block.cumsum(1))
            carry = outputs[-1][:, -2:-1] if how == "carry misses a term" else outputs[-1][:, -1:]
            carry = through(carry, BF16) if how == "carry in bfloat16" else carry
        return torch.cat(outputs, 1).to(dtype)

    right, wrong = ["PyTorch", "blocks"], ["carry misses a term", "carry in bfloat16"]
    return Group(lambda x: x.cumsum(1), [randn(dtype, 32, 16384)], kernel, right, wrong)
