"""The compiled extension: which instruction set runs, and how a plan becomes a kernel."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

from refflow.core import dtypes
from refflow.core.backend import BackendUnavailableError, Kernel
from refflow.core.tensor import Tensor

try:
    from refflow._fast._native import ffi, lib
except ImportError as error:
    raise ImportError(
        f"its C extension is not built ({error}). Reinstall refflow on Linux with a C compiler; "
        "REFFLOW_REQUIRE_C=1 shows why a build fails"
    ) from error

__all__ = ["ffi", "lib"]

Plan = Any
"""A pointer to one of the structs in csrc/api.h."""


def supported_isas() -> list[str]:
    """The instruction sets that this CPU can run, the best last."""
    return str(ffi.string(lib.supported_isas()), "ascii").split()


@cache
def isa() -> str:
    """The instruction set in use: the best, unless `REFFLOW_ISA` names another."""
    supported = supported_isas()
    name = os.environ.get("REFFLOW_ISA") or supported[-1]
    if name not in supported:
        raise BackendUnavailableError(
            f"REFFLOW_ISA={name} is not an instruction set that this CPU can run; "
            f"expected one of {', '.join(supported)}"
        )
    return name


def set_num_threads(count: int) -> None:
    lib.set_num_threads(min(count, lib.MAX_THREADS))


def find(name: str) -> Any:
    """The `Export` of this name. It is NULL, and so false, if there is none."""
    return lib.find_export(isa().encode(), name.encode())


def address_of(name: str) -> int:
    if not (found := find(name)):
        raise LookupError(f"the C extension exports no {name}; build it again")
    return int(ffi.cast("uintptr_t", found.address))


@cache
def _variants(names: tuple[str, ...], instruction_set: str) -> Any:
    suffixes = ["boolean" if name == "bool" else name for name in dtypes.BY_NAME]
    return ffi.new("const Export *[]", [find(f"{name}_{x}") for name in names for x in suffixes])


def variants_address(names: tuple[str, ...]) -> int:
    """That of a table which has, for each name in turn, its export for each dtype."""
    return int(ffi.cast("uintptr_t", _variants(names, isa())))


def new_plan(struct: str, kernel: str, **fields: Any) -> Plan:
    return ffi.new(f"{struct} *", {"kernel": ffi.cast("Kernel", find(kernel).address), **fields})


def kernel_of(plan: Plan, tensors: int) -> Kernel:
    """A function that runs the plan on so many tensors.

    The usual counts are spelled out, because a loop would cost more than adding 16 numbers does.
    The storages are held in variables while C runs, as another thread may replace a tensor's own.
    """
    where = int(ffi.cast("uintptr_t", plan))
    run2, run3, run4 = lib.run2, lib.run3, lib.run4

    def two(a: Tensor, b: Tensor) -> None:
        p, q = a._storage, b._storage
        if status := run2(
            where, (p.address or p.to_host()) + a._offset, (q.address or q.to_host()) + b._offset
        ):
            raise _failure(status)

    def three(a: Tensor, b: Tensor, c: Tensor) -> None:
        p, q, r = a._storage, b._storage, c._storage
        if status := run3(
            where,
            (p.address or p.to_host()) + a._offset,
            (q.address or q.to_host()) + b._offset,
            (r.address or r.to_host()) + c._offset,
        ):
            raise _failure(status)

    def four(a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> None:
        p, q, r, s = a._storage, b._storage, c._storage, d._storage
        if status := run4(
            where,
            (p.address or p.to_host()) + a._offset,
            (q.address or q.to_host()) + b._offset,
            (r.address or r.to_host()) + c._offset,
            (s.address or s.to_host()) + d._offset,
        ):
            raise _failure(status)

    def any_number(*all_: Tensor) -> None:
        places = [(x._storage, x._offset) for x in all_]
        if status := lib.run(where, [(p.address or p.to_host()) + offset for p, offset in places]):
            raise _failure(status)

    spelled_out: dict[int, Kernel] = {2: two, 3: three, 4: four}
    kernel = spelled_out.get(tensors, any_number)
    vars(kernel)["plan"] = plan  # `where` alone would not keep it alive
    return kernel


class DeclinedError(Exception):
    """A kernel cannot take these values, and another must compute the result."""


def _failure(status: int) -> Exception:
    if status == lib.DECLINED:
        return DeclinedError()
    return RuntimeError("not enough memory: a kernel cannot allocate its working space")
