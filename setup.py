"""Lists the packages and builds `refflow._fast._native`. The rest is in pyproject.toml.

The extension is optional: without it refflow runs on the reference backend. Set REFFLOW_REQUIRE_C=1
to make a failed build an error.
"""

import copy
import os
import platform
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("refflow/_fast/csrc")
REQUIRED = os.environ.get("REFFLOW_REQUIRE_C", "0") not in ("", "0")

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
]

# Every file of csrc/kernels is compiled once for each. csrc/registry.c asks the CPU which it has.
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64" and sys.maxsize > 2**32:
    AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]
    AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mprefer-vector-width=512"]
    INSTRUCTION_SETS |= {"avx2": AVX2, "avx512": AVX2 + AVX512}


class Unit(NamedTuple):
    """One run of the compiler."""

    source: Path
    isa: str


class BuildNative(build_ext):
    """Compiles the C in parallel, skipping what is up to date, and links it to cffi's wrapper."""

    def build_extension(self, ext: Extension) -> None:
        units = [Unit(source, "baseline") for source in sorted(CSRC.glob("*.c"))]
        for source in sorted(CSRC.glob("kernels/*.c")):
            units += [Unit(source, isa) for isa in INSTRUCTION_SETS]
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            objects = list(pool.map(self.compile_unit, units))

        # A copy, because setuptools lists the original's sources as files of the project.
        linked = copy.copy(ext)
        linked.sources = [self.write_wrapper(ext.name)]
        linked.extra_objects = linked.depends = objects
        super().build_extension(linked)

    def compile_unit(self, unit: Unit) -> str:
        folder = os.path.join(self.build_temp, unit.isa)
        (target,) = self.compiler.object_filenames([str(unit.source)], output_dir=folder)
        headers = Path(target).with_suffix(".d")
        if self.force or is_stale(Path(target), headers):
            flags = [*FLAGS, *INSTRUCTION_SETS[unit.isa], f"-DISA={unit.isa}", "-MMD"]
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            self.compiler.compile([str(unit.source)], output_dir=folder, extra_postargs=flags)
        return str(target)

    def write_wrapper(self, module: str) -> str:
        from cffi import FFI

        ffi = FFI()
        ffi.cdef((CSRC / "api.h").read_text(encoding="utf-8"))
        ffi.set_source(module, '#include <stdint.h>\n#include "api.h"')
        wrapper = os.path.join(self.build_temp, "_native.c")
        ffi.emit_c_code(wrapper)
        return wrapper


def is_stale(target: Path, rule: Path) -> bool:
    """Whether an object is older than this script or than a file in the make rule that built it."""
    try:
        inputs = rule.read_text().replace("\\\n", " ").split()[1:]
        return any(os.path.getmtime(path) > target.stat().st_mtime for path in [__file__, *inputs])
    except OSError:
        return True


def extensions() -> list[Extension]:
    if sys.platform == "linux":
        sources = [str(source) for source in sorted(CSRC.rglob("*.c"))]
        native = Extension(
            "refflow._fast._native",
            sources,
            include_dirs=[str(CSRC)],
            libraries=["m"],
            extra_link_args=["-pthread"],
            optional=not REQUIRED,
        )
        return [native]
    if REQUIRED:
        sys.exit(f"REFFLOW_REQUIRE_C is set, but the C kernels need Linux, not {sys.platform}")
    return []


def packages() -> list[str]:
    return [*find_packages(include=["refflow", "refflow.*"]), "refflow.cuda_src"]


setup(
    packages=packages(),
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildNative},
    include_package_data=False,  # MANIFEST.in's C sources belong in the sdist, not in the wheel
)
