"""Kernels with a planted fault each, which the stand-in must report, and their sound twins."""

import numpy as np
import pytest

from standin.harness import CallFailed, compile_cubin, driver, enter_standin, launch, load, ok

HEAD = """extern "C" __global__ void {name}(const float *x, float *out, long long n) {{
    int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
    {body}
}}"""
DOUBLE = "if (i < n) out[i] = 2 * x[i];"
SUM = """__shared__ float part[8];
    float s = i < n ? x[i] : 0;
    for (int d = 16; d; d /= 2) s += __shfl_down_sync(~0u, s, d);
    if (t % 32 == 0) part[t / 32] = s;
    __syncthreads();
    if (t < 8) atomicAdd(out, part[t]);"""
SWAP = """__shared__ volatile float row[256];
    row[t] = t;
    __syncwarp();
    float other = row[t ^ 1];
    __syncwarp(~0u);
    row[t] = other;
    if (i < n) out[i] = row[t];"""
HALF_WARPS = "__syncwarp(t & 1 ? 0xaaaaaaaa : 0x55555555);"

FAULTS = {
    "past_the_end": (DOUBLE.replace("out[i]", "out[i + 1]"), "outside a live allocation"),
    "before_the_start": (DOUBLE.replace("x[i]", "x[i - 1]"), "outside a live allocation"),
    "far_away": (DOUBLE.replace("x[i]", "x[i + (1ll << 30)]"), "outside a live allocation"),
    "misaligned": (DOUBLE.replace("x[i]", "*(float *)((char *)x + 2)"), "misaligned"),
    "beyond_shared": (SUM.replace("part[t])", "part[t + 1])"), "outside shared memory"),
    "no_syncthreads": (SUM.replace("__syncthreads();", ""), "shared memory race"),
    "syncwarp_for_block": (SUM.replace("__syncthreads", "__syncwarp"), "shared memory race"),
    "read_after_write": (SWAP.replace("__syncwarp();", ""), "shared memory race"),
    "write_after_read": (SWAP.replace("__syncwarp(~0u);", ""), "shared memory race"),
    "syncwarp_of_others": (SWAP.replace("__syncwarp();", HALF_WARPS), "shared memory race"),
    "divergent_shuffle": (
        SUM.replace("s += __shfl", "if (t % 2) s += __shfl"),
        "not all its lanes",
    ),
    "lane_not_in_mask": (SUM.replace("~0u", "0xffffu"), "not in its own warp mask"),
    "traps": ("if (i == 5) __trap();", "trap"),
}
SOUND = {"doubles": DOUBLE, "sums": SUM, "swaps": SWAP}
X = np.arange(1000, dtype=np.float32)


@pytest.fixture(scope="module")
def module():
    enter_standin()
    bodies = SOUND | {name: body for name, (body, _) in FAULTS.items()}
    return load("\n".join(HEAD.format(name=name, body=body) for name, body in bodies.items()))


def run(module, name, x=X):
    out = np.zeros_like(X)
    launch(module, name, x, out, X.size, grid=(4, 1, 1), block=(256, 1, 1))
    return out


def test_sound_kernels_pass(module):
    np.testing.assert_array_equal(run(module, "doubles"), 2 * X)
    np.testing.assert_array_equal(run(module, "swaps"), np.arange(1000) % 256 ^ 1)
    assert run(module, "sums")[0] == X.sum()


@pytest.mark.parametrize("name", FAULTS)
def test_planted_fault_is_reported_and_the_next_kernel_runs(module, name, capfd):
    with pytest.raises(CallFailed, match=r"ILLEGAL_ADDRESS|MISALIGNED_ADDRESS|LAUNCH_FAILED"):
        run(module, name)
    assert FAULTS[name][1] in capfd.readouterr().err
    assert run(module, "sums")[0] == X.sum()


def test_kernel_cannot_follow_a_host_pointer(module, capfd):
    with pytest.raises(CallFailed, match="ILLEGAL_ADDRESS"):
        run(module, "doubles", X.ctypes.data)
    assert "not a device pointer" in capfd.readouterr().err


def test_kernel_cannot_follow_a_freed_pointer(module):
    pointer = int(ok(driver.cuMemAlloc(X.nbytes)))
    assert np.isnan(run(module, "doubles", pointer)).all(), "unwritten memory reads as NaN"
    ok(driver.cuMemFree(pointer))
    with pytest.raises(CallFailed, match="ILLEGAL_ADDRESS"):
        run(module, "doubles", pointer)


@pytest.mark.parametrize(
    "shape",
    [
        {"grid": (0, 1, 1)},
        {"grid": (1, 65536, 1)},
        {"block": (1025, 1, 1)},
        {"block": (1, 1, 65)},
        {"shared_bytes": 48 * 1024},
    ],
    ids=str,
)
def test_impossible_launch_is_refused(module, shape):
    with pytest.raises(CallFailed, match="INVALID_VALUE"):
        launch(module, "sums", X, X.copy(), 1, **shape)


@pytest.mark.parametrize(
    "code", ["nanosleep.u32 5;", "{.reg .f32 x; max.NaN.f32 x, x, x;}", "bar.sync 1;"]
)
def test_unknown_instruction_fails_the_load(module, code, capfd):
    with pytest.raises(CallFailed, match="INVALID_IMAGE"):
        load(HEAD.format(name="odd", body=f'asm volatile("{code}");'))
    assert "not supported: " in capfd.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [([b"-arch=sm_90"], "-lineinfo"), ([b"-arch=sm_80", b"-lineinfo"], "another architecture")],
)
def test_unusable_cubin_fails_the_load(module, options, message, capfd):
    cubin = compile_cubin(HEAD.format(name="doubles", body=DOUBLE), options)
    with pytest.raises(CallFailed, match="INVALID_IMAGE"):
        ok(driver.cuModuleLoadData(cubin))
    assert message in capfd.readouterr().err
