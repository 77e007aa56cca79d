"""Loads the C extension, chooses an instruction set, and looks up exports."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from refflow.core.dispatch.backend import BackendUnavailableError
from refflow.core.tensor import dtypes

try:
    from refflow._fast._native import ffi, lib
except ImportError as error:
    raise ImportError(
        f"its C extension is not built ({error}). Reinstall refflow with a C compiler, on Linux "
        "or macOS; REFFLOW_REQUIRE_C=1 shows why a build fails"
    ) from error

__all__ = ["ffi", "lib"]


def supported_isas() -> list[str]:
    """Returns the instruction sets that were built and that this CPU can run, the best last."""
    names = ffi.string(lib.supported_isas()).split()
    return [name.decode() for name in names if lib.find_export(name, b"copy")]


@cache
def isa() -> str:
    """Returns the instruction set in use, which is the best unless `REFFLOW_ISA` names another."""
    supported = supported_isas()
    if not supported:
        raise BackendUnavailableError("the C kernels were built for another CPU; reinstall refflow")
    name = os.environ.get("REFFLOW_ISA") or supported[-1]
    if name not in supported:
        raise BackendUnavailableError(
            f"REFFLOW_ISA={name} is not an instruction set that can run here; "
            f"expected one of {', '.join(supported)}"
        )
    return name


def set_num_threads(count: int) -> None:
    lib.set_num_threads(min(count, lib.MAX_THREADS))


def find(name: str) -> Any:
    """Returns the `Export` of this name, or a NULL pointer (which is false) if there is none."""
    return lib.find_export(isa().encode(), name.encode())


def address_of(name: str) -> int:
    if not (found := find(name)):
        raise LookupError(f"the C extension exports no {name}; build it again")
    return int(ffi.cast("uintptr_t", found.address))


@cache
def _variants(names: tuple[str, ...], instruction_set: str) -> Any:
    known = [name for name, dtype in dtypes.BY_NAME.items() if not dtype.is_narrow]
    suffixes = ["boolean" if name == "bool" else name for name in known]
    return ffi.new("const Export *[]", [find(f"{name}_{x}") for name in names for x in suffixes])


def variants_address(names: tuple[str, ...]) -> int:
    """Returns the address of a table with the export of each name for each dtype."""
    return int(ffi.cast("uintptr_t", _variants(names, isa())))
