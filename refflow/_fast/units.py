"""Lists the compiler runs that build the C kernels. The build runs this file on its own.

Paths are relative to the root of the repository.
"""

import subprocess
from pathlib import Path
from typing import NamedTuple

CSRC = Path("refflow/_fast/csrc")

# Never -ffast-math: the kernels rely on NaN, infinities and the order of their operations.
FLAGS = [
    "-std=gnu11",
    "-O3",
    "-g0",
    "-fwrapv",
    "-ffp-contract=fast",
    "-fno-trapping-math",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fvisibility=hidden",
    "-pthread",
    f"-I{CSRC}",
    "-Icuda_src",  # The C kernels also use the headers in cuda_src/shared.
]

# Each file in csrc/kernels is compiled once per instruction set. registry.c picks one at run time.
_AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]
_AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
INSTRUCTION_SETS = {"baseline": [], "avx2": _AVX2, "avx512": _AVX2 + _AVX512}

# These source files are compiled a second time for float64, as real.h explains.
BOTH_PRECISIONS = """
    adaptive_pooling attention batch_norm choose_convolution complex_matmul convolution
    cross_entropy depthwise depthwise_last detection distances embedding_bag fourier functions gemm
    grid_sample layer_norm matmul nll_loss patches pooling resample resize rnn softmax variance
""".split()  # noqa: SIM905


class Unit(NamedTuple):
    """One run of the compiler."""

    source: Path
    isa: str
    is_float64: bool = False

    @property
    def variant(self) -> str:
        """The name of the folder for its object file."""
        return self.isa + "_float64" * self.is_float64

    @property
    def flags(self) -> list[str]:
        precision = ["-DREAL_IS_FLOAT64"] * self.is_float64
        return [*FLAGS, *INSTRUCTION_SETS[self.isa], f"-DISA={self.isa}", *precision]


def best_for_this_cpu(compiler: list[str]) -> str:
    """Returns the best instruction set whose features the compiler finds in this x86-64 CPU."""
    command = [*compiler, "-march=native", "-dM", "-E", "-x", "c", "-"]
    macros = subprocess.run(command, input="", capture_output=True, text=True).stdout
    usable = [
        name
        for name, flags in INSTRUCTION_SETS.items()
        if all(f"__{flag[2:].upper()}__" in macros for flag in flags if "=" not in flag)
    ]
    return usable[-1]


def units(isas: list[str]) -> list[Unit]:
    found = [Unit(source, "baseline") for source in sorted(CSRC.glob("runtime/*.c"))]
    for source in sorted(CSRC.glob("kernels/**/*.c")):
        found += [Unit(source, isa) for isa in isas]
        if source.stem in BOTH_PRECISIONS:
            found += [Unit(source, isa, is_float64=True) for isa in isas]
    return found


def write_wrapper(path: str) -> None:
    """Writes the C source of the extension module, which wraps what `api.h` declares."""
    from cffi import FFI

    ffi = FFI()
    ffi.cdef((CSRC / "api.h").read_text(encoding="utf-8"))
    ffi.set_source("refflow._fast._native", '#include <stdint.h>\n#include "api.h"')
    ffi.emit_c_code(path)
