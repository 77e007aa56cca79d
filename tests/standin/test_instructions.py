"""Each instruction that the stand-in knows, as inline PTX that the real ptxas has accepted."""

import re

import numpy as np
import pytest

from standin.harness import enter_standin, launch, load
from standin.instruction_cases import CASES
from standin.translator import module  # noqa: F401 (fills RULES)
from standin.translator.instructions import RULES

CASE = """case {index}: asm volatile("{{"
    ".reg .b16 a16, b16, c16, d16; .reg .b32 a32, b32, c32, d32, t32;"
    ".reg .b64 a64, b64, c64, d64, t64, own; .reg .pred p, q;"
    "mov.b64 a64, %1; mov.b64 b64, %2; mov.b64 c64, %3; mov.b64 own, %4; mov.b32 d32, 0;"
    "{narrow} {code}; {widen}; }}"
    : "=l"(d[lane]) : "l"(a[lane]), "l"(b[lane]), "l"(c[lane]), "l"(own + 2 * lane) : "memory");
    break;
"""
KERNEL = """typedef unsigned long long u64;
extern "C" __global__ void run(long long index, u64 *d, u64 *a, u64 *b, u64 *c, u64 *own) {{
    int lane = threadIdx.x;
    switch (index) {{ {cases} }}
}}"""
WIDEN = {
    1: "selp.u64 %0, 1, 0, p",
    16: "cvt.u64.u16 %0, d16",
    32: "cvt.u64.u32 %0, d32",
    64: "mov.b64 %0, d64",
}


def result_width(code):
    found = re.search(r"\bd(\d\d)\b", code)
    return int(found[1]) if found else 1


def lanes(value, width=64):
    values = value if isinstance(value, list) else [value] * 32
    return np.array([each % 2**width for each in values], np.uint64)


@pytest.fixture(scope="module")
def all_cases():
    enter_standin()
    cases = []
    for index, (code, _inputs, _result) in enumerate(CASES):
        used = sorted(set(re.findall(r"\b([abc])(16|32)\b(?!\.)", re.sub(r"\.\w+", "", code))))
        narrow = "".join(f"cvt.u{bits}.u64 {name}{bits}, {name}64;" for name, bits in used)
        widen = WIDEN[result_width(code)]
        # Shared variables are the kernel's, whichever block declares them.
        code = code.replace("%", "%%").replace("row", f"row{index}")
        cases.append(CASE.format(index=index, narrow=narrow, code=code, widen=widen))
    return load(KERNEL.format(cases="".join(cases)))


@pytest.mark.parametrize("index", range(len(CASES)), ids=[code for code, _, _ in CASES])
def test_instruction_gives_what_the_manual_defines(all_cases, index):
    code, inputs, expected = CASES[index]
    a, b, c = map(lanes, [*inputs, 0, 0, 0][:3])
    result = lanes(-1)
    launch(all_cases, "run", index, result, a, b, c, np.zeros(64, np.uint64))
    np.testing.assert_array_equal(result, lanes(expected, result_width(code)))


def test_every_opcode_has_a_case():
    tested = {word for code, _, _ in CASES for word in re.findall(r"(?<![.\w])[a-z]\w*", code)}
    tested_as_cuda = {
        "call",
        "cp",
        "ldmatrix",
        "ret",
        "mma",
        "trap",
    }  # See test_faults.py too.
    assert set(RULES) - tested == tested_as_cuda


