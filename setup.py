"""Lists the packages and builds two extensions. The rest is in pyproject.toml.

`refflow._fast._native` has the C kernels, and `refflow._compiled` the modules that Cython compiles.
Both are optional: without the first refflow runs on the reference backend, and without the second
the same modules run as plain Python. Set REFFLOW_REQUIRE_C=1 to make a failed build an error.
"""

import ast
import copy
import os
import platform
import re
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

REQUIRED = os.environ.get("REFFLOW_REQUIRE_C", "0") not in ("", "0")
KERNELS = runpy.run_path("refflow/_fast/units.py")
CSRC = KERNELS["CSRC"]
COMPILED = runpy.run_path("refflow/_compiled/__init__.py")
# Annotations are for mypy. A None or an overflow raises, as it does in Python.
DIRECTIVES = "annotation_typing=False,nonecheck=True,overflowcheck=True,auto_pickle=False"


class BuildNative(build_ext):
    """Compiles in parallel, and skips what is up to date."""

    def build_extension(self, ext: Extension) -> None:
        if ext.name == "refflow._fast._native":
            self.build_kernels(ext)
        else:
            self.build_modules(ext)

    def build_modules(self, ext: Extension) -> None:
        with ThreadPoolExecutor(cores()) as pool:
            objects = list(pool.map(self.compile_module, COMPILED["MODULES"]))
        target = Path(self.get_ext_fullpath(ext.name))
        for outdated in (
            *target.parent.glob("modules_*"),
            *Path("refflow/_compiled").glob("modules_*"),
        ):
            if outdated.name.endswith("".join(target.suffixes)):
                outdated.unlink()
        self.compiler.link_shared_object(objects, str(target))

    def compile_module(self, module: str) -> str:
        source = os.path.relpath(COMPILED["sources_of"](module)[0])
        generated = Path(self.build_temp, "modules", module.replace(".", "_")).with_suffix(".c")
        (target,) = self.compiler.object_filenames([str(generated)])
        rule = generated.with_suffix(".c.dep")
        # Cython's rule leaves out the declarations that a generated .pxd file brings in.
        is_typed = module in COMPILED["TYPED_MODULES"]
        unlisted = [] if is_typed else Path("refflow").rglob("*.pxd")
        if self.force or is_stale(Path(target), rule, *unlisted):
            generated.parent.mkdir(parents=True, exist_ok=True)
            cython = [sys.executable, "-m", "cython", "-3", "--depfile", "-X", DIRECTIVES]
            if not is_typed:
                declarations = Path(self.build_temp, "pxd", source).with_suffix(".pxd")
                declarations.parent.mkdir(parents=True, exist_ok=True)
                declarations.write_text(direct_imports(source))
                cython += ["-I", str(Path(self.build_temp, "pxd"))]
            if subprocess.run([*cython, source, "-o", generated], check=False).returncode:
                raise CompileError(f"Cython cannot compile {source}")
            # Untyped code spends its time in Python's own functions, so -O1 loses nothing.
            level = "-O2" if is_typed else "-O1"
            flags = [level, "-g0", "-w", "-fno-strict-aliasing", "-fno-plt"]
            self.compiler.compile([str(generated)], extra_postargs=flags)
        return str(target)

    def build_kernels(self, ext: Extension) -> None:
        isas = list(KERNELS["INSTRUCTION_SETS"])
        if platform.machine() != "x86_64" or sys.maxsize <= 2**32:
            isas = ["baseline"]
        elif os.environ.get("REFFLOW_THIS_CPU_ONLY", "0") not in ("", "0"):
            isas = [KERNELS["best_for_this_cpu"](self.compiler.compiler_so)]
        units = KERNELS["units"](isas)
        with ThreadPoolExecutor(cores()) as pool:
            objects = list(pool.map(self.compile_unit, units))

        # A copy, because setuptools lists the original's sources as files of the project.
        linked = copy.copy(ext)
        linked.sources = [os.path.join(self.build_temp, "_native.c")]
        KERNELS["write_wrapper"](linked.sources[0])
        linked.extra_objects = linked.depends = objects
        super().build_extension(linked)

    def compile_unit(self, unit: Any) -> str:
        folder = os.path.join(self.build_temp, unit.variant)
        (target,) = self.compiler.object_filenames([str(unit.source)], output_dir=folder)
        headers = Path(target).with_suffix(".d")
        if self.force or is_stale(Path(target), headers, Path("refflow/_fast/units.py")):
            flags = [*unit.flags, "-MMD"]
            Path(target).parent.mkdir(parents=True, exist_ok=True)
            self.compiler.compile([str(unit.source)], output_dir=folder, extra_postargs=flags)
        return str(target)


def direct_imports(source: str) -> str:
    """A .pxd file that lets a module call in C the typed functions that it imports."""
    lines = []
    for node in ast.parse(Path(source).read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ImportFrom) and node.module in COMPILED["TYPED_MODULES"]:
            declared = Path(COMPILED["sources_of"](node.module)[1]).read_text(encoding="utf-8")
            typed = re.findall(r"^cpdef .*?(\w+)\(", declared, re.MULTILINE)
            names = [each.name for each in node.names if each.name in typed and not each.asname]
            lines += [f"from {node.module} cimport {name}\n" for name in names]
    return "".join(lines)


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_stale(target: Path, rule: Path, *others: Path) -> bool:
    """Whether an object is older than this script, a file in its make rule, or one of `others`."""
    try:
        inputs = [*rule.read_text().replace("\\\n", " ").split()[1:], *map(str, others)]
        return any(os.path.getmtime(path) > target.stat().st_mtime for path in [__file__, *inputs])
    except OSError:
        return True


def extensions() -> list[Extension]:
    name = f"refflow._compiled.{COMPILED['extension_name']()}"
    modules = Extension(name, [], optional=not REQUIRED)
    if sys.platform in ("linux", "darwin"):
        sources = [str(source) for source in sorted(CSRC.rglob("*.c"))]
        native = Extension(
            "refflow._fast._native",
            sources,
            include_dirs=[str(CSRC)],
            libraries=["m"],
            extra_link_args=["-pthread"],
            optional=not REQUIRED,
        )
        return [native, modules]
    if REQUIRED:
        sys.exit(f"REFFLOW_REQUIRE_C is set, but the C kernels do not build on {sys.platform}")
    return [] if sys.platform == "win32" else [modules]


def packages() -> list[str]:
    return [*find_packages(include=["refflow", "refflow.*"]), "refflow.cuda_src"]


setup(
    packages=packages(),
    ext_modules=extensions(),
    cmdclass={"build_ext": BuildNative},
    include_package_data=False,  # MANIFEST.in's C sources belong in the sdist, not in the wheel
)