WHOLE_KERNELS = r"""
__device__ const int PRIMES[] = {2, 3, 5, 7};
__device__ __noinline__ int weigh(int x, int y) { return x * PRIMES[y % 4]; }

extern "C" __global__ void calls(int *out) {
    if (threadIdx.x >= 8) return;
    out[threadIdx.x] = weigh(10, threadIdx.x);
}

extern "C" __global__ void positions(int *out) {
    int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int index = block * blockDim.x * blockDim.y * blockDim.z + thread;
    out[index] += index + gridDim.z;
}

extern "C" __global__ void reverses(int *data) {
    __shared__ int fixed[64];
    extern __shared__ int dynamic[];
    fixed[threadIdx.x] = data[threadIdx.x];
    dynamic[threadIdx.x] = 100 * data[threadIdx.x];
    __syncthreads();
    data[threadIdx.x] = fixed[63 - threadIdx.x] + dynamic[63 - threadIdx.x];
}

// a is 16 x 16 by rows and b is 16 x 8 by columns, both as pairs of float16.
extern "C" __global__ void multiplies(const unsigned *a, const unsigned *b, float *c) {
    int i = threadIdx.x / 4 * 8 + threadIdx.x % 4, j = threadIdx.x * 2;
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[j]), "+f"(c[j + 1]), "+f"(c[j + 64]), "+f"(c[j + 65])
        : "r"(a[i]), "r"(a[i + 64]), "r"(a[i + 4]), "r"(a[i + 68]), "r"(b[i]), "r"(b[i + 4]));
}

// Copies an 8 x 8 matrix of 16-bit numbers to shared memory, and loads it as is and transposed.
extern "C" __global__ void loads(const uint4 *rows, unsigned *out) {
    __shared__ uint4 tile[8];
    unsigned row = __cvta_generic_to_shared(tile + threadIdx.x % 8);
    if (threadIdx.x < 8) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                     ::"r"(row), "l"(rows + threadIdx.x));
    }
    asm volatile("cp.async.commit_group; cp.async.wait_group 0;" ::: "memory");
    __syncthreads();
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];"
                 : "=r"(out[threadIdx.x]) : "r"(row));
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.trans.shared.b16 {%0}, [%1];"
                 : "=r"(out[32 + threadIdx.x]) : "r"(row));
}

extern "C" __global__ void converts(const short *half, float *single, short *back) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(back[i]) : "f"(single[i]));
    asm("cvt.f32.f16 %0, %1;" : "=f"(single[i]) : "h"(half[i]));
}
"""


@pytest.fixture(scope="module")
def kernels():
    enter_standin()
    return load(WHOLE_KERNELS)


def test_call_passes_arguments_and_ret_ends_a_thread(kernels):
    out = np.zeros(10, np.int32)
    launch(kernels, "calls", out)
    assert out.tolist() == [20, 30, 50, 70, 20, 30, 50, 70, 0, 0]


def test_a_matrix_is_copied_asynchronously_and_dealt_out_to_a_warp(kernels):
    matrix, out = np.arange(64, dtype=np.int16).reshape(8, 8), np.zeros((2, 8, 8), np.int16)
    launch(kernels, "loads", matrix, out, block=(32, 1, 1))
    np.testing.assert_array_equal(out, [matrix, matrix.T])


def test_each_position_in_a_grid_runs_once(kernels):
    out = np.zeros(24 * 30, np.int32)
    launch(kernels, "positions", out, grid=(2, 3, 4), block=(5, 3, 2))
    np.testing.assert_array_equal(out, np.arange(out.size) + 4)


def test_dynamic_shared_memory_lies_apart_from_static(kernels):
    data = np.arange(64, dtype=np.int32)
    launch(kernels, "reverses", data, block=(64, 1, 1), shared_bytes=256)
    np.testing.assert_array_equal(data, 101 * np.arange(64)[::-1])


def test_mma_multiplies_matrices(kernels):
    random = np.random.default_rng(0)
    a, b = (random.integers(-9, 9, (rows, 16)).astype(np.float16) for rows in (16, 8))
    c = np.ones((16, 8), np.float32)
    launch(kernels, "multiplies", a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.T.astype(float) + 1)


def test_float16_conversions_agree_with_numpy_on_every_value_and_tie(kernels):
    half = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        single = (half.astype(np.float32) + np.roll(half, 1)) / 2
        rounded = single.astype(np.float16)
    back = np.zeros_like(half)
    launch(kernels, "converts", half, single, back, grid=(256, 1, 1), block=(256, 1, 1))
    np.testing.assert_array_equal(back, rounded)
    np.testing.assert_array_equal(single, half)
